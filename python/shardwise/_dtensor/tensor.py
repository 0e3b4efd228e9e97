"""The Python face of the C++ DTensor."""

import copy
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias, cast

import torch

from shardwise import _C
from shardwise._compat import (
    FOREACH_TYPES,
    Operator,
    no_torch_function,
    operator_name,
    strided_shard_in,
    wrap,
)
from shardwise._distributed.mesh import AnyMesh, DeviceMesh, mesh_or_world, native_mesh
from shardwise._dtensor.dcp import Checkpointable
from shardwise._dtensor.tracing import Traceable, traced_arguments

Placement: TypeAlias = _C.Replicate | _C.Shard | _C.StridedShard | _C.Partial
# Placements may be ours or PyTorch's. The type names neither, since theirs are slow to import.
AnyPlacements: TypeAlias = Sequence[object]


def native_placement(placement: object) -> Placement:
    if isinstance(placement, Placement):
        return placement
    theirs = sys.modules.get("torch.distributed.tensor.placement_types")
    if theirs is not None:
        if isinstance(placement, strided_shard_in(theirs)):
            return _C.StridedShard(placement.dim, placement.split_factor)
        if isinstance(placement, theirs.Shard):
            return _C.Shard(placement.dim)
        if isinstance(placement, theirs.Replicate):
            return _C.Replicate()
        if type(placement) is theirs.Partial:
            return _C.Partial(cast(Any, placement).reduce_op)
    raise TypeError(f"expected Shard, StridedShard, Replicate or Partial, got {placement!r}")


def native_placements(placements: AnyPlacements | None, mesh: _C.DeviceMesh) -> list[Placement]:
    if placements is None:
        return [_C.Replicate()] * len(mesh.shape)
    if not isinstance(placements, Sequence):
        raise TypeError(f"placements must be a list, such as [{placements!r}]")
    return [native_placement(placement) for placement in placements]


def _refuse(action: str) -> NoReturn:
    raise TypeError(
        f"a DTensor cannot be {action}, since each rank holds only a part of it; call "
        "full_tensor() on every rank for the whole, or to_local() for this rank's shard"
    )


class DTensor(Checkpointable, Traceable, torch.Tensor):
    """A tensor spread over a mesh. Every op takes it and gives the one-device result."""

    __torch_function__ = no_torch_function

    def __new__(cls, *args: object, **kwargs: object) -> "DTensor":
        raise TypeError("make a DTensor with distribute_tensor() or DTensor.from_local()")

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Operator,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        # Only ops that were defined after the first DTensor, or that a mode hands back, come here.
        if _C.is_tracing():
            args, kwargs = traced_arguments(func, args, kwargs)
        return _C.dispatch(*operator_name(func), lambda: func(*args, **(kwargs or {})))

    @staticmethod
    def from_local(
        local_tensor: torch.Tensor,
        device_mesh: AnyMesh | None = None,
        placements: AnyPlacements | None = None,
        shape: Sequence[int] | None = None,
        *,
        run_check: bool = False,
        stride: Sequence[int] | None = None,
    ) -> "DTensor":
        """A DTensor of which `local_tensor` is this rank's part, with no copy.

        Without the global `shape` the ranks exchange their sizes, which may differ. With
        `run_check` they compare them in any case. The shards may lie in memory in any way, but
        the DTensor has the same strides on every rank: `stride` gives their order, which is
        otherwise contiguous unless the exchange shows another. An expanded shard is copied.
        """
        mesh = mesh_or_world(device_mesh)
        own = native_placements(placements, mesh)
        if run_check and shape is not None:
            _C.from_local(local_tensor, mesh, own, None)
        return _C.from_local(local_tensor, mesh, own, shape, stride)

    @property
    def device_mesh(self) -> DeviceMesh:
        return DeviceMesh._wrap(_C.device_mesh_of(self))

    @property
    def placements(self) -> tuple[Placement, ...]:
        return tuple(_C.placements_of(self))

    def to_local(self, *, grad_placements: AnyPlacements | None = None) -> torch.Tensor:
        """This rank's shard, with no copy."""
        return _C.to_local(self, self._gradient_placements(grad_placements))

    def full_tensor(self, *, grad_placements: AnyPlacements | None = None) -> torch.Tensor:
        """The whole value as a plain tensor. Collective."""
        return _C.full_tensor(self, self._gradient_placements(grad_placements))

    def redistribute(
        self, device_mesh: AnyMesh | None = None, placements: AnyPlacements | None = None
    ) -> "DTensor":
        """The same value with other placements. Collective.

        `device_mesh` has this tensor's ranks, or the two are slices of one mesh.
        """
        if placements is None:
            raise TypeError("redistribute() needs placements, one for each mesh dimension")
        mesh = _C.device_mesh_of(self) if device_mesh is None else native_mesh(device_mesh)
        return _C.redistribute(self, mesh, native_placements(placements, mesh))

    def tolist(self) -> Any:
        """The whole value. Collective."""
        return self.full_tensor().tolist()

    def numpy(self, *, force: bool = False) -> NoReturn:
        _refuse("converted to NumPy")

    def data_ptr(self) -> NoReturn:
        # torch raises this type for a tensor without storage, so libraries catch it.
        raise RuntimeError("a DTensor has no storage; call to_local().data_ptr() for its shard's")

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        _refuse("pickled or saved")

    def __deepcopy__(self, memo: dict[int, Any]) -> "DTensor":
        if not self.is_leaf:
            raise RuntimeError("only leaf tensors can be deep-copied; call detach() first")
        clone = cast(DTensor, self.detach().clone().requires_grad_(self.requires_grad))
        memo[id(self)] = clone
        clone.grad = copy.deepcopy(self.grad, memo)
        vars(clone).update(copy.deepcopy(vars(self), memo))
        return clone

    def __repr__(self) -> str:  # type: ignore[override]
        # This does not communicate, so that one rank alone can print.
        return (
            f"DTensor(shape={tuple(self.shape)}, placements={self.placements}, "
            f"device_mesh={self.device_mesh}, local={_C.local_tensor(self)!r})"
        )

    def __format__(self, format_spec: str) -> str:
        # A number format asks for the value, and is collective like item().
        return format(self.item(), format_spec) if format_spec else repr(self)

    def _gradient_placements(self, placements: AnyPlacements | None) -> list[Placement] | None:
        return (
            None if placements is None else native_placements(placements, _C.device_mesh_of(self))
        )


def distribute_tensor(
    tensor: torch.Tensor,
    device_mesh: AnyMesh | None = None,
    placements: AnyPlacements | None = None,
    *,
    src_data_rank: int | None = 0,
) -> DTensor:
    """Spreads `tensor` over a mesh, as a new leaf. Uneven sizes split as `torch.chunk` does.

    The values are those of the rank at coordinate `src_data_rank` of each mesh dimension. With
    `None` nothing is communicated, and each rank takes its part of its own `tensor`.
    """
    mesh = mesh_or_world(device_mesh)
    return _C.distribute_tensor(tensor, mesh, native_placements(placements, mesh), src_data_rank)


def is_dtensor(tensor: object) -> bool:
    """Whether `tensor` is a DTensor, ours or PyTorch's."""
    theirs = sys.modules.get("torch.distributed.tensor")
    return isinstance(tensor, DTensor) or (
        theirs is not None and isinstance(tensor, theirs.DTensor)
    )


def is_fsdp_shard(tensor: object) -> bool:
    """Whether `fully_shard` has sharded it. `torch.compile` only meets whole weights."""
    is_known = isinstance(tensor, DTensor) and not torch.compiler.is_compiling()
    return is_known and _C.is_data_parallel(cast(DTensor, tensor))


def to_local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of either kind of DTensor. A plain tensor is returned as it is."""
    return cast(DTensor, tensor).to_local() if is_dtensor(tensor) else tensor


def full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Gathers one of our DTensors, which is collective. Any other tensor is returned as it is."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _is_swapped(is_traceable: Callable[[object], bool], tensor: object) -> bool:
    """`Module.to` swaps the objects of traceable tensors, but a DTensor can take new data."""
    return not isinstance(tensor, DTensor) and is_traceable(tensor)


_C.set_dtensor_type(DTensor)
wrap("swap on conversion", _is_swapped)
for _types in FOREACH_TYPES:
    _types.append(DTensor)
