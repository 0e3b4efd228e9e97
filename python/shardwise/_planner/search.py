"""Calls the search. `plan/search.h` says what it takes and returns."""

from collections.abc import Sequence
from typing import NamedTuple

from shardwise import _C
from shardwise._planner.cluster import Cluster
from shardwise._planner.workload import Workload


class Strategy(NamedTuple):
    """As a constraint, it has None for what the search may choose."""

    pipeline: int | None = None
    replicate: int | None = None
    shard: int | None = None
    context: int | None = None
    tensor: int | None = None
    expert: int | None = None
    schedule: str | None = None
    sequence: bool | None = None
    micro_batch: int | None = None
    recompute: int | None = None
    activation_budget: int | None = None
    pooled: bool = True
    may_offload: bool = False


class Memory(NamedTuple):
    weights: int
    gradients: int
    optimizer: int
    activations: int
    other: int


class Estimate(NamedTuple):
    cluster: Cluster
    strategy: Strategy
    memory: Memory
    phase: str  # The one in which memory peaks.
    step_seconds: float
    fits: bool

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory)

    @property
    def needed_bytes(self) -> float:
        """The peak, with the margin for the estimate's error."""
        return (1 + _C.MEMORY_MARGIN) * self.peak_bytes


def search(
    workload: Workload, clusters: Sequence[Cluster], constraints: Strategy, count: int = 1
) -> list[Estimate]:
    """Returns the best layouts, of which those that fit come first."""
    found = _C.search_strategies(workload, clusters, constraints, count)
    return [
        Estimate(
            clusters[index],
            Strategy(**strategy, pooled=constraints.pooled),
            Memory(**{name: round(size) for name, size in memory.items()}),
            phase,
            seconds,
            fits,
        )
        for index, strategy, memory, phase, seconds, fits in found
    ]
