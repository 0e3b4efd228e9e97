"""Converts between process groups, meshes of one dimension, and the groups of the C++ core."""

import weakref
from collections.abc import Iterable
from typing import TypeAlias

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh as TorchMesh

from shardwise import _C
from shardwise._compat import devices_of, group_registry
from shardwise._distributed import backend
from shardwise._distributed.mesh import DeviceMesh, native_mesh, world_mesh

# A mesh of one dimension stands for its group, and None for the world.
AnyGroup: TypeAlias = dist.ProcessGroup | DeviceMesh | TorchMesh | None


def process_group(group: AnyGroup) -> dist.ProcessGroup:
    if group is None:
        if dist.group.WORLD is None:
            raise ValueError("there is no world group; call init_process_group first")
        return dist.group.WORLD
    if isinstance(group, DeviceMesh | TorchMesh):
        return group.get_group()
    if isinstance(group, dist.ProcessGroup):
        return group
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"rank {dist.get_rank()} is not in this group")
    raise TypeError(f"expected a process group or a mesh of one dimension, got {group!r}")


def native_group(group: AnyGroup) -> _C.Group:
    return _C.Group(process_group(group))


def groups_of(meshes: Iterable[DeviceMesh]) -> list[dist.ProcessGroup]:
    groups = dict.fromkeys(group for mesh in meshes for group in mesh.get_all_groups())
    return [group for group in groups if group.size() > 1]


def mesh_of_group(group: AnyGroup) -> DeviceMesh:
    """Returns `group` as a mesh. None means the world, which is started if need be."""
    if group is None:
        return world_mesh()
    if not isinstance(group, DeviceMesh | TorchMesh):
        members = process_group(group)
        device_type = backend.default_device_type()
        is_served = any(device.type == device_type for device in devices_of(members))
        group = TorchMesh.from_group(members, device_type if is_served else "cpu")
    return DeviceMesh._wrap(native_mesh(group))


# The keys are the groups of meshes' first dimensions, so that an entry is freed with its mesh.
_flat_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[tuple[int, ...], _C.Group]] = (
    weakref.WeakKeyDictionary()
)


def group_of_mesh(mesh: _C.DeviceMesh) -> _C.Group:
    """Returns a group of all the ranks of `mesh`. Collective among those ranks alone."""
    return group_of_ranks(mesh.ranks, mesh)


def group_of_ranks(members: Iterable[int], mesh: _C.DeviceMesh) -> _C.Group:
    """Returns a group of some ranks of `mesh`. Collective among those ranks alone."""
    ranks = tuple(sorted(members))
    kind = dist.get_backend(mesh.group(0))
    if len(ranks) == dist.get_world_size() and kind == dist.get_backend():
        return native_group(None)
    known = _flat_groups.setdefault(mesh.group(0), {})
    if ranks not in known:
        known[ranks] = _C.Group(_group_among(ranks, kind))
    return known[ranks]


def _group_among(ranks: Iterable[int], kind: str) -> dist.ProcessGroup:
    world, registry = process_group(None), group_registry()
    # torch names groups by this count, which must stay the same on the ranks outside too. And with
    # a bound device it would split NCCL's communicator, which takes those ranks as well.
    count, device = registry.group_count, world.bound_device_id
    world.bound_device_id = None
    try:
        group = dist.new_group([*ranks], backend.time_limit(), kind, use_local_synchronization=True)
    finally:
        registry.group_count, world.bound_device_id = count, device
    assert isinstance(group, dist.ProcessGroup)
    return group
