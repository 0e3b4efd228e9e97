from collections.abc import Iterable

import torch

from shardwise import _C
from shardwise._checks.gradients import check_before_clipping
from shardwise._checks.models import in_pipeline
from shardwise._dtensor.interop import TorchDTensorConverter


def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    """Scales gradients to a joint norm of at most `max_norm`, as `torch.nn.utils` does. Collective.

    Returns the norm before clipping as a plain tensor, equal on all ranks. `foreach` has no effect.
    For the parameters of a pipeline, it is the norm over all stages.
    """
    tensors = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    check_before_clipping(tensors)
    mesh = None
    counted: list[torch.Tensor] = []
    copies: list[torch.Tensor] = []
    for tensor in tensors:
        mesh, is_copy = in_pipeline.get(tensor, (mesh, False))
        (copies if is_copy else counted).append(tensor)
    return _C.clip_grad_norm_(
        counted,
        TorchDTensorConverter(),
        float(max_norm),
        float(norm_type),
        error_if_nonfinite,
        mesh,
        copies,
    )
