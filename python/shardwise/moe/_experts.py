import math
from typing import Any

import torch
from torch import nn

from shardwise import _C
from shardwise._checks.hooks import watch
from shardwise._distributed.groups import AnyGroup, group_of_mesh, group_of_ranks, mesh_of_group
from shardwise._distributed.mesh import DeviceMesh
from shardwise._dtensor import factories
from shardwise._dtensor.tensor import DTensor, to_local
from shardwise._nn.changes import Change, Patch
from shardwise._nn.layers import SelfShardingLayer


class FusedExperts(SelfShardingLayer):
    """SwiGLU experts, of which each rank of `group` owns a part. Collective, and so is each call.

    Attributes:
        gate_up_proj: A DTensor of shape (num_experts, 2 * intermediate, hidden), with `Shard(0)`.
        down_proj: Another such DTensor, of shape (num_experts, hidden, intermediate).
    """

    _native: _C.Experts
    _mesh: DeviceMesh
    _data_mesh: DeviceMesh | None  # The mesh that `fully_shard` was given.
    _ranks_with_one_batch: DeviceMesh | None = None  # The mesh of `parallelize_module`.

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        num_experts: int,
        group: AnyGroup = None,
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        mesh = mesh_of_group(group)

        def stack(*shape: int) -> nn.Parameter:
            empty = factories.empty(
                num_experts, *shape, dtype=dtype, device_mesh=mesh, placements=[_C.Shard(0)]
            )
            return nn.Parameter(empty)

        with Patch() as patch:
            self._distribute_over(mesh, (num_experts, hidden, intermediate), "FusedExperts", patch)
            self.gate_up_proj = stack(2 * intermediate, hidden)
            self.down_proj = stack(hidden, intermediate)
            self.reset_parameters()
            self._move_into_pool()
            watch(self, patch)
            patch.keep(self, Change("FusedExperts", mesh=mesh, is_reversible=False))

    def _distribute_over(self, mesh: DeviceMesh, shape: Any, name: str, patch: Patch) -> None:
        """Creates the C++ layer, which checks `shape`, that of `down_proj`."""
        count, hidden, inner = shape
        patch.set(self, "_native", _C.Experts(hidden, inner, count, mesh._native, name))
        patch.set(self, "_mesh", mesh)
        patch.set(self, "_data_mesh", None)

    def _is_sharded_for(self, mesh: _C.DeviceMesh) -> bool:
        """Experts spread over ranks of `mesh` stay as they are. Others are sharded further."""
        submesh = set(self._mesh._native.ranks)
        return len(submesh & set(mesh.ranks)) > 1 or len(submesh) == 1

    def _join_data_parallel(self, mesh: _C.DeviceMesh) -> None:
        self._data_mesh = DeviceMesh._wrap(mesh)
        settings = self._native.settings
        if not self._is_sharded_for(mesh):
            settings.may_pool = False
            settings.gradient_divisor = None
            return
        settings.gradient_divisor = len(mesh.ranks)
        if set(mesh.ranks) <= set(self._mesh._native.ranks):
            return
        own = str(self._mesh.get_local_rank()).encode()
        places = group_of_mesh(mesh).exchange(own, "finding the replicas of experts")
        holders = [r for r, place in zip(sorted(mesh.ranks), places, strict=True) if place == own]
        settings.replicas = [group_of_ranks(holders, mesh)]

    def _set_gradient_divide_factor(self, factor: float) -> None:
        settings = self._native.settings
        settings.gradient_divisor = factor if settings.may_pool else 1  # Or else the unit divides.

    @torch.no_grad()
    def _move_into_pool(self) -> None:
        """Moves the weights to shared memory now, by a forward with no tokens.

        Otherwise the first real call would, and leave aliases such as a state dict's behind.
        """
        local = to_local(self.down_proj)
        if local.is_cpu and self._mesh.device_type == "cpu":
            x, ids = local.new_empty(0, local.shape[1]), local.new_empty(0, 1, dtype=torch.long)
            self._native.forward(x, ids, ids.float(), self.gate_up_proj, self.down_proj)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws each matrix as `nn.Linear` does. A seed gives the same on any number of ranks."""
        for weight in (self.gate_up_proj, self.down_proj):
            bound = 1 / math.sqrt(weight.shape[2])
            weight.uniform_(-bound, bound)

    def forward(
        self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor
    ) -> torch.Tensor:
        """For each token, the sum of its experts' outputs times their weights.

        Each rank passes its own tokens, however many. The gradients of the experts' weights are
        sums over the tokens of all ranks.

        Args:
            x: Of shape (tokens, hidden).
            topk_ids: Integers of shape (tokens, k).
            topk_weights: Of the same shape.
        """
        mesh = self._ranks_with_one_batch
        if mesh is not None and isinstance(x, torch.Tensor) and not isinstance(x, DTensor):
            shared = DTensor.from_local(x, mesh, [_C.Replicate()], x.shape)
            return to_local(self.forward(shared, topk_ids, topk_weights))
        inputs = x, topk_ids, topk_weights, self.gate_up_proj, self.down_proj
        # Refusing is left to C++, which does it on all ranks.
        return self._native.forward(*(t if isinstance(t, torch.Tensor) else None for t in inputs))

    def extra_repr(self) -> str:
        experts, hidden, intermediate = self.down_proj.shape
        return f"{hidden=}, {intermediate=}, num_experts={experts}, ranks={self._mesh.size()}"


def pool_experts(model: nn.Module) -> None:
    """Does now what the first forward after `to_empty` would. Collective."""
    for layer in model.modules():
        if isinstance(layer, FusedExperts) and layer._native.settings.may_pool:
            layer._move_into_pool()
