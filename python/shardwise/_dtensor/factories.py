"""New DTensors. A rank allocates and fills only its own shard."""

from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack

import torch

from shardwise import _C
from shardwise._distributed.mesh import AnyMesh, mesh_or_world
from shardwise._dtensor.tensor import AnyPlacements, DTensor, native_placements


class Options(TypedDict, total=False):
    dtype: torch.dtype | None
    requires_grad: bool
    device_mesh: AnyMesh | None
    placements: AnyPlacements | None


def _filled(
    size: Sequence[Any],
    fill: Callable[[DTensor], object],
    dtype: torch.dtype | None = None,
    requires_grad: bool = False,
    device_mesh: AnyMesh | None = None,
    placements: AnyPlacements | None = None,
) -> DTensor:
    shape = torch.Size(size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size)
    mesh, dtype = mesh_or_world(device_mesh), dtype or torch.get_default_dtype()
    tensor = _C.empty(shape, dtype, mesh, native_placements(placements, mesh))
    fill(tensor)
    tensor.requires_grad_(requires_grad)
    return tensor


def empty(*size: int | Sequence[int], **options: Unpack[Options]) -> DTensor:
    """An uninitialised DTensor of the global `size`, replicated on the world by default."""
    return _filled(size, lambda _: None, **options)


def full(size: Sequence[int], fill_value: complex, **options: Unpack[Options]) -> DTensor:
    """Like `empty`, with `fill_value` everywhere. By default that decides the dtype."""
    value = torch.full((), fill_value, dtype=options.get("dtype"), device="cpu")
    options["dtype"] = value.dtype
    return _filled([size], lambda tensor: tensor.copy_(value), **options)


def zeros(*size: int | Sequence[int], **options: Unpack[Options]) -> DTensor:
    """Like `empty`, with zeros."""
    return _filled(size, DTensor.zero_, **options)


def ones(*size: int | Sequence[int], **options: Unpack[Options]) -> DTensor:
    """Like `empty`, with ones."""
    return _filled(size, lambda tensor: tensor.copy_(torch.ones((), device="cpu")), **options)


def rand(*size: int | Sequence[int], **options: Unpack[Options]) -> DTensor:
    """Like `empty`, uniform from 0 up to 1. A seed gives one tensor on any layout. Collective."""
    return _filled(size, DTensor.uniform_, **options)


def randn(*size: int | Sequence[int], **options: Unpack[Options]) -> DTensor:
    """Like `rand`, from the standard normal distribution."""
    return _filled(size, DTensor.normal_, **options)


def manual_seed(seed: int) -> None:
    """Seeds torch's generator, from which random ops on DTensors take their keys."""
    torch.manual_seed(seed)
