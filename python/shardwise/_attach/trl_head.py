"""Gives TRL's log-probabilities of labels the fused operator, for one model at a time.

TRL replaces a model's forward by one that computes the head in chunks. That forward is copied with
another function for the chunks, so all that is around them stays TRL's own.
"""

import functools
from collections.abc import Callable
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from shardwise._compat import TRL_HEAD, TRL_SKIPS_UNLABELLED
from shardwise._dtensor.tensor import full_tensor
from shardwise._nn.changes import Change, Patch
from shardwise._nn.subclasses import copy_of


def adapt(model: nn.Module, may_fuse: bool) -> None:
    for module in model.modules():
        forward = getattr(vars(module).get("forward"), "__func__", None)
        if forward is None or TRL_HEAD not in forward.__code__.co_names:
            continue
        theirs = forward.__globals__[TRL_HEAD].apply
        is_fused = may_fuse and next(module.parameters()).is_cpu  # Elsewhere TRL has Triton.
        chunks = functools.partial(_fused, theirs) if is_fused else theirs
        scope = forward.__globals__ | {
            TRL_HEAD: SimpleNamespace(apply=functools.partial(_on_plain_tensors, chunks))
        }
        if is_fused:
            scope[TRL_SKIPS_UNLABELLED] = lambda _device: True
        with Patch() as patch:
            adapted = copy_of(forward, scope, forward.__closure__)
            patch.on_undo(module, functools.partial(_restore, forward, adapted))
            module.forward = MethodType(adapted, module)
            patch.keep(module, Change("fused linear_log_probs" if is_fused else "a whole head"))


def _restore(original: Any, adapted: Any, module: nn.Module) -> None:
    """A later trainer may have set another forward, with its own temperature and outputs."""
    if getattr(module.forward, "__func__", None) is adapted:
        module.forward = MethodType(original, module)


def _on_plain_tensors(chunks: Callable[..., Any], *arguments: Any) -> Any:
    """TRL gathers a head that tensor parallelism has split, but only if its DTensor is torch's."""
    return chunks(*map(full_tensor, arguments))


def _fused(theirs: Callable[..., Any], *arguments: Any) -> Any:
    hidden, weight, bias, labels, temperature, _, softcap, scale, outputs, *subsets = arguments
    if any(subset is not None for subset in subsets):  # These restrict the classes.
        return theirs(*arguments)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else hidden.dtype
    log_probs, *statistics = torch.ops.shardwise.linear_log_probs(
        hidden.to(dtype),
        weight.to(dtype),
        None if bias is None else bias.to(dtype),
        labels,
        logit_scale=scale / temperature,
        softcap=softcap and softcap / temperature,
    )
    names = "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"
    wanted = (one if name in outputs else None for name, one in zip(names, statistics, strict=True))
    return log_probs, *wanted, None
