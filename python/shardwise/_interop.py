"""To and from PyTorch's DTensor, whose module is imported only when it is needed."""

from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.device_mesh import DeviceMesh as TorchMesh

from shardwise import _C
from shardwise._dtensor import DTensor
from shardwise._mesh import DeviceMesh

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
    from torch.distributed.tensor import DTensor as TorchDTensor
    from torch.distributed.tensor import placement_types

    if not isinstance(x, DTensor):
        raise TypeError(f"to_torch takes a shardwise DTensor, got a {type(x).__name__}")

    def theirs(placement: Any) -> Any:
        if isinstance(placement, _C.StridedShard):
            return placement_types._StridedShard(placement.dim, split_factor=placement.split_factor)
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
    from torch.distributed._functional_collectives import AsyncCollectiveTensor
    from torch.distributed.tensor import DTensor as TorchDTensor
    from torch.distributed.tensor import Replicate

    if not isinstance(x, TorchDTensor):
        raise TypeError(f"from_torch takes PyTorch's DTensor, got a {type(x).__name__}")
    reduced = [Replicate() if p.is_partial() else p for p in x.placements]
    local = x.to_local(grad_placements=reduced)
    if isinstance(local, AsyncCollectiveTensor):
        local = local.wait()
    return DTensor.from_local(local, x.device_mesh, x.placements, x.shape)
