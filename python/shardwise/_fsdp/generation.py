"""`generate` on a sharded model of transformers."""

import contextlib
from typing import Any

import torch
from torch import nn

from shardwise._compat import GENERATES_IN_STEP
from shardwise._fsdp.module import FSDPModule
from shardwise._nn.changes import Patch, changes_of


class GeneratingUnit(nn.Module):
    @torch.no_grad()
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Collective. It runs within the unit, since it may call an encoder outside of forward."""
        generate = super().generate  # type: ignore[misc]
        units = [module._fsdp for module in self.modules() if isinstance(module, FSDPModule)]
        if not all(one.unit.is_pooled for one in units) or _has_other_parallelism(self):
            # Each token takes collectives, so a rank that has finished keeps the others company.
            return self._fsdp.run(self, generate, args, kwargs)
        kwargs.pop("synced_gpus", None)

        def at_own_pace(*args: Any, **kwargs: Any) -> Any:
            with Patch() as patch, contextlib.ExitStack() as entered:
                for module in self.modules():
                    if GENERATES_IN_STEP in vars(module):
                        patch.set(module, GENERATES_IN_STEP, False)
                for one in units:  # Then weights are cast once, and not for each token.
                    one.unit.enter()
                    entered.callback(one.unit.leave, [], one.index)
                return generate(*args, **kwargs)

        return self._fsdp.run(self, at_own_pace, args, kwargs)


def can_generate(module: nn.Module) -> bool:
    return hasattr(type(module), "generate") and hasattr(module, "generation_config")


def _has_other_parallelism(model: nn.Module) -> bool:
    changes = (change for module in model.modules() for change in changes_of(module))
    return any(change.mesh and change.name != "fully_shard" for change in changes)
