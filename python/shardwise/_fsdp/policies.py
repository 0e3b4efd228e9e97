from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class MixedPrecisionPolicy:
    """The dtypes of a unit's computation. Its shards and their gradients keep their own.

    Attributes:
        param_dtype: What forward and backward see of the floating-point weights.
        reduce_dtype: What gradients are summed in; by default, what they were computed in.
        output_dtype: What floating-point outputs are cast to.
        cast_forward_inputs: Whether floating-point inputs are cast to `param_dtype`.
    """

    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    output_dtype: torch.dtype | None = None
    cast_forward_inputs: bool = True


@dataclass(frozen=True)
class CPUOffloadPolicy:
    """Keeps shards, their gradients and so the optimizer on the CPU. No effect on a CPU mesh.

    Shards are uploaded through a pinned buffer, whatever `pin_memory` says.
    """

    pin_memory: bool = True
