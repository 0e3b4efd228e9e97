"""Opens and checks all that a recipe names, but loads no weights."""

import datetime
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from shardwise import _C
from shardwise._checkpoint.manifest_file import Base, Manifest
from shardwise._data import format_1
from shardwise._data.batches import text_ids_in
from shardwise._data.building import Holdout, Tokenization, weights_of
from shardwise._data.cache import open_corpora
from shardwise._data.corpus import Corpus
from shardwise._data.files import DataSource, Origins, names_of
from shardwise._data.processor import Processor, ProcessorSource
from shardwise._data.settings import Data
from shardwise._distributed.agreement import all_gather_values, on_every_rank, rank
from shardwise._models import freezing
from shardwise._models.adapters import lora
from shardwise._models.description import Description
from shardwise._models.loading import initial_state
from shardwise._models.loading.base import describe_base, frozen_weights, reference_to
from shardwise._models.loading.source import Source, stop_also_at, stop_ids_of
from shardwise._models.structure import describe
from shardwise._parallelize.layout import check_layout
from shardwise._train import output
from shardwise._train.console import print_once
from shardwise._train.expert_load import balancing_coefficient
from shardwise._train.progress import sampler_for
from shardwise._train.recipe import Recipe
from shardwise._train.utilization import UsefulWork
from shardwise._train.vision import Pictures, processor_source
from shardwise._utils.input_errors import explained
from shardwise._utils.text import listed
from shardwise.errors import InputError

_USUAL_MAX_LEN = 8192
_ROWS_AT_ONCE = 256
# docs/recipe.md has the runs from which these are chosen.
_RATE_FOR_ALL_WEIGHTS, _RATE_FOR_ADAPTERS = 1e-4, 1e-3


@dataclass(frozen=True)
class Inputs:
    """`open` makes them, `laid_out` adds the planner's choice, and `with_weights` the base."""

    recipe: Recipe  # It has no "auto" in the lengths, `lr` and `freeze`.
    source: Source
    model: Any  # It is on the meta device until its weights are loaded.
    description: Description  # This is of the model before any layout.
    dtype: torch.dtype  # The model computes in this dtype.
    origins: Origins
    reading: Tokenization
    corpus: Corpus
    eval_corpus: Corpus | None
    pictures: Pictures | None
    work: UsefulWork
    sampler: _C.Sampler
    frozen: Collection[str]  # The names of the weights that `model.freeze` has.
    resumed: Manifest | None
    stages: Sequence[range] = ()  # These are the blocks of each stage, if there is a pipeline.
    base: Base | None = None  # What checkpoints say in place of the frozen weights under adapters.

    @classmethod
    def open(
        cls,
        recipe: Recipe,
        today: datetime.date,
        revisions: Mapping[str, str | None],
        default_dtype: torch.dtype,
    ) -> "Inputs":
        """Needs no file of weights."""
        reader = output.newest_manifest(recipe.output)
        resumed = reader.manifest if reader else None
        earlier = resumed.get("base") if resumed else None
        if earlier and not revisions.get(earlier["name"]):
            revisions = {**revisions, earlier["name"]: earlier["commit"]}
        trusts_code, is_random = recipe.model.trust_remote_code, recipe.model.init == "random"
        source = Source.open(recipe.model.name, revisions, trusts_code, is_random)
        recipe = _with_rate(recipe, source)
        recipe = _with_quantization(recipe, source)
        if (template := recipe.model.chat_template) is not None:
            with explained(f"cannot read model.chat_template, {template}"):
                source.tokenizer.chat_template = template.read_text(encoding="utf-8-sig")
        wanted = recipe.model.dtype
        dtype = default_dtype if wanted == "auto" else getattr(torch, wanted)
        model = source.build_on_meta(dtype)
        found = describe(model)
        recipe = recipe.with_values({"data.max_len": _max_len(recipe.data, found, source.name)})
        vocabulary = len(model.get_parameter(f"{found.token_embedding}.weight"))

        origins = recipe.origins()
        stop_ids = tuple(stop_ids_of(model))
        of_pictures = processor_source(source, recipe.model.processor)
        reading = Tokenization(
            recipe.data, source.tokenizer, stop_ids, today, vocabulary, of_pictures
        )
        fraction = recipe.data.eval_fraction
        holdout = None if fraction is None else Holdout(fraction, recipe.train.seed)
        corpus, *held_out = _checked_corpora(origins.training, reading, holdout)
        recipe = recipe.with_values({"data.seq_len": corpus.summary.seq_len})
        reading = replace(reading, settings=recipe.data)
        if origins.evaluation:
            held_out = _checked_corpora(origins.evaluation, reading)
        sampler = _sampler(recipe, origins.training, corpus)
        processor = _processor_for(recipe, of_pictures, [corpus, *held_out])
        if of_pictures and _needs_other_class(found, processor is not None, resumed, recipe):
            source = source.for_pictures()
            found = describe(model := source.build_on_meta(dtype))
        if processor is not None and found.vision is None:
            raise InputError(
                f"the data has pictures, but the parts of a {found.name} that see them cannot be "
                "told from its language model; choose another model"
            )
        recipe = _with_freeze(recipe, found)
        frozen = freezing.frozen_by(list(recipe.model.freeze), model, found, bool(of_pictures))

        initial_state.prepare_structure(model, source, recipe.model.lora, frozen, resumed, None)
        freezing.check_something_learns(model, found, corpus.summary.picture_tokens > 0)
        found = describe(model) if lora.has_adapters(model) else found
        if recipe.model.quantize and (obstacle := found.quantization_obstacle):
            raise InputError(f"model.quantize cannot be used: this {found.name} {obstacle}")
        balancing_coefficient(found, recipe.train.balancing_loss)
        work = UsefulWork.of(model, found, processor.values_per_token if processor else 0)
        return cls(
            recipe,
            source,
            model,
            found,
            dtype,
            origins,
            reading,
            corpus,
            held_out[0] if held_out else None,
            Pictures(processor, work.picture_cost, dtype) if processor else None,
            work,
            sampler,
            frozen,
            resumed,
        )

    @property
    def vision_share(self) -> float:
        """The work for the data's pictures, over that of the language model."""
        summary = self.corpus.summary
        return self.work.picture_cost * summary.picture_tokens / summary.tokens

    def laid_out(self, values: dict[str, Any], ranks: int) -> "Inputs":
        """Takes `values` for all that is open in the recipe, and refuses a layout that fails."""
        recipe = self.recipe.with_values(values)
        parallel, recompute = recipe.parallel, recipe.memory.recompute
        assert recompute != "auto"
        parallel.sizes(ranks)
        stages = check_layout(
            self.model, self.description, parallel, ranks, recompute, self.vision_share
        )
        if stages:
            _check_microbatches(recipe, ranks)
        return replace(self, recipe=recipe, stages=stages)

    def with_weights(self) -> "Inputs":
        """Builds the model again, since its ties and its adapters depend on the stored weights."""
        recipe, source, resumed = self.recipe, self.source, self.resumed
        model = source.build_on_meta(self.dtype)
        stop_also_at(model, self.corpus.summary.stop_ids)
        special = functools.partial(_special_tokens_in, self.corpus, source.tokenizer)
        settings = recipe.model.lora, self.frozen, resumed, special
        if tokens := initial_state.prepare_structure(model, source, *settings):
            names = listed(source.tokenizer.convert_ids_to_tokens(tokens))
            print_once(
                f"note    the model has never learnt {names}, so LoRA trains those embeddings too"
            )
        base, earlier = None, resumed.get("base") if resumed else None
        # A run that began with its frozen weights in its checkpoints goes on so.
        if lora.has_adapters(model) and (resumed is None or earlier):
            base = _reference_to_base(model, source, recipe, earlier)
        return replace(self, model=model, base=base)

    def epochs_in(self, rows: int) -> float:
        return rows / self.sampler.mixture.epoch_rows

    def fingerprint_in_format_1(self, template: str | None) -> str:
        """Returns the data's fingerprint as runs in format 1 recorded it. Collective."""
        own = ""
        with on_every_rank(InputError):
            if rank() == 0:
                own = format_1.fingerprint_of(self.origins.training[0], self.reading, template)
        return all_gather_values(own)[0]


def default_rate(recipe: Recipe, source: Source) -> float:
    has_adapters = recipe.model.lora is not None or source.adapter is not None
    return _RATE_FOR_ADAPTERS if has_adapters else _RATE_FOR_ALL_WEIGHTS


def _with_rate(recipe: Recipe, source: Source) -> Recipe:
    lr = default_rate(recipe, source) if recipe.optimizer.lr == "auto" else recipe.optimizer.lr
    if problem := recipe.optimizer.problem_with_rates(lr):
        raise InputError(problem)
    return recipe.with_values({"optimizer.lr": lr})


def _with_quantization(recipe: Recipe, source: Source) -> Recipe:
    wanted = recipe.model.quantize
    if (wanted or source.is_nf4) and recipe.model.lora is None and source.adapter is None:
        cause = f"'{source.name}' is quantised" if source.is_nf4 else f"model.quantize is {wanted}"
        raise InputError(f"{cause}, and such weights stay frozen; add model.lora")
    if source.is_nf4 and wanted == "int8":
        raise InputError(f"'{source.name}' is stored in nf4; leave model.quantize out")
    return recipe.with_values({"model.quantize": "nf4"}) if source.is_nf4 else recipe


def _processor_for(
    recipe: Recipe, source: ProcessorSource | None, corpora: list[Corpus]
) -> Processor | None:
    if source is not None and any(corpus.pictures for corpus in corpora):
        return source.open()
    if recipe.model.processor:
        raise InputError("model.processor is for pictures, and the data has none; remove it")
    return None


def _needs_other_class(
    model: Description, has_pictures: bool, resumed: Manifest | None, recipe: Recipe
) -> bool:
    """Whether the model has been built without its vision encoder, and the run needs that."""
    saved = ((resumed["transformers"] if resumed else None) or {}).get("class")
    if model.vision is None and has_pictures and saved == model.name:
        raise InputError(
            f"the run in {recipe.output} began on text alone, without the vision encoder, and now "
            "the data has pictures; take them out, or choose another folder with --output=..."
        )
    return model.vision is None and (has_pictures or saved not in (None, model.name))


def _with_freeze(recipe: Recipe, model: Description) -> Recipe:
    """An encoder with random weights has to learn too."""
    if recipe.model.freeze != "auto":
        return recipe
    has_encoder = model.vision is not None and bool(model.vision.encoders)
    is_frozen = has_encoder and recipe.model.init == "pretrained"
    return recipe.with_values({"model.freeze": ["vision"] if is_frozen else []})


def _reference_to_base(model: Any, source: Source, recipe: Recipe, earlier: Base | None) -> Base:
    weights = earlier["weights"] if earlier else frozen_weights(model, source)
    # One rank is enough to read the whole base.
    has_checksum = rank() == 0
    base = reference_to(source, weights, output.checkpoint_of(recipe.output, 0), has_checksum)
    if earlier and has_checksum and base["checksum"] != earlier["checksum"]:
        raise InputError(
            f"the run in {recipe.output} trains adapters for {describe_base(earlier)}, but "
            f"model.name, '{source.name}', has other weights. Name a copy of that model, or choose "
            "another folder with --output=...; `shardwise export --adapter-only` needs no base"
        )
    return base


def _max_len(settings: Data, model: Description, name: str) -> int:
    context = model.context_length
    for key in ("seq_len", "max_len"):
        if (length := getattr(settings, key)) != "auto" and context and length > context:
            raise InputError(f"data.{key} is {length}, but '{name}' takes at most {context}")
    if settings.max_len != "auto":
        return settings.max_len
    usual = max(_USUAL_MAX_LEN, 0 if settings.seq_len == "auto" else settings.seq_len)
    return min(usual, context or usual)


def _checked_corpora(
    origins: list[DataSource], reading: Tokenization, holdout: Holdout | None = None
) -> list[Corpus]:
    corpora, names = open_corpora(origins, reading, holdout), names_of(origins)
    dropped = corpora[0].summary.dropped
    cause = f"; {dropped:,} record(s) are over data.max_len" * (dropped > 0)
    for index, origin in enumerate(origins):
        counts = [corpus.summary.sources[index].documents for corpus in corpora]
        if counts[0] == 0 and any(counts):
            raise InputError(
                f"data.eval_fraction holds out all that {origin.path} has; lower it, change "
                "train.seed, or use data.eval_path"
            )
        if counts[0] == 0 or (weights_of(origins) and corpora[0].summary.sources[index].rows == 0):
            raise InputError(f"{origin.path} has no text to learn from{cause}")
    for corpus in corpora:
        if len(corpus) == 0:
            raise InputError(f"{names} has no text to learn from{cause}")
        if (largest := corpus.summary.largest_id) >= reading.vocabulary:
            raise InputError(
                f"the tokenizer gives token {largest} for {names}, but the model has only "
                f"{reading.vocabulary} tokens; they do not belong together"
            )
    return corpora


def _sampler(recipe: Recipe, origins: list[DataSource], corpus: Corpus) -> _C.Sampler:
    if (weights := weights_of(origins)) is None:
        return sampler_for(recipe.train, len(corpus))
    rows = (source.rows for source in corpus.summary.sources)
    return sampler_for(recipe.train, *rows, weights=weights)


def _special_tokens_in(corpus: Corpus, tokenizer: Any) -> list[int]:
    special = torch.tensor([*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids])
    found = set(corpus.summary.stop_ids)
    for start in range(0, len(corpus), _ROWS_AT_ONCE):
        rows = corpus.take(range(start, min(start + _ROWS_AT_ONCE, len(corpus))))
        ids = text_ids_in(rows)
        found.update(ids[torch.isin(ids, special)].tolist())
    return sorted(found)


def _check_microbatches(recipe: Recipe, ranks: int) -> None:
    settings, train = recipe.parallel, recipe.train
    sizes = settings.sizes(ranks)
    batches = sizes["replicate"] * sizes["shard"]
    rows = int(train.micro_batch)
    count = _C.count_microbatches(train.global_batch, rows, batches)
    if count < (fewest := _C.fewest_microbatches(settings.schedule, settings.pipeline)):
        smaller = (math.ceil(train.global_batch / batches) - 1) // (fewest - 1)
        raise InputError(
            f"parallel.schedule {settings.schedule} on {settings.pipeline} ranks needs {fewest} or "
            f"more microbatches a step, but has {count}; raise train.global_batch to "
            f"{fewest * rows * batches}, "
            + (f"lower train.micro_batch to {smaller}, " if smaller else "")
            + "or choose gpipe"
        )
