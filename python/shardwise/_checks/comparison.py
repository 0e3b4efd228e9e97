"""Compares tensors between the ranks of a mesh."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import nn

from shardwise import _C
from shardwise._distributed.mesh import DeviceMesh
from shardwise._dtensor.tensor import DTensor


def is_comparable(tensor: torch.Tensor) -> bool:
    """Subclasses such as PyTorch's DTensor are not compared, since each rank may hold anything."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return type(tensor) in (torch.Tensor, nn.Parameter, DTensor) and is_dense and not tensor.is_meta


def submeshes_of(mesh: DeviceMesh) -> Iterator[DeviceMesh]:
    """The 1-D meshes through this rank, one for each dimension that has other ranks too."""
    for dim, size in enumerate(mesh.shape):
        if size > 1:
            yield DeviceMesh._wrap(mesh._native.slice([dim]))


def differences(
    mesh: DeviceMesh,
    tensors: Mapping[str, torch.Tensor],
    *,
    allow_rounding: bool,
    apart: Sequence[DeviceMesh] = (),
) -> dict[str, str]:
    """By name, how the tensors differ between ranks of `mesh` that have the same part of them.

    Ranks that differ in their place in a mesh of `apart` are not compared. The call is collective,
    and gives the same on all ranks of `mesh`.
    """
    return _C.find_differences(mesh._native, tensors, allow_rounding, [m._native for m in apart])
