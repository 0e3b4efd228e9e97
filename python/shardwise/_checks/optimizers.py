"""Hooks on the first steps of every optimizer, since a loop may use any of them."""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from shardwise._checks.comparison import differences, submeshes_of
from shardwise._checks.first_steps import FIRST_STEPS
from shardwise._checks.gradients import GradientCheck, models_with
from shardwise._checks.models import check_weights, loaded, meshes_of, parameters_of
from shardwise._compat import IS_PARAMETER
from shardwise._distributed.agreement import on_every_rank
from shardwise._distributed.groups import groups_of
from shardwise._dtensor.tensor import DTensor, to_local
from shardwise._nn.changes import Patch
from shardwise.errors import Error

# For each parameter that a parallel model has had: the model, its name, and what may replace it.
_former_places = WeakIdKeyDictionary()


class _Step(NamedTuple):
    """An optimizer's step that is running, and is checked when it ends."""

    optimizer: Optimizer
    parameters: set[torch.Tensor]
    check_gradients: GradientCheck

    def encloses(self, optimizer: Optimizer, parameters: Sequence[torch.Tensor]) -> bool:
        """An optimizer within another is not checked: in ZeRO, each rank's has other parameters."""
        return optimizer is not self.optimizer and self.parameters.issuperset(parameters)


class _Hooks:
    def __init__(self) -> None:
        self._passed: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        # These optimizers' parameters have been found in their models since a model last changed.
        self.up_to_date: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._step: _Step | None = None
        self.is_paused = False
        register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step))
        register_optimizer_step_post_hook(torch.compiler.disable(self._after_step))

    def _before_step(self, optimizer: Optimizer, *_call: object) -> None:
        if optimizer not in self.up_to_date:
            _refuse_replaced([p for group in optimizer.param_groups for p in group["params"]])
            self.up_to_date.add(optimizer)
        if self.is_paused or self._passed.get(optimizer, 0) >= FIRST_STEPS:
            return
        parameters = _trained_by(optimizer)
        if self._step is not None and self._step.encloses(optimizer, parameters):
            self._passed[optimizer] = FIRST_STEPS
            return
        models = models_with(parameters)
        _check_same_setup(optimizer, models)
        with torch.no_grad():
            for model, own in models.items():
                _refuse_unreduced(model, set(own.values()))
                check_weights(model)
        self._step = _Step(optimizer, set(parameters), GradientCheck(parameters))

    def _after_step(self, optimizer: Optimizer, *_call: object) -> None:
        """Only now are the gradients final, if the step runs a closure or reduces them itself."""
        if self._step is not None and self._step.optimizer is optimizer:
            step, self._step = self._step, None
            step.check_gradients()
            self._passed[optimizer] = self._passed.get(optimizer, 0) + 1


_hooks = functools.cache(_Hooks)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Skips the checks for a step that only creates state, since weights may not be loaded yet."""
    with Patch() as patch:
        patch.set(_hooks(), "is_paused", True)
        yield


def note_parameters(
    model: nn.Module, replaced_by: str = "to_empty or load_state_dict(assign=True)"
) -> None:
    """From now on, an optimizer that has one of these after it has left `model` is refused."""
    for name, weight in parameters_of(model).items():
        if type(weight) in (nn.Parameter, DTensor):
            _former_places[weight] = weakref.ref(model), name, replaced_by
    _hooks().up_to_date.clear()


def _trained_by(optimizer: Optimizer) -> list[torch.Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]


def _refuse_replaced(parameters: Sequence[torch.Tensor]) -> None:
    current = functools.cache(parameters_of)
    trained = set(parameters)
    # That is how `fully_shard` marks the whole weights that it shows for a while.
    if any(type(p) is torch.Tensor and vars(p).get(IS_PARAMETER) for p in parameters):
        raise Error(
            "this optimizer has the copies that unshard() shows, so its steps would not change the "
            "model. Create the optimizer after reshard(), from model.parameters() as they are then."
        )
    for weight in filter(_former_places.__contains__, parameters):
        model, name, replaced_by = _former_places[weight]
        successor = None if model() is None else current(model()).get(name)
        if successor is None or successor in trained or not weight.requires_grad:
            continue
        if weight.grad is None or not to_local(weight.grad).any():
            raise Error(
                f"this optimizer's parameters were taken before {replaced_by}, which has replaced "
                f"{name!r}, so its steps would not change the model. Create the optimizer after "
                f"{replaced_by}, from model.parameters() as they are then."
            )


def _check_same_setup(
    optimizer: Optimizer, models: dict[nn.Module, dict[str, torch.Tensor]]
) -> None:
    """Catches a load or a change of rate on only some ranks, which no replica would reveal."""
    sharded = {weight for own in models.values() for weight in own.values()}
    rates = [
        float(group["lr"])
        for group in optimizer.param_groups
        if isinstance(group.get("lr"), int | float | torch.Tensor)
        and not sharded.isdisjoint(group["params"])
    ]
    facts = {"loaded": any(model in loaded for model in models), "rates": sorted(set(rates))}
    tensors = {name: torch.tensor(fact, device="cpu") for name, fact in facts.items()}
    meshes = [mesh for model in models for mesh in meshes_of(model)]
    found: dict[str, str] = {}
    for submesh in dict.fromkeys(submesh for mesh in meshes for submesh in submeshes_of(mesh)):
        found |= differences(submesh, tensors, allow_rounding=True)
    with on_every_rank(Error, groups_of(meshes)):
        if "loaded" in found:
            raise Error(
                "only some ranks have called load_state_dict on the sharded model, and each has "
                "loaded only its own part. Call it on every rank, or on the first before sharding."
            )
        if "rates" in found:
            raise Error(
                f"the learning rate {found['rates']}; give all ranks the same one, and step its "
                "scheduler on every rank"
            )


def _refuse_unreduced(model: nn.Module, trained: set[torch.Tensor]) -> None:
    membership = vars(model).get("_fsdp")
    if membership is None or not membership.unit.owes_reduction:
        return
    if any(parameter.tensor in trained for parameter in membership.parameters):
        raise Error(
            f"the optimizer steps, but {membership.unit.name} still holds gradients that have not "
            "been reduced; call set_requires_gradient_sync(True) before the last backward of a step"
        )
