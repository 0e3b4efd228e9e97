"""What the package takes for a process group."""

from typing import TypeAlias

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh as TorchMesh

from shardwise import _C
from shardwise._mesh import DeviceMesh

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
