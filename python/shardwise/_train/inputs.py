"""Opens and checks all that a recipe names, but loads no weights."""

import datetime
import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from shardwise import _C
from shardwise._data import format_1
from shardwise._data.cache import Tokenization, open_corpus
from shardwise._data.corpus import Corpus
from shardwise._data.files import DataSource
from shardwise._data.settings import Data
from shardwise._distributed.agreement import all_gather_values, on_every_rank
from shardwise._distributed.devices import fastest_dtype
from shardwise._models.description import Description
from shardwise._models.loading import initial_state
from shardwise._models.loading.source import Source, stop_also_at, stop_ids_of
from shardwise._models.structure import describe
from shardwise._parallelize.layout import check_layout
from shardwise._train import output
from shardwise._train.console import print_once
from shardwise._train.expert_load import balancing_coefficient
from shardwise._train.progress import sampler_for
from shardwise._train.recipe import Recipe
from shardwise._utils.input_errors import explained
from shardwise._utils.text import listed
from shardwise.errors import InputError

_USUAL_MAX_LEN = 8192
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Inputs:
    recipe: Recipe  # Numbers have replaced any "auto" among the data's lengths.
    source: Source
    model: Any  # It is on the meta device until its weights are loaded.
    dtype: torch.dtype  # The model computes in this dtype.
    origins: tuple[DataSource, DataSource | None]
    reading: Tokenization
    corpus: Corpus
    eval_corpus: Corpus | None
    stages: list[range]  # These are the blocks of each stage, if there is a pipeline.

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
        wanted = recipe.model.dtype
        dtype = fastest_dtype(device_type) if wanted == "auto" else getattr(torch, wanted)
        model = source.build_on_meta(dtype)
        found = describe(model)
        recipe = recipe.with_values({"data.max_len": _max_len(recipe.data, found, source.name)})
        vocabulary = len(model.get_parameter(f"{found.token_embedding}.weight"))

        origins = recipe.origins()
        reading = Tokenization(recipe.data, source.tokenizer, tuple(stop_ids_of(model)), today)
        corpus = _checked_corpus(origins[0], reading, vocabulary)
        recipe = recipe.with_values({"data.seq_len": corpus.summary.seq_len})
        reading = replace(reading, settings=recipe.data)
        eval_corpus = origins[1] and _checked_corpus(origins[1], reading, vocabulary)
        stop_also_at(model, corpus.summary.stop_ids)

        resumed = reader.manifest if (reader := output.newest_manifest(recipe.output)) else None
        special = functools.partial(_special_tokens_in, corpus, source.tokenizer)
        settings = recipe.model.lora, resumed, special if reads_weights else None
        if tokens := initial_state.prepare_structure(model, source, *settings):
            names = listed(source.tokenizer.convert_ids_to_tokens(tokens))
            print_once(
                f"note    the model has never learnt {names}, so LoRA trains those embeddings too"
            )
        stages = check_layout(model, recipe.parallel, ranks, recipe.memory.recompute)
        if stages:
            _check_microbatches(recipe, ranks)
        balancing_coefficient(found, recipe.train.balancing_loss)
        return cls(recipe, source, model, dtype, origins, reading, corpus, eval_corpus, stages)

    @property
    def sampler(self) -> _C.Sampler:
        return sampler_for(self.recipe.train, len(self.corpus))

    def fingerprint_in_format_1(self, template: str | None) -> str:
        """Returns the data's fingerprint as runs in format 1 recorded it. Collective."""
        own = ""
        with on_every_rank(InputError):
            if dist.get_rank() == 0:
                own = format_1.fingerprint_of(self.origins[0], self.reading, template)
        return all_gather_values(own)[0]


def _max_len(settings: Data, model: Description, name: str) -> int:
    context = model.context_length
    for key in ("seq_len", "max_len"):
        if (length := getattr(settings, key)) != "auto" and context and length > context:
            raise InputError(f"data.{key} is {length}, but '{name}' takes at most {context}")
    if settings.max_len != "auto":
        return settings.max_len
    usual = max(_USUAL_MAX_LEN, 0 if settings.seq_len == "auto" else settings.seq_len)
    return min(usual, context or usual)


def _checked_corpus(origin: DataSource, reading: Tokenization, vocabulary: int) -> Corpus:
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


def _special_tokens_in(corpus: Corpus, tokenizer: Any) -> list[int]:
    special = torch.tensor([*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids])
    found = set(corpus.summary.stop_ids)
    for start in range(0, len(corpus), _ROWS_AT_ONCE):
        rows = corpus.take(range(start, min(start + _ROWS_AT_ONCE, len(corpus))))
        ids = rows[rows >= 0] & _C.ID_BITS
        found.update(ids[torch.isin(ids, special)].tolist())
    return sorted(found)


def _check_microbatches(recipe: Recipe, ranks: int) -> None:
    settings, train = recipe.parallel, recipe.train
    sizes = settings.sizes(ranks)
    batches = sizes["replicate"] * sizes["shard"]
    count = _C.count_microbatches(train.global_batch, train.micro_batch, batches)
    if count < (fewest := _C.fewest_microbatches(settings.schedule, settings.pipeline)):
        smaller = (math.ceil(train.global_batch / batches) - 1) // (fewest - 1)
        raise InputError(
            f"parallel.schedule {settings.schedule} on {settings.pipeline} ranks needs {fewest} or "
            f"more microbatches a step, but has {count}; raise train.global_batch to "
            f"{fewest * train.micro_batch * batches}, "
            + (f"lower train.micro_batch to {smaller}, " if smaller else "")
            + "or choose gpipe"
        )
