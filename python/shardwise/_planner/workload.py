"""A run as the search sees it. `plan/workload.h` has the same types, and says what they mean."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple


class Scaling(IntEnum):
    FIXED = 0
    WHOLE = 1
    SPLIT = 2


class Kind(IntEnum):
    PRODUCT = 0
    FROZEN_PRODUCT = 1
    ATTENTION = 2
    RANDOM = 3
    OTHER = 4


class Pass(IntEnum):
    FORWARD = 0
    INPUT = 1
    WEIGHT = 2


class Allocation(NamedTuple):
    bytes: float
    born: int
    freed: int
    scaling: Scaling
    is_cheap: bool = False


class Operation(NamedTuple):
    kind: Kind
    in_pass: Pass
    scaling: Scaling
    flops: float
    bytes: float
    weight_bytes: float = 0
    keys: float = 0


class Trace(NamedTuple):
    length: int = 1
    allocations: Sequence[Allocation] = ()
    backward: int = 0
    operations: Sequence[Operation] = ()


class Weight(NamedTuple):
    elements: float
    stored_bytes: float
    compute_bytes: float
    is_trained: bool
    is_split: bool = False
    is_expert: bool = False
    is_tied: bool = False
    short_side: int = 0
    long_side: int = 0


class Part(NamedTuple):
    weights: Sequence[Weight]
    usual: Trace
    longest: Trace
    sums: int
    experts_per_token: int


class Head(NamedTuple):
    classes: int
    is_fused: bool
    is_trained: bool
    probed_rows: int


class Data(NamedTuple):
    global_batch: int
    length: int
    longest: int
    longest_evaluated: int = 0
    rows: int = 1
    long_rows: int = 0
    long_length: float = 0
    labels: float = 1
    keys: float = 0


class Limits(NamedTuple):
    heads: int
    experts: int
    allows_ranks: bool
    allows_context: bool
    allows_recomputation: bool
    recomputes_by_block: bool
    stage_costs: Sequence[float]


class Buffers(NamedTuple):
    mapped: int
    muon_bucket: int
    exported_file: int


class Workload(NamedTuple):
    prologue: Part
    kinds: Sequence[Part]
    blocks: Sequence[int]
    epilogue: Part
    head: Head
    width: int
    element_bytes: int
    data: Data
    limits: Limits
    buffers: Buffers
    recomputed_prologue: float = 1

    @property
    def weights(self) -> list[Weight]:
        """All of the model's, with a tied one once."""
        parts = [self.prologue, *(self.kinds[kind] for kind in self.blocks), self.epilogue]
        return [weight for part in parts for weight in part.weights if not weight.is_tied]
