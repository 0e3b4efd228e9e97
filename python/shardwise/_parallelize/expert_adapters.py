"""LoRA on stacked experts under `parallel.expert`.

The adapters are sharded as any other weights are. In each forward, a rank adds to the experts that
it owns their part of the adapters.
"""

import functools
from typing import Any

import torch
from torch import nn

from shardwise import _C
from shardwise._distributed.mesh import DeviceMesh
from shardwise._dtensor.tensor import DTensor, full_tensor
from shardwise._models.structure import describe
from shardwise._nn.changes import Change, Patch
from shardwise._nn.layers import base_of
from shardwise._nn.missing import present
from shardwise._parallelize.experts import expert_parallel
from shardwise.moe import FusedExperts


def expert_parallel_with_adapters(model: nn.Module, mesh: DeviceMesh) -> list[nn.Module]:
    """Applies `expert_parallel`, and returns peft's wrappers around the experts."""
    layers = present(model, describe(model).routed_experts)
    wrappers = {path: one for path, one in layers.items() if base_of(one) is not one}
    with Patch() as patch:
        patch.replace(model, {path: base_of(one) for path, one in wrappers.items()})
        expert_parallel(model, mesh)
    return list(wrappers.values())


def connect_adapters(wrappers: list[nn.Module], copies: int) -> None:
    """Call this once the model is sharded. Each expert is on `copies` data-parallel ranks."""
    for wrapper in wrappers:
        experts = base_of(wrapper)
        assert isinstance(experts, FusedExperts)
        # The sums are new in each forward, so it would not pay to move them to shared memory.
        experts._native.settings.may_pool = False
        # Each copy gets the gradient of all tokens, and the adapters' unit adds those up again.
        experts._native.settings.gradient_divisor = copies
        with Patch() as patch:
            patch.set(wrapper, "forward", functools.partial(_forward, wrapper, experts))
            patch.keep(wrapper, Change("adapters on distributed experts"))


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
    a, b = (
        full_tensor(one["default"].weight).to(local) for one in (wrapper.lora_A, wrapper.lora_B)
    )
    a, b = a.view(count, -1, inputs)[own], b.view(outputs, -1, count).permute(2, 0, 1)[own]
    total = torch.baddbmm(local, b, a, alpha=wrapper.scaling["default"])
    return DTensor.from_local(total, stack.device_mesh, stack.placements, stack.shape)
