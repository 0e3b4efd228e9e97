"""How each kind of parallelism puts a model under the checks."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardwise._checks.batches import check_batch
from shardwise._checks.first_steps import OnFirstCalls
from shardwise._checks.models import (
    Parallelism,
    applied,
    check_weights,
    loaded,
    meshes_of,
    parameters_of,
)
from shardwise._checks.optimizers import note_parameters
from shardwise._dtensor.tensor import DTensor

# Takes a call's positional and keyword arguments, and returns those that must be equal.
Selection = Callable[[Any, Any], dict[str, torch.Tensor]]


def watch(model: nn.Module, parallelism: Parallelism) -> None:
    """Call it once the model has its new parameters."""
    if model not in applied:
        model.register_load_state_dict_pre_hook(_note_loading)
    applied.setdefault(model, []).append(parallelism)
    note_parameters(model)


def _note_loading(model: nn.Module, state: dict[str, Any], prefix: str, *_rest: object) -> None:
    """Plain weights do not count: the user may broadcast them, and their replicas are compared."""
    weights = parameters_of(model).items()
    if any(prefix + name in state for name, weight in weights if isinstance(weight, DTensor)):
        loaded.add(model)


def forward_check(
    model: nn.Module, parallelism: Parallelism, select: Selection | None = None
) -> Callable[[nn.Module, Any, Any], None]:
    """A forward pre-hook with keywords, for `model` or a part that each of its forwards runs."""
    reference = weakref.ref(model)

    def check(module: nn.Module, args: Any, kwargs: Any) -> None:
        whole = reference() or module  # A deep copy of the model has this hook too.
        if select is not None:
            check_batch(select(args, kwargs), parallelism.mesh, parallelism.call, meshes_of(whole))
        check_weights(whole)

    return OnFirstCalls(check)
