"""How `fully_shard` treats `FusedExperts`, so that their gradients are means like all others."""

from shardwise import _C
from shardwise._distributed.groups import group_of_mesh, group_of_ranks
from shardwise._distributed.mesh import DeviceMesh
from shardwise.moe import FusedExperts


def stays_as_it_is(layer: FusedExperts, mesh: _C.DeviceMesh) -> bool:
    """Experts that lie along `mesh` are sharded already. Those across it are sharded further."""
    line = set(layer._line._native.ranks)
    return len(line & set(mesh.ranks)) > 1 or len(line) == 1


def join(layer: FusedExperts, mesh: _C.DeviceMesh) -> None:
    """Collective."""
    layer._data_mesh = DeviceMesh._wrap(mesh)
    settings = layer._native.settings
    if not stays_as_it_is(layer, mesh):
        settings.may_pool = False
        settings.gradient_divisor = None
        return
    settings.gradient_divisor = len(mesh.ranks)
    if set(mesh.ranks) <= set(layer._line._native.ranks):
        return
    own = str(layer._line.get_local_rank()).encode()
    places = group_of_mesh(mesh).exchange(own, "finding the replicas of experts")
    holders = [rank for rank, place in zip(sorted(mesh.ranks), places, strict=True) if place == own]
    settings.replicas = [group_of_ranks(holders, mesh)]


def set_divide_factor(layer: FusedExperts, factor: float) -> None:
    settings = layer._native.settings
    settings.gradient_divisor = factor if settings.may_pool else 1  # Or else the unit divides.
