"""`context_parallel`: splits the sequence at a model's blocks, and takes over its attention."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn

from shardwise import _C
from shardwise._checks.batches import inputs_of
from shardwise._checks.hooks import forward_check, watch
from shardwise._checks.optimizers import note_parameters
from shardwise._compat import ATTENTION_IMPLEMENTATION
from shardwise._distributed.mesh import AnyMesh, DeviceMesh, mesh_1d
from shardwise._models import attention_interface
from shardwise._models.attention_interface import CONTEXT, config_of, uses_cache
from shardwise._models.structure import describe
from shardwise._nn.changes import Change, Patch
from shardwise._nn.missing import present
from shardwise._tensor_parallel.replicas import replicate_the_rest, share_random_numbers

Module = TypeVar("Module", bound=nn.Module)


def _check_if_split(check: Callable[..., None], module: nn.Module, args: Any, kwargs: Any) -> None:
    """A forward that runs whole involves no other rank, so each may have its own inputs."""
    if not uses_cache(module, args, kwargs):
        check(module, args, kwargs)


@dataclass
class _Context:
    mesh: DeviceMesh
    method: str
    usual_implementation: str
    is_off: bool = False

    def enter(self, backbone: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.is_off = uses_cache(backbone, args, kwargs)
        if self.is_off:
            setattr(config_of(backbone), ATTENTION_IMPLEMENTATION, self.usual_implementation)
        elif hasattr(config_of(backbone), "use_cache"):
            kwargs = kwargs | {"use_cache": False}
        return args, kwargs

    def leave(self, backbone: Any, *_call: object) -> None:
        if self.is_off:
            setattr(
                config_of(backbone), ATTENTION_IMPLEMENTATION, attention_interface.IMPLEMENTATION
            )
            self.is_off = False

    def split(self, _block: object, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.is_off:
            return None
        mesh = self.mesh._native
        if args:
            return (_C.split_sequence(args[0], mesh, 1), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": _C.split_sequence(kwargs["hidden_states"], mesh, 1)}


def context_parallel(model: Module, mesh: AnyMesh, method: str = "auto") -> Module:
    """Spreads each sequence over a 1-D mesh, for a model of transformers. In place, and collective.

    All ranks then pass the same whole batch, and get the loss and gradients of one device. Each
    runs any vision encoder whole.

    Args:
        method: "ulysses", "ring", or "auto" for Ulysses where the key heads divide evenly.
    """
    mesh = mesh_1d(mesh, "context_parallel")
    if method not in _C.ContextMethod.__members__:
        raise ValueError(f"method must be 'auto', 'ulysses' or 'ring', got {method!r}")
    description = describe(model)
    if obstacle := description.context_obstacle:
        kind = ValueError if description.is_pretrained and description.blocks else TypeError
        raise kind(f"context_parallel cannot take a {description.name}, which {obstacle}")
    backbone: Any = model.get_submodule(description.backbone)
    if CONTEXT in vars(backbone):
        raise ValueError(f"this {description.name} is context-parallel already")

    with Patch() as patch:
        context = _Context(mesh, method, getattr(config_of(backbone), ATTENTION_IMPLEMENTATION))
        attention_interface.install(model, backbone, patch)
        for module in backbone.modules():
            patch.set(module, CONTEXT, context)
        patch.pre_hook(backbone, context.enter, with_kwargs=True)
        patch.hook(backbone, context.leave, always_call=True)
        for block in present(model, description.text_blocks).values():
            patch.pre_hook(block, context.split, with_kwargs=True)

        note_parameters(model, "context_parallel")
        replicate_the_rest(model, mesh, source=0)
        share_random_numbers(backbone, mesh, patch)
        change = Change("context_parallel", f"method {method}", mesh, shares_batch=True)
        watch(model, patch)
        for entry in dict.fromkeys([model, backbone]):
            check = functools.partial(_check_if_split, forward_check(model, change, inputs_of))
            patch.pre_hook(entry, check, with_kwargs=True, prepend=True)
        patch.keep(model, change)
    return model
