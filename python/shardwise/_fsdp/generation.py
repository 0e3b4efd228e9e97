"""`generate` on a sharded model of transformers."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardwise._compat import GENERATES_IN_STEP
from shardwise._fsdp.module import FSDPModule
from shardwise._nn.changes import Patch, changes_of


class GeneratingUnit(nn.Module):
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return generate_in_unit(self, super().generate, args, kwargs)  # type: ignore[misc]


@torch.no_grad()
def generate_in_unit(model: Any, generate: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Collective. It runs within the unit, since it may call an encoder outside of forward."""
    units = [module._fsdp for module in model.modules() if isinstance(module, FSDPModule)]
    if not all(one.unit.is_pooled for one in units) or _has_other_parallelism(model):
        # Each token takes collectives, so a rank that has finished keeps the others company.
        return model._fsdp.run(model, generate, args, kwargs)

    def at_own_pace(*args: Any, **kwargs: Any) -> Any:
        kwargs.pop("synced_gpus", None)
        with Patch() as patch, contextlib.ExitStack() as entered:
            for module in model.modules():
                if GENERATES_IN_STEP in vars(module):
                    patch.set(module, GENERATES_IN_STEP, False)
            for one in units:  # Then weights are cast once, and not for each token.
                one.unit.enter()
                entered.callback(one.unit.leave, [], one.index)
            return generate(*args, **kwargs)

    return model._fsdp.run(model, at_own_pace, args, kwargs)


def can_generate(module: nn.Module) -> bool:
    return hasattr(type(module), "generate") and hasattr(module, "generation_config")


def _has_other_parallelism(model: nn.Module) -> bool:
    changes = (change for module in model.modules() for change in changes_of(module))
    return any(change.mesh and change.name != "fully_shard" for change in changes)
