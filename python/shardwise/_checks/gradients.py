"""Ranks that pass their own batches must reduce every gradient before they use it."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from shardwise._checks.comparison import differences, is_comparable
from shardwise._checks.first_steps import OnFirstCalls
from shardwise._checks.models import (
    how_to_reduce,
    ignored_parameters,
    is_left_to_the_user,
    meshes_of,
    parallel_models,
    parameters_of,
    submeshes_with_changes,
)
from shardwise._distributed.agreement import on_every_rank
from shardwise._distributed.groups import groups_of
from shardwise._dtensor.tensor import DTensor
from shardwise._nn.changes import changes_of
from shardwise.errors import Error

# The check for each list of parameters that has been clipped, under the first of them.
_clippings = WeakIdKeyDictionary()


def models_with(parameters: Sequence[torch.Tensor]) -> dict[nn.Module, dict[str, torch.Tensor]]:
    """The parallel modules that have some of `parameters`, each with those by name."""
    wanted = set(parameters)
    found = {
        model: {name: weight for name, weight in parameters_of(model).items() if weight in wanted}
        for model in list(parallel_models)
    }
    return {model: own for model, own in found.items() if own}


class GradientCheck:
    """Compares between ranks the gradients that nothing is known to reduce. Collective.

    The user may well reduce them by hand or with DDP, so only the values can tell. Make it before
    the weights are updated, and call it when the gradients are final.
    """

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        models = models_with(parameters)
        changes = [one for model in models for one in changes_of(model)]
        self._groups = groups_of(mesh for model in models for mesh in meshes_of(model))
        # Ranks that share a batch compute equal gradients, but an accelerator may round them apart.
        self._shared = list(dict.fromkeys(c.mesh for c in changes if c.mesh and c.shares_batch))

        # The outermost module comes last, and has the longest names.
        names = {weight: name for own in models.values() for name, weight in own.items()}
        ignored = ignored_parameters()
        weights = {
            _describe(index, weight, names.get(weight)): weight
            for index, weight in enumerate(parameters)
            if is_comparable(weight) and weight not in ignored
        }
        self._due = []
        for submesh, change in submeshes_with_changes(p for p in changes if not p.shares_batch):
            due = {name: w for name, w in weights.items() if is_left_to_the_user(w, submesh)}
            if not due:
                continue
            # A weight outside of the models is a replica only if the ranks have it alike.
            if outside := {name: weight for name, weight in due.items() if weight not in names}:
                own = differences(submesh, outside, allow_rounding=False, apart=self._shared)
                due = {name: weight for name, weight in due.items() if name not in own}
            self._due.append((submesh, change, due))

    def __call__(self) -> None:
        problems = []
        for mesh, change, weights in self._due:
            gradients = {name: _gradient_of(weight) for name, weight in weights.items()}
            found = differences(mesh, gradients, allow_rounding=True, apart=self._shared)
            problems += [
                f"the gradient of {name} {how}; {how_to_reduce(change)}"
                for name, how in found.items()
            ]
        with on_every_rank(Error, self._groups if self._due else ()):
            if problems:
                raise Error(problems[0])


def check_before_clipping(parameters: Sequence[torch.Tensor]) -> None:
    """Gradients must be reduced by now, or each rank would scale them by a norm of its own."""
    if parallel_models and parameters and type(parameters[0]) in (nn.Parameter, DTensor):
        _clippings.setdefault(parameters[0], OnFirstCalls(_check_now))(parameters)


def _check_now(parameters: Sequence[torch.Tensor]) -> None:
    GradientCheck(parameters)()


def _describe(index: int, weight: torch.Tensor, name: str | None) -> str:
    return f"parameter {index} ({f'of shape {list(weight.shape)}' if name is None else name})"


def _gradient_of(weight: torch.Tensor) -> torch.Tensor:
    if weight.grad is None:
        return torch.zeros_like(weight)
    return weight.grad.to_dense() if weight.grad.is_sparse else weight.grad
