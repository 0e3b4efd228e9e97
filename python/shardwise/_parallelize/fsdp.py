"""FSDP for a described model: which modules are its units, and in which dtype they compute."""

from typing import Any

import torch
from torch import nn

from shardwise._distributed.mesh import DeviceMesh
from shardwise._dtensor.tensor import is_dtensor
from shardwise._fsdp.policies import MixedPrecisionPolicy
from shardwise._fsdp.shard import fully_shard
from shardwise._models.structure import describe
from shardwise._nn.changes import Change, Patch
from shardwise._nn.missing import present
from shardwise._nn.subclasses import original_class


def shard(model: nn.Module, mesh: DeviceMesh, dtype: torch.dtype, may_pool: bool = True) -> None:
    """Makes each block a unit, and the rest one more. Shards stay in fp32."""
    found = describe(model)
    # Inputs are not cast, since the model's own code chooses the dtypes between its layers.
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    pooled = None if may_pool and not found.family.writes_weights else False
    for table in present(model, filter(None, [found.token_embedding])).values():
        if original_class(type(table)) is nn.Embedding and mesh.device_type == "cpu":
            _make_gradient_sparse(table)
    units: list[Any] = list(dict.fromkeys([*present(model, found.blocks).values(), model]))
    for unit in units:
        is_inner = unit is not model  # Backward begins where the outermost forward ends.
        fully_shard(
            unit, mesh=mesh, reshard_after_forward=is_inner, mp_policy=policy, pooled=pooled
        )
        # Each rank's loss is already divided by the tokens of the whole batch.
        unit.set_gradient_divide_factor(1)
    exact = {weight for name, weight in model.named_parameters() if name in found.float32_weights}
    for parameter in (one for unit in units for one in unit._fsdp.parameters):
        parameter.keeps_dtype = parameter.tensor in exact


def _make_gradient_sparse(table: nn.Embedding) -> None:
    """A sparse gradient adds a few rows to that of a tied head, and needs no table of zeros."""
    if not (is_dtensor(table.weight) or table.scale_grad_by_freq):
        with Patch() as patch:
            patch.set(table, "sparse", True)
            patch.keep(table, Change("a sparse gradient"))
