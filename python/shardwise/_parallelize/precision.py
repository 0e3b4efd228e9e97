"""Where a sharded model computes in fp32, although its units are in a narrower dtype."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

import shardwise as sw
from shardwise._models.files.adapter_names import unwrapped_name
from shardwise._modules.changes import mix_in


def float32_weights_of(model: PreTrainedModel) -> list[nn.Parameter]:
    """Those that transformers loads in fp32 whatever the dtype, such as many a router's."""
    patterns = [glob.replace("*", ".*") for glob in model._keep_in_fp32_modules_strict or ()]
    return [
        weight
        for name, weight in model.named_parameters()
        if any(re.search(pattern, unwrapped_name(name)) for pattern in patterns)
    ]


def shard_in_float32(
    model: nn.Module, weights: list[nn.Parameter], mesh: sw.DeviceMesh, pooled: bool | None
) -> sw.FSDPModule:
    """Makes one more unit, around all others, of `weights` that those have ignored.

    A unit has one dtype, and a module cannot be the unit for these weights: it may hold others
    too, or be read and never called.
    """
    chosen = set(weights)
    unit = _OuterUnit(model, [m for m in model.modules() if chosen & set(m.parameters(False))])
    others = [weight for weight in unit.parameters() if weight not in chosen]
    sw.fully_shard(
        unit, mesh=mesh, reshard_after_forward=False, ignored_params=others, pooled=pooled
    )
    mix_in(_WithinOuterUnit, model)
    vars(model)["_outer_unit"] = unit  # And not as a child, which would rename the weights.
    assert isinstance(unit, sw.FSDPModule)
    return unit


class _OuterUnit(nn.Module):
    def __init__(self, model: nn.Module, owners: list[nn.Module]) -> None:
        super().__init__()
        self.model = model
        # `fully_shard` does not look into other units, so it is shown their tables of weights.
        self.aliases = nn.ModuleList(nn.Module() for _ in owners)
        for alias, owner in zip(self.aliases, owners, strict=True):
            alias._parameters = owner._parameters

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
            for name, weight in module._parameters.items():
                if weight is not None and weight.dtype == torch.bfloat16:
                    module._parameters[name] = widened(weight)

    with contextlib.ExitStack() as undo:
        for module in model.modules():
            if isinstance(module, sw.FSDPModule):
                undo.enter_context(module.register_forward_pre_hook(widen_weights))
            for name, buffer in module._buffers.items():
                if buffer is not None and buffer.dtype == torch.bfloat16:
                    undo.callback(module._buffers.__setitem__, name, buffer)
                    module._buffers[name] = buffer.float()
        yield
