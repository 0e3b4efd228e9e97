"""Compares tensors between the ranks of a mesh."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import nn

from shardwise import _C
from shardwise._distributed.mesh import DeviceMesh
from shardwise._dtensor.tensor import DTensor


def is_comparable(tensor: torch.Tensor) -> bool:
    """Other subclasses, such as PyTorch's DTensor, may hold anything on each rank."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return type(tensor) in (torch.Tensor, nn.Parameter, DTensor) and is_dense and not tensor.is_meta


def submeshes_of(mesh: DeviceMesh) -> Iterator[DeviceMesh]:
    """The 1-D meshes through this rank, one for each dimension that has other ranks too."""
    for dim, size in enumerate(mesh.shape):
        if size > 1:
            yield DeviceMesh._wrap(mesh._native.slice([dim]))


def may_have_replicas(tensor: torch.Tensor, submesh: DeviceMesh) -> bool:
    """False if each rank of `submesh` has another shard of it. They all give the same answer."""
    if not isinstance(tensor, DTensor):
        return True
    mesh = _C.device_mesh_of(tensor)
    return not any(
        set(submesh._native.ranks) <= set(mesh.slice([dim]).ranks) for dim in _split_dims(tensor)
    )


def _split_dims(tensor: DTensor) -> list[int]:
    return [dim for dim, placement in enumerate(tensor.placements) if not placement.is_replicate()]


def labelled_shards(
    tensors: Mapping[str, torch.Tensor], apart: Sequence[DeviceMesh] = ()
) -> dict[str, torch.Tensor]:
    """This rank's shards, each under its name and a suffix that says which part it is.

    The suffix also differs between the ranks of the meshes in `apart`.
    """
    shards = {}
    for name, tensor in tensors.items():
        part = [place for mesh in apart for place in mesh.get_coordinate()]
        if isinstance(tensor, DTensor):
            coordinate = _C.device_mesh_of(tensor).coordinate
            part += [coordinate[dim] for dim in _split_dims(tensor)]
        shards[f"{name}@{part}"] = (
            _C.local_tensor(tensor) if isinstance(tensor, DTensor) else tensor
        )
    return shards


def differences(
    mesh: DeviceMesh,
    tensors: Mapping[str, torch.Tensor],
    *,
    allow_rounding: bool,
    apart: Sequence[DeviceMesh] = (),
) -> dict[str, str]:
    """By name, how the tensors differ between ranks of `mesh` that have the same part of them.

    Collective, and the same on all those ranks.
    """
    found = _C.find_differences(mesh._native, labelled_shards(tensors, apart), allow_rounding)
    return {label.rpartition("@")[0]: how for label, how in found.items()}


def groups_of(meshes: Iterable[DeviceMesh]) -> list[dist.ProcessGroup]:
    groups = dict.fromkeys(group for mesh in meshes for group in mesh.get_all_groups())
    return [group for group in groups if group.size() > 1]
