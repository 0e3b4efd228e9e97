"""FSDP for a described model: which modules are its units, and in which dtype they compute."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwise._distributed.mesh import DeviceMesh
from shardwise._dtensor.tensor import is_dtensor
from shardwise._fsdp.policies import MixedPrecisionPolicy
from shardwise._fsdp.shard import fully_shard
from shardwise._models.description import Description
from shardwise._models.structure import describe
from shardwise._nn.changes import Change, Patch
from shardwise._nn.missing import present
from shardwise._nn.subclasses import original_class


class Sharding(NamedTuple):
    """What the loop around a model asks of its units.

    Attributes:
        averages: Whether gradients are the mean over the ranks. Otherwise they are the sum, for
            a loss that is divided by the tokens of the whole batch.
        exact_weights: The names of the weights that are not cast, beside the model's own choice.
        optional_blocks: Those that a rank may skip, which therefore cannot be units.
    """

    averages: bool = False
    exact_weights: Collection[str] = ()
    optional_blocks: Collection[str] = ()


FOR_TEXT = Sharding()  # This is what `shardwise train` asks for if the data has no pictures.


def shard(
    model: nn.Module,
    mesh: DeviceMesh,
    dtype: torch.dtype | None,
    may_pool: bool = True,
    sharding: Sharding = FOR_TEXT,
) -> None:
    """Makes each block a unit, and the rest one more. They compute in `dtype`, if there is one."""
    found = describe(model)
    # Inputs are not cast, since the model's own code chooses the dtypes between its layers.
    policy = MixedPrecisionPolicy(dtype, dtype and torch.float32, cast_forward_inputs=False)
    pooled = None if may_pool and not writes_weights(model, found) else False
    for table in present(model, filter(None, [found.token_embedding])).values():
        if original_class(type(table)) is nn.Embedding and mesh.device_type == "cpu":
            _make_gradient_sparse(table)
    blocks = [path for path in found.blocks if path not in sharding.optional_blocks]
    units: list[Any] = list(dict.fromkeys([*present(model, blocks).values(), model]))
    for unit in units:
        is_inner = unit is not model  # Backward begins where the outermost forward ends.
        fully_shard(
            unit, mesh=mesh, reshard_after_forward=is_inner, mp_policy=policy, pooled=pooled
        )
        unit.set_gradient_divide_factor(mesh.size() if sharding.averages else 1)
    names = {*found.float32_weights, *sharding.exact_weights}
    exact = {weight for name, weight in model.named_parameters() if name in names}
    for parameter in (one for unit in units for one in unit._fsdp.parameters):
        parameter.keeps_dtype = parameter.tensor in exact


def writes_weights(model: nn.Module, found: Description) -> bool:
    """Whether a forward writes to a weight, or asks for a pointer that could."""
    return found.family.writes_weights or any(
        isinstance(one, nn.RNNBase) or getattr(one, "max_norm", None) for one in model.modules()
    )


def _make_gradient_sparse(table: nn.Embedding) -> None:
    """A sparse gradient adds a few rows to that of a tied head, and needs no table of zeros."""
    if not (is_dtensor(table.weight) or table.scale_grad_by_freq):
        with Patch() as patch:
            patch.set(table, "sparse", True)
            patch.keep(table, Change("a sparse gradient"))
