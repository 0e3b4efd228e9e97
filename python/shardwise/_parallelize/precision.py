"""Where a sharded model computes in fp32, although its units are in a narrower dtype."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from shardwise._compat import buffer_table, parameter_table, share_parameter_table
from shardwise._distributed.mesh import DeviceMesh
from shardwise._fsdp.module import FSDPModule
from shardwise._fsdp.shard import fully_shard
from shardwise._nn.changes import Change, Patch


def shard_in_float32(
    model: nn.Module, weights: list[nn.Parameter], mesh: DeviceMesh, pooled: bool | None
) -> FSDPModule:
    """Makes one more unit, around all others, of `weights` that those have ignored.

    A unit has one dtype, and a module cannot be the unit for these weights: it may hold others
    too, or be read and never called.
    """
    chosen = set(weights)
    unit = _OuterUnit(model, [m for m in model.modules() if chosen & set(m.parameters(False))])
    others = [weight for weight in unit.parameters() if weight not in chosen]
    fully_shard(unit, mesh=mesh, reshard_after_forward=False, ignored_params=others, pooled=pooled)
    with Patch() as patch:
        patch.mix_in(model, _WithinOuterUnit)
        patch.set(model, "_outer_unit", unit)  # And not as a child, which would rename the weights.
        detail = f"for {len(weights)} weights that stay in fp32"
        patch.keep(model, Change("an outer unit", detail, is_reversible=False))
    assert isinstance(unit, FSDPModule)
    return unit


class _OuterUnit(nn.Module):
    def __init__(self, model: nn.Module, owners: list[nn.Module]) -> None:
        super().__init__()
        self.model = model
        # `fully_shard` does not look into other units, so it is shown their tables of weights.
        self.aliases = nn.ModuleList(nn.Module() for _ in owners)
        for alias, owner in zip(self.aliases, owners, strict=True):
            share_parameter_table(alias, owner)

    def forward(self, call: Callable[[], Any]) -> Any:
        return call()


class _WithinOuterUnit(nn.Module):
    _outer_unit: _OuterUnit

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._outer_unit(functools.partial(super().__call__, *args, **kwargs))


@contextlib.contextmanager
def computing_in_float32(model: nn.Module) -> Iterator[None]:
    """For forwards without gradients. Only the units that are running have wider weights."""

    def widen_weights(unit: nn.Module, _args: object) -> None:
        # The unit puts its shards back when it ends. Tied weights share one copy.
        widened = functools.cache(lambda weight: nn.Parameter(weight.float(), weight.requires_grad))
        for module in unit.modules():
            for name, weight in parameter_table(module).items():
                if weight is not None and weight.dtype == torch.bfloat16:
                    parameter_table(module)[name] = widened(weight)

    with Patch() as patch:
        for module in model.modules():
            if isinstance(module, FSDPModule):
                patch.pre_hook(module, widen_weights)
            for name, buffer in buffer_table(module).items():
                if buffer is not None and buffer.dtype == torch.bfloat16:
                    patch.set(module, name, buffer.float(), buffer_table)
        yield
