"""Which inputs of a tensor-parallel model must be the same on all ranks."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from shardwise._checks.batches import check_batch, inputs_of
from shardwise._checks.first_steps import OnFirstCalls
from shardwise._checks.hooks import Selection, forward_check, watch
from shardwise._checks.models import Parallelism
from shardwise._distributed.mesh import DeviceMesh
from shardwise._tensor_parallel.replicas import entries_of
from shardwise._tensor_parallel.styles import ParallelStyle

_CALL = "parallelize_module"


def watch_inputs(
    model: nn.Module,
    line: DeviceMesh,
    own_plan: Sequence[tuple[str, ParallelStyle]] | None,
    has_local_outputs: bool,
) -> None:
    """Under a derived plan, every plain input of the model is whole.

    Under the user's `own_plan` one may be a rank's part, so each layer checks what it takes for
    whole. Tokens, labels and masks are still checked at the model if only features are split.
    """
    select: Selection | None = inputs_of
    if own_plan is not None:
        styled = [(path, model.get_submodule(path), style) for path, style in own_plan]
        has_parts = any(style._has_plain_parts(layer) for _, layer, style in styled)
        select = None if has_parts else _integer_inputs
        for path, layer, style in styled:
            check = functools.partial(_check_layer, line, path, style, has_local_outputs)
            layer.register_forward_pre_hook(OnFirstCalls(check), prepend=True)
    parallelism = Parallelism(_CALL, line, shares_batch=True)
    watch(model, parallelism)
    for module in entries_of(model):
        hook = forward_check(model, parallelism, select)
        module.register_forward_pre_hook(hook, with_kwargs=True, prepend=True)


def _integer_inputs(args: Any, kwargs: Any) -> dict[str, torch.Tensor]:
    inputs = inputs_of(args, kwargs).items()
    return {name: x for name, x in inputs if not (x.is_floating_point() or x.is_complex())}


def _check_layer(
    line: DeviceMesh,
    path: str,
    style: ParallelStyle,
    has_local_outputs: bool,
    layer: nn.Module,
    args: Any,
) -> None:
    """Only the ranks of `line` take part, since other replicas need not run this layer."""
    x = args[0] if args else None
    if isinstance(x, torch.Tensor) and style._takes_whole(layer, x, has_local_outputs):
        name = f"the input of {path or type(layer).__name__}"
        check_batch(inputs_of((), {name: x}), line, _CALL, [line])
