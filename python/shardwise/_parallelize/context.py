"""`context_parallel`: splits the sequence at a model's blocks, and takes over its attention."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn

from shardwise import _C
from shardwise._checks.batches import inputs_of
from shardwise._checks.hooks import forward_check, watch
from shardwise._checks.models import Parallelism
from shardwise._checks.optimizers import note_parameters
from shardwise._distributed.mesh import AnyMesh, DeviceMesh, line_of
from shardwise._models import attention_interface
from shardwise._modules.layers import backbone_of, blocks_of, pretrained_models_in
from shardwise._tensor_parallel.replicas import entries_of, replicate_the_rest

Module = TypeVar("Module", bound=nn.Module)


def _runs_whole(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> bool:
    """A forward that fills or reads a cache, as `generate` makes them, is not split."""
    from transformers import Cache

    has_cache = any(isinstance(value, Cache) for value in (*args, *kwargs.values()))
    return has_cache or bool(kwargs.get("use_cache") and not module.training)


def _check_if_split(check: Callable[..., None], module: nn.Module, args: Any, kwargs: Any) -> None:
    """A forward that runs whole involves no other rank, so each may have its own inputs."""
    if not _runs_whole(module, args, kwargs):
        check(module, args, kwargs)


@dataclass
class _Context:
    line: DeviceMesh
    method: str
    usual_implementation: str
    is_off: bool = False

    def enter(self, backbone: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.is_off = _runs_whole(backbone, args, kwargs)
        if self.is_off:
            backbone.config._attn_implementation = self.usual_implementation
        elif hasattr(backbone.config, "use_cache"):
            kwargs = kwargs | {"use_cache": False}
        return args, kwargs

    def leave(self, backbone: Any, *_call: object) -> None:
        if self.is_off:
            backbone.config._attn_implementation = attention_interface.IMPLEMENTATION
            self.is_off = False

    def split(self, _block: object, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.is_off:
            return None
        line = self.line._native
        if args:
            return (_C.split_sequence(args[0], line, 1), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": _C.split_sequence(kwargs["hidden_states"], line, 1)}


def context_parallel(model: Module, mesh: AnyMesh, method: str = "auto") -> Module:
    """Spreads each sequence over a 1-D mesh, for a model of transformers. In place, and collective.

    All ranks then pass the same whole batch, and get the loss and gradients of one device.

    Args:
        method: "ulysses", "ring", or "auto" for Ulysses where the key heads divide evenly.
    """
    line = line_of(mesh, "context_parallel")
    if method not in _C.ContextMethod.__members__:
        raise ValueError(f"method must be 'auto', 'ulysses' or 'ring', got {method!r}")
    check_supports_context_parallel(model)
    backbone: Any = backbone_of(model)
    if "_context_parallel" in vars(backbone):
        raise ValueError(f"this {type(model).__name__} is context-parallel already")

    attention_interface.register()
    _unshare_configs(model)
    context = _Context(line, method, backbone.config._attn_implementation)
    backbone.config._attn_implementation = attention_interface.IMPLEMENTATION
    for module in backbone.modules():
        vars(module)["_context_parallel"] = context
    backbone.register_forward_pre_hook(context.enter, with_kwargs=True)
    backbone.register_forward_hook(context.leave, always_call=True)
    for block in blocks_of(model).values():
        block.register_forward_pre_hook(context.split, with_kwargs=True)
    note_parameters(model, "context_parallel")
    replicate_the_rest(model, line, source=0)
    parallelism = Parallelism("context_parallel", line, shares_batch=True)
    watch(model, parallelism)
    for module in entries_of(model):
        check = functools.partial(_check_if_split, forward_check(model, parallelism, inputs_of))
        module.register_forward_pre_hook(check, with_kwargs=True, prepend=True)
    return model


def check_supports_context_parallel(model: nn.Module) -> None:
    name = type(model).__name__
    backbone: Any = backbone_of(model)
    if not pretrained_models_in(backbone) or not blocks_of(model):
        raise TypeError(f"context_parallel takes a model of transformers with blocks, got a {name}")
    if not backbone._can_set_attn_implementation():
        raise ValueError(
            f"{name} computes attention itself and not through transformers' AttentionInterface, "
            "so its sequence cannot be split; use tensor parallelism or fully_shard"
        )
    if backbone.config.is_encoder_decoder or backbone.config.sub_configs:
        raise ValueError(
            f"context_parallel takes one stack of self-attention blocks, but {name} has several; "
            "pass its language model"
        )


def _unshare_configs(model: nn.Module) -> None:
    """Other models may have been built from the same config, and must keep their attention."""
    from transformers import PreTrainedConfig

    copies: dict[int, Any] = {}
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            vars(module)["config"] = copy.deepcopy(config, copies)
