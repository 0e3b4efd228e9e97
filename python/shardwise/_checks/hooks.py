"""How each kind of parallelism puts a model under the checks."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardwise._checks.batches import check_same_inputs
from shardwise._checks.first_steps import OnFirstCalls
from shardwise._checks.models import (
    check_weights,
    loaded,
    meshes_of,
    parallel_models,
    parameters_of,
)
from shardwise._checks.optimizers import note_parameters
from shardwise._dtensor.tensor import DTensor
from shardwise._nn.changes import Change, Patch

# Takes a call's positional and keyword arguments, and returns those that must be equal.
Selection = Callable[[Any, Any], dict[str, torch.Tensor]]


def watch(model: nn.Module, patch: Patch) -> None:
    """Puts `model` under the checks. Call it once the model has its new parameters."""
    if model not in parallel_models:
        patch.hold(model, model.register_load_state_dict_pre_hook(_note_loading))
        patch.on_undo(model, _stop_watching)
        parallel_models[model] = None
    note_parameters(model)


def _stop_watching(model: nn.Module) -> None:
    parallel_models.pop(model, None)
    note_parameters(model, "undo")


def _note_loading(model: nn.Module, state: dict[str, Any], prefix: str, *_rest: object) -> None:
    """Plain weights do not count: the user may broadcast them, and their replicas are compared."""
    weights = parameters_of(model).items()
    if any(prefix + name in state for name, weight in weights if isinstance(weight, DTensor)):
        loaded.add(model)


def forward_check(
    model: nn.Module, change: Change, select: Selection | None = None
) -> Callable[[nn.Module, Any, Any], None]:
    """A forward pre-hook with keywords, for `model` or a part that each of its forwards runs."""
    reference = weakref.ref(model)

    def check(module: nn.Module, args: Any, kwargs: Any) -> None:
        whole = reference() or module  # A deep copy of the model has this hook too.
        if select is not None and change.mesh is not None:
            check_same_inputs(select(args, kwargs), change.mesh, change.name, meshes_of(whole))
        check_weights(whole)

    return OnFirstCalls(check)
