"""Opens and checks all that a recipe names, but loads no weights."""

import datetime
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
import transformers

from shardwise import lifecycle
from shardwise._data import format_1
from shardwise._data.cache import Reading, open_corpus
from shardwise._data.corpus import Corpus
from shardwise._data.files import Origin
from shardwise._data.settings import Data
from shardwise._models.loading import starting
from shardwise._models.loading.source import Source
from shardwise._parallelize import layout
from shardwise._train import experts
from shardwise._train.problems import on_every_rank
from shardwise._train.progress import Sampler
from shardwise._train.recipe import Recipe
from shardwise._utils.input_errors import explained
from shardwise.errors import InputError

_USUAL_MAX_LEN = 8192


@dataclass(frozen=True)
class Inputs:
    recipe: Recipe  # With numbers for the data's lengths.
    source: Source
    model: transformers.PreTrainedModel  # On the meta device at first.
    dtype: torch.dtype  # What it computes in.
    origins: tuple[Origin, Origin | None]
    reading: Reading
    corpus: Corpus
    eval_corpus: Corpus | None
    stages: list[range]  # The blocks of each, if there is a pipeline.

    @classmethod
    def open(
        cls,
        recipe: Recipe,
        today: datetime.date,
        ranks: int,
        device_type: str,
        reads_weights: bool = True,
    ) -> "Inputs":
        source = Source.open(recipe.model.name)
        if (template := recipe.model.chat_template) is not None:
            with explained(f"cannot read model.chat_template, {template}"):
                source.tokenizer.chat_template = template.read_text(encoding="utf-8-sig")
        recipe = recipe.with_values({"data.max_len": _max_len(recipe.data, source)})
        dtype = layout.compute_dtype(recipe.model.dtype, device_type)
        model = source.build_on_meta(dtype)
        vocabulary = len(model.get_input_embeddings().get_parameter("weight"))

        origins = recipe.origins()
        reading = Reading(recipe.data, source.tokenizer, tuple(_stop_ids(model)), today)
        corpus = _checked_corpus(origins[0], reading, vocabulary)
        recipe = recipe.with_values({"data.seq_len": corpus.summary.seq_len})
        reading = replace(reading, settings=recipe.data)
        eval_corpus = origins[1] and _checked_corpus(origins[1], reading, vocabulary)
        _stop_also_at(model, corpus.summary.stop_ids)
        starting.settle_structure(model, source, recipe, corpus, reads_weights)
        _prepare(model, recipe, ranks)
        stages = layout.plan_stages(model, recipe, ranks) if recipe.parallel.pipeline > 1 else []
        return cls(recipe, source, model, dtype, origins, reading, corpus, eval_corpus, stages)

    @property
    def sampler(self) -> Sampler:
        return Sampler(self.recipe.train, len(self.corpus))

    def fingerprint_in_format_1(self, template: str | None) -> str:
        """Collective."""
        own = ""
        with on_every_rank():
            if dist.get_rank() == 0:
                own = format_1.fingerprint_of(self.origins[0], self.reading, template)
        return lifecycle.exchange(own)[0]


def _max_len(settings: Data, source: Source) -> int:
    config = source.config.get_text_config()
    context = getattr(config, "max_position_embeddings", getattr(config, "max_seq_len", None))
    context = context if context is not None and context > 0 else None
    for key in ("seq_len", "max_len"):
        if (length := getattr(settings, key)) != "auto" and context and length > context:
            raise InputError(f"data.{key} is {length}, but '{source.name}' takes at most {context}")
    if settings.max_len != "auto":
        return settings.max_len
    usual = max(_USUAL_MAX_LEN, 0 if settings.seq_len == "auto" else settings.seq_len)
    return min(usual, context or usual)


def _checked_corpus(origin: Origin, reading: Reading, vocabulary: int) -> Corpus:
    corpus = open_corpus(origin, reading)
    summary = corpus.summary
    if len(corpus) == 0:
        cause = f"; {summary.dropped:,} record(s) are over data.max_len" * (summary.dropped > 0)
        raise InputError(f"{origin.path} has no text to learn from{cause}")
    if summary.largest_id >= vocabulary:
        raise InputError(
            f"the tokenizer gives token {summary.largest_id} for {origin.path}, but the model has "
            f"only {vocabulary} tokens; they do not belong together"
        )
    return corpus


def _stop_ids(model: transformers.PreTrainedModel) -> list[int]:
    ids = model.generation_config.eos_token_id if model.can_generate() else None
    return [ids] if isinstance(ids, int) else list(ids or ())


def _stop_also_at(model: transformers.PreTrainedModel, learnt: list[int]) -> None:
    """So that the export stops where it has learnt to, which a base model's config may not say."""
    known = _stop_ids(model)
    if model.can_generate() and (new := [token for token in learnt if token not in known]):
        model.generation_config.eos_token_id = known + new


def _prepare(model: transformers.PreTrainedModel, recipe: Recipe, ranks: int) -> None:
    if ranks > 1:
        layout.check_no_layer_drop(model)
    if recipe.parallel.context > 1:
        layout.check_can_split_sequence(model)
    if recipe.memory.recompute:
        layout.enable_recomputation(model)
    if recipe.parallel.expert > 1:
        experts.check_can_spread_experts(model)
    experts.balancing_coefficient(model, recipe.train.balancing_loss)
