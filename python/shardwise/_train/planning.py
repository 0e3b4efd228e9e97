"""Plans a recipe's run: which of its keys are open, and what the search chooses for them."""

import functools
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from shardwise._C import PICTURE
from shardwise._data.batches import Microbatch
from shardwise._data.corpus import Corpus
from shardwise._distributed.cores import MOST_RANKS
from shardwise._models.adapters import lora
from shardwise._parallelize.recomputation import count_recomputed
from shardwise._planner.cluster import Cluster
from shardwise._planner.hardware import Hardware
from shardwise._planner.profile import PictureLoad, Profile, Storing, stage_costs_of
from shardwise._planner.search import Estimate, Strategy, search
from shardwise._planner.workload import Data, Workload
from shardwise._train.inputs import Inputs
from shardwise.errors import InputError

LAYOUT = ("pipeline", "replicate", "shard", "context", "tensor", "expert", "schedule", "sequence")
# The recipe's key for each field of a strategy.
KEYS = {name: f"parallel.{name}" for name in LAYOUT} | {
    "micro_batch": "train.micro_batch",
    "recompute": "memory.recompute",
    "activation_budget": "memory.activation_budget",
}

_HUGE = 2**20
_SAMPLED_ROWS = 64
_TILE_OVERHANG = 32  # Attention computes whole tiles, and so about this many more keys a query.


class Planner:
    """Reads no weight, and leaves `inputs` as they are."""

    def __init__(self, inputs: Inputs, hardware: Hardware) -> None:
        self.inputs, self.hardware = inputs, hardware
        summary, recipe = inputs.corpus.summary, inputs.recipe
        self.profile = Profile(
            inputs.model,
            inputs.description,
            inputs.dtype,
            _data_of(inputs),
            is_packed=summary.documents > summary.rows,
            pictures=_picture_load(inputs),
        )
        self.storing = Storing(
            has_muon=recipe.optimizer.name == "muon",
            base_dtype=self.stored_dtype if lora.has_adapters(inputs.model) else None,
            quantize=recipe.model.quantize,
        )

    @property
    def stored_dtype(self) -> torch.dtype:
        """That of the model's files, if its config is right."""
        named = self.inputs.source.config.dtype
        return named if isinstance(named, torch.dtype) else torch.float32

    @functools.cached_property
    def _stage_costs(self) -> list[float]:
        return stage_costs_of(self.inputs.model, self.inputs.description, self.inputs.vision_share)

    def workload(self, constraints: Strategy, storing: Storing | None = None) -> Workload:
        costs = [] if constraints.pipeline == 1 else self._stage_costs
        return self.profile.workload(storing or self.storing, costs)

    def constraints(self, is_layout_open: bool) -> Strategy:
        """What the recipe has set. An open layout does not take the defaults of the other keys."""
        recipe = self.inputs.recipe
        parallel, memory, rows = recipe.parallel, recipe.memory, recipe.train.micro_batch
        names = [one for one in LAYOUT if one in parallel.model_fields_set or not is_layout_open]
        layout = {name: value for name in names if (value := getattr(parallel, name)) != "auto"}
        setting, found = memory.recompute, self.inputs.description
        given = Strategy(
            **layout,
            micro_batch=None if rows == "auto" else rows,
            recompute=None if setting == "auto" else count_recomputed(setting, found),
            activation_budget=memory.activation_budget,
            pooled=parallel.pooled,
            may_offload=is_layout_open and "activation_budget" not in memory.model_fields_set,
        )
        # No count this large can be met, and a larger one would overflow.
        counts = {name: getattr(given, name) for name in (*LAYOUT[:6], "micro_batch", "recompute")}
        bounded: dict[str, Any] = {name: one and min(one, _HUGE) for name, one in counts.items()}
        return given._replace(**bounded)

    def cluster(self, ranks_per_host: int, is_measured: bool = False) -> Cluster:
        dtype, quantize = self.inputs.dtype, self.inputs.recipe.model.quantize
        rates = self.hardware.rates(ranks_per_host, dtype, quantize) if is_measured else None
        return self.hardware.cluster(
            ranks_per_host, dtype, len(self.inputs.source.tokenizer), rates
        )

    def best(
        self, clusters: Sequence[Cluster], constraints: Strategy, count: int = 1
    ) -> list[Estimate]:
        return search(self.workload(constraints), clusters, constraints, count)

    def best_as_given(self, ranks_per_host: int) -> list[Estimate]:
        """Chooses only the microbatch and the recomputation, which takes no timing."""
        return self._checked_best([self.cluster(ranks_per_host)], is_layout_open=False, count=1)

    def best_layouts(self, ranks_per_host: int | None, count: int) -> list[Estimate]:
        """Without `ranks_per_host`, it chooses that too."""
        given, hardware = self.constraints(is_layout_open=True), self.hardware
        degrees = [getattr(given, name) or 1 for name in LAYOUT[:5]]
        least = math.lcm(math.prod(degrees), given.expert or 1)
        counts = [one for one in hardware.rank_counts() if one * hardware.hosts % least == 0]
        fewest = least // math.gcd(least, hardware.hosts)
        if ranks_per_host is not None or hardware.is_accelerator:
            counts = [ranks_per_host or hardware.rank_counts()[-1]]
        elif given.shard is not None or not counts:
            counts = sorted({*counts, min(fewest, MOST_RANKS)})
        clusters = [self.cluster(one, is_measured=True) for one in counts]
        return self._checked_best(clusters, is_layout_open=True, count=count)

    def _checked_best(
        self, clusters: list[Cluster], is_layout_open: bool, count: int
    ) -> list[Estimate]:
        inputs, given, ranks = self.inputs, self.constraints(is_layout_open), clusters[0].ranks
        found = self.best(clusters, given, count)
        # What the user has set may be impossible, and these checks say why.
        if found:
            inputs.laid_out(self.values_of(found[0].strategy), found[0].cluster.ranks)
            return found
        plainest = {
            KEYS["micro_batch"]: given.micro_batch or 1,
            KEYS["recompute"]: given.recompute or 0,
        }
        inputs.laid_out(plainest, ranks)
        raise InputError(f"no layout of {ranks} rank(s) has the `parallel` keys that are set")

    def values_of(self, strategy: Strategy) -> dict[str, Any]:
        """The strategy as values for the recipe's keys."""
        values = {key: getattr(strategy, name) for name, key in KEYS.items()}
        if strategy.recompute in (0, len(self.inputs.description.text_blocks)):
            values[KEYS["recompute"]] = bool(strategy.recompute)
        return values

    def overrides(self, estimate: Estimate) -> Iterator[str]:
        """The arguments with which `shardwise train` runs the recipe in this way."""
        recipe, cluster = self.inputs.recipe, estimate.cluster
        if cluster.hosts == 1:
            yield f"--nproc={cluster.ranks_per_host}"
        if recipe.parallel.auto:
            yield "--parallel.auto=false"
        if recipe.memory.limit not in (None, cluster.memory):
            yield f"--memory.limit={cluster.memory}"
        for key, value in self.values_of(estimate.strategy).items():
            section, name = key.split(".")
            given = getattr(getattr(recipe, section), name)
            # The default of `shard` takes the ranks that are left, and so needs no override.
            is_implied = given == value or (name, given) == ("shard", "auto")
            if not is_implied or name in ("micro_batch", "recompute"):
                yield f"--{key}={_as_argument(value)}"


def _as_argument(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _sample_of(corpus: Corpus) -> list[torch.Tensor]:
    step = max(len(corpus) // _SAMPLED_ROWS, 1)
    return [corpus.take([index]) for index in range(0, len(corpus), step)[:_SAMPLED_ROWS]]


def _data_of(inputs: Inputs) -> Data:
    summary, length = inputs.corpus.summary, inputs.corpus.summary.seq_len
    rows = _sample_of(inputs.corpus)
    long_lengths = [row.numel() for row in rows if row.numel() > length] or [summary.longest]
    long_length = sum(long_lengths) / len(long_lengths)
    positions = (summary.rows - summary.long_rows) * length + summary.long_rows * long_length
    usual = [Microbatch.of(row, needs_positions=True) for row in rows if row.numel() == length]
    keys = [float(one.positions.double().mean()) for one in usual if one.positions is not None]
    return Data(
        inputs.recipe.train.global_batch,
        length,
        summary.longest,
        inputs.eval_corpus.summary.longest if inputs.eval_corpus else 0,
        summary.rows,
        summary.long_rows,
        long_length,
        min(summary.labels / positions, 1),
        sum(keys) / max(len(keys), 1) + _TILE_OVERHANG,
    )


def _picture_load(inputs: Inputs) -> PictureLoad | None:
    vision, corpus = inputs.description.vision, inputs.corpus
    if inputs.pictures is None or vision is None:
        return None
    rows = [*_sample_of(corpus), *(corpus.take([index]) for index in corpus.summary.picture_rows)]
    share = max(float((row & PICTURE != 0).double().mean()) for row in rows)
    values = inputs.pictures.processor.values_per_token
    return PictureLoad(share, values / vision.patch_values if vision.patch_values else 1)
