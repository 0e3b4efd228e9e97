"""LoRA on stacked experts under `parallel.expert`.

The adapters are sharded as any other weights are. In each forward, a rank adds to the experts that
it owns their part of the adapters.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from shardwise import _C
from shardwise._dtensor.tensor import DTensor
from shardwise._models.trials import experts_in
from shardwise._modules.layers import base_of
from shardwise._modules.missing import as_unsplit
from shardwise.moe import FusedExperts


@contextlib.contextmanager
def without_adapters(model: nn.Module) -> Iterator[None]:
    """Within this, the experts are in the places of peft's wrappers, and so can be spread."""
    with as_unsplit(model):
        places = [
            (model.get_submodule(path.rpartition(".")[0]), path.rpartition(".")[2], wrapper)
            for path, wrapper in _wrappers_in(model).items()
        ]
    for parent, name, wrapper in places:
        parent._modules[name] = base_of(wrapper)
    try:
        yield
    finally:
        for parent, name, wrapper in places:
            parent._modules[name] = wrapper


def connect_adapters(model: nn.Module, copies: int) -> None:
    """Once the model is sharded. `copies` is the number of data ranks that own each expert."""
    for wrapper in _wrappers_in(model).values():
        experts = base_of(wrapper)
        assert isinstance(experts, FusedExperts)
        # The sums are new in each forward, so it would not pay to move them to shared memory.
        experts._native.settings.may_pool = False
        # Each copy gets the gradient of all tokens, and the adapters' unit adds those up again.
        experts._native.settings.gradient_divisor = copies
        vars(wrapper)["forward"] = functools.partial(_forward, wrapper, experts)


def _wrappers_in(model: nn.Module) -> dict[str, nn.Module]:
    return {path: one for path, one in experts_in(model).items() if base_of(one) is not one}


def _forward(wrapper: Any, experts: FusedExperts, *args: Any, **kwargs: Any) -> Any:
    stacks: dict[str, torch.Tensor] = {}
    while wrapper is not experts:  # peft nests a wrapper for each weight.
        stacks[wrapper.parameter_name] = _adapted(getattr(experts, wrapper.parameter_name), wrapper)
        wrapper = wrapper.base_layer
    return torch.func.functional_call(experts, stacks, args, kwargs)


def _adapted(stack: DTensor, wrapper: Any) -> DTensor:
    count, outputs, inputs = stack.shape
    ranges = _C.region_of(stack, stack.device_mesh.get_rank())[0]
    own = slice(*ranges[0]) if ranges else slice(0)
    local = stack.to_local()
    a, b = (_whole(one["default"].weight).to(local) for one in (wrapper.lora_A, wrapper.lora_B))
    a, b = a.view(count, -1, inputs)[own], b.view(outputs, -1, count).permute(2, 0, 1)[own]
    total = torch.baddbmm(local, b, a, alpha=wrapper.scaling["default"])
    return DTensor.from_local(total, stack.device_mesh, stack.placements, stack.shape)


def _whole(factor: torch.Tensor) -> torch.Tensor:
    return factor.full_tensor() if isinstance(factor, DTensor) else factor
