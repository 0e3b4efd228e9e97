"""Lets a script call more of a sharded model than its forward, as it could in one process.

That is its submodules, such as the model within peft's wrapper, and their `generate`. Each such
call runs as the forward does: within the outermost unit, under autocast, and with plain outputs.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import convert_to_fp32
from torch import nn

from shardwise._compat import pytree
from shardwise._dtensor.tensor import DTensor, is_fsdp_shard
from shardwise._fsdp.generation import can_generate, generate_in_unit
from shardwise._fsdp.module import own_modules
from shardwise._nn.changes import Patch, undo
from shardwise._nn.lazy import LazyTensor

Call = Callable[..., Any]


def allow_calls(model: nn.Module, patch: Patch, has_split_outputs: bool) -> None:
    if has_split_outputs:
        patch.hook(model, lambda _model, _args, output: _with_whole_tensors(output))
    modules: list[Any] = list(dict.fromkeys(own_modules(model)))
    run = functools.partial(_run_submodule, model)
    for module in modules:
        if module is not model and any(map(is_fsdp_shard, module.parameters())):
            patch.set(module, "_shardwise_run", run)
            patch.mix_in(module, _Submodule)
        if can_generate(module):  # The script may have replaced it, so a mixin would be hidden.
            patch.set(module, "generate", functools.partial(_generate, model, module.generate))
    for name in ("merge_and_unload", "unload"):  # These return peft's base, which is no unit.
        if hasattr(model, name):
            patch.set(model, name, functools.partial(_after_undo, model, name))


class _Submodule(nn.Module):
    _shardwise_run: Call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # Only blocks are compiled, and the forward calls those.
            return super().__call__(*args, **kwargs)
        return self._shardwise_run(self, super().__call__, args, kwargs)


def _run_submodule(model: Any, module: nn.Module, call: Call, args: Any, kwargs: Any) -> Any:
    if model._fsdp.unit.is_unsharded or not any(map(is_fsdp_shard, module.parameters())):
        return call(*args, **kwargs)
    return model._fsdp.run(model, functools.partial(_like_forward, model, call), args, kwargs)


def _generate(model: Any, generate: Call, /, *args: Any, **kwargs: Any) -> Any:
    return generate_in_unit(model, functools.partial(_like_forward, model, generate), args, kwargs)


def _like_forward(model: Any, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    dtype, device = model._fsdp.precision.param_dtype, next(model.parameters()).device
    with torch.autocast(device.type, dtype) if dtype else contextlib.nullcontext():
        output = _with_whole_tensors(call(*args, **kwargs))
    return convert_to_fp32(output) if dtype else output


def _with_whole_tensors(output: Any) -> Any:
    """Metrics and losses expect plain tensors. Lazy logits stay, since they may never be read."""

    def whole(tensor: DTensor) -> torch.Tensor:
        return tensor if isinstance(tensor, LazyTensor) else tensor.full_tensor()

    return pytree.tree_map_only(DTensor, whole, output)


def _after_undo(model: nn.Module, method: str, /, *args: Any, **kwargs: Any) -> Any:
    undo(model)
    return getattr(model, method)(*args, **kwargs)
