from collections.abc import Iterable

import torch

from shardwise import _C
from shardwise._interop import Adopter


def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    """Scales gradients to a joint norm of at most `max_norm`, as `torch.nn.utils` does. Collective.

    Returns the norm before clipping as a plain tensor, equal on all ranks. `foreach` has no effect.
    """
    tensors = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    return _C.clip_grad_norm_(
        tensors, Adopter(), float(max_norm), float(norm_type), error_if_nonfinite
    )
