"""New DTensors. A rank allocates and fills only its own shard."""

from collections.abc import Sequence

import torch

from shardwise import _C
from shardwise._distributed.mesh import AnyMesh, mesh_or_world
from shardwise._dtensor.tensor import AnyPlacements, DTensor, native_placements


def empty(
    *size: int | Sequence[int],
    dtype: torch.dtype | None = None,
    requires_grad: bool = False,
    device_mesh: AnyMesh | None = None,
    placements: AnyPlacements | None = None,
) -> DTensor:
    """An uninitialised DTensor of the global `size`, replicated on the world by default."""
    shape = size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size
    mesh = mesh_or_world(device_mesh)
    dtype = dtype or torch.get_default_dtype()
    tensor = _C.empty(torch.Size(shape), dtype, mesh, native_placements(placements, mesh))  # type: ignore[arg-type]
    return _finished(tensor, requires_grad)


def _finished(tensor: torch.Tensor, requires_grad: bool) -> DTensor:
    return tensor.requires_grad_(requires_grad)  # type: ignore[return-value]


def full(
    size: Sequence[int],
    fill_value: complex,
    *,
    dtype: torch.dtype | None = None,
    requires_grad: bool = False,
    device_mesh: AnyMesh | None = None,
    placements: AnyPlacements | None = None,
) -> DTensor:
    """Like `empty`, with `fill_value` everywhere. By default that decides the dtype."""
    value = torch.full((), fill_value, dtype=dtype, device="cpu")
    tensor = empty(size, dtype=value.dtype, device_mesh=device_mesh, placements=placements)
    return _finished(tensor.copy_(value), requires_grad)


def zeros(
    *size: int | Sequence[int],
    dtype: torch.dtype | None = None,
    requires_grad: bool = False,
    device_mesh: AnyMesh | None = None,
    placements: AnyPlacements | None = None,
) -> DTensor:
    """Like `empty`, with zeros."""
    tensor = empty(*size, dtype=dtype, device_mesh=device_mesh, placements=placements)
    return _finished(tensor.zero_(), requires_grad)


def ones(
    *size: int | Sequence[int],
    dtype: torch.dtype | None = None,
    requires_grad: bool = False,
    device_mesh: AnyMesh | None = None,
    placements: AnyPlacements | None = None,
) -> DTensor:
    """Like `empty`, with ones."""
    tensor = empty(*size, dtype=dtype, device_mesh=device_mesh, placements=placements)
    return _finished(tensor.copy_(torch.ones((), device="cpu")), requires_grad)


def rand(
    *size: int | Sequence[int],
    dtype: torch.dtype | None = None,
    requires_grad: bool = False,
    device_mesh: AnyMesh | None = None,
    placements: AnyPlacements | None = None,
) -> DTensor:
    """Like `empty`, uniform from 0 up to 1. A seed gives one tensor on any layout. Collective."""
    tensor = empty(*size, dtype=dtype, device_mesh=device_mesh, placements=placements)
    return _finished(tensor.uniform_(), requires_grad)


def randn(
    *size: int | Sequence[int],
    dtype: torch.dtype | None = None,
    requires_grad: bool = False,
    device_mesh: AnyMesh | None = None,
    placements: AnyPlacements | None = None,
) -> DTensor:
    """Like `rand`, from the standard normal distribution."""
    tensor = empty(*size, dtype=dtype, device_mesh=device_mesh, placements=placements)
    return _finished(tensor.normal_(), requires_grad)


def manual_seed(seed: int) -> None:
    """Seeds torch's generator, from which random ops on DTensors take their keys."""
    torch.manual_seed(seed)
