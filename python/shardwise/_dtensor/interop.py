"""Converts to and from PyTorch's DTensor, whose module is imported only when it is needed."""

import functools
from typing import TYPE_CHECKING, Any, cast

import torch
from torch.distributed.device_mesh import DeviceMesh as TorchMesh

from shardwise import _C
from shardwise._compat import awaited, local_tensor_of, strided_shard_in
from shardwise._distributed.mesh import DeviceMesh, native_mesh
from shardwise._dtensor.tensor import DTensor, is_dtensor, native_placements

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor as TorchDTensor


def _torch_mesh(mesh: DeviceMesh) -> TorchMesh:
    names = mesh.mesh_dim_names or tuple(f"dim{dim}" for dim in range(mesh.ndim))
    if mesh.ndim == 1:
        return TorchMesh.from_group(
            mesh.get_group(), mesh.device_type, mesh_dim_names=mesh.mesh_dim_names
        )
    return TorchMesh.from_group(
        mesh.get_all_groups(), mesh.device_type, mesh.mesh, mesh_dim_names=names
    )


def to_torch(x: DTensor) -> "TorchDTensor":
    """PyTorch's DTensor on the same shards. Differentiable.

    Shards that no placement describes, such as those of a slice, are first redistributed.
    """
    from torch.distributed.tensor import DTensor as TorchDTensor, placement_types

    if not isinstance(x, DTensor):
        raise TypeError(f"to_torch takes a shardwise DTensor, got a {type(x).__name__}")

    def theirs(placement: Any) -> Any:
        if isinstance(placement, _C.StridedShard):
            return strided_shard_in(placement_types)(
                placement.dim, split_factor=placement.split_factor
            )
        if isinstance(placement, _C.Shard):
            return placement_types.Shard(placement.dim)
        if isinstance(placement, _C.Partial):
            return placement_types.Partial(placement.reduce_op)
        return placement_types.Replicate()

    x = x.redistribute(placements=x.placements)
    placements = [theirs(placement) for placement in x.placements]
    mesh = _torch_mesh(x.device_mesh)
    return TorchDTensor.from_local(x.to_local(), mesh, placements, shape=x.shape, stride=x.stride())


def from_torch(x: torch.Tensor) -> DTensor:
    """A DTensor on the shards of PyTorch's. Differentiable."""
    from torch.distributed.tensor import DTensor as TorchDTensor, Replicate

    if not isinstance(x, TorchDTensor):
        raise TypeError(f"from_torch takes PyTorch's DTensor, got a {type(x).__name__}")
    reduced = [Replicate() if p.is_partial() else p for p in x.placements]
    local = awaited(x.to_local(grad_placements=reduced))
    return DTensor.from_local(local, x.device_mesh, x.placements, shape=x.shape, stride=x.stride())


class TorchDTensorConverter:
    """A quick `from_torch` for the many tensors of one optimizer step, unseen by autograd."""

    def __init__(self) -> None:
        self._mesh = functools.cache(native_mesh)

    def __call__(self, x: Any) -> torch.Tensor:
        """Converts a DTensor of PyTorch's, and returns any other tensor as it is."""
        if isinstance(x, DTensor) or not is_dtensor(x):
            return cast(torch.Tensor, x)
        mesh = self._mesh(x.device_mesh)
        placements = native_placements(x.placements, mesh)
        return _C.wrap_shard(awaited(local_tensor_of(x)), mesh, placements, x.shape)
