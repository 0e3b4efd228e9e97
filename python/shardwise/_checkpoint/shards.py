"""A tensor as one rank holds it, be it plain or either kind of DTensor."""

from typing import Any, NamedTuple

import torch

from shardwise import _C
from shardwise._distributed.agreement import rank
from shardwise._dtensor.interop import TorchDTensorConverter
from shardwise._dtensor.tensor import DTensor, is_dtensor


class Shard(NamedTuple):
    local: torch.Tensor
    shape: list[int]  # This is the shape of the whole tensor.
    region: "_C.Region"


def shard_of(tensor: torch.Tensor, convert: TorchDTensorConverter) -> Shard:
    if not is_dtensor(tensor):
        return Shard(tensor, list(tensor.shape), [[(0, size)] for size in tensor.shape])
    ours: Any = convert(tensor)
    return Shard(ours.to_local(), list(tensor.shape), _C.region_of(ours, rank()))


def materialized(tensor: Any, name: str) -> torch.Tensor:
    """Returns `tensor` with any partial values reduced, which is collective."""
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device; call to_empty(device=...) first")
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError(f"{name} is sparse, nested or quantised; a checkpoint holds dense tensors")
    if is_dtensor(tensor) and any(placement.is_partial() for placement in tensor.placements):
        if isinstance(tensor, DTensor):
            whole: Any = _C.Replicate()
        else:
            from torch.distributed.tensor import Replicate

            whole = Replicate()
        tensor = tensor.redistribute(
            placements=[whole if one.is_partial() else one for one in tensor.placements]
        )
    return tensor  # type: ignore[no-any-return]
