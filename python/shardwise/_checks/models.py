"""What is known of each model that has been made parallel, and the check of its weights."""

import weakref
from collections.abc import Collection, Iterable, Iterator

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from shardwise import _C
from shardwise._checks.comparison import differences, is_comparable, submeshes_of
from shardwise._compat import parameter_table
from shardwise._distributed.agreement import on_every_rank
from shardwise._distributed.groups import groups_of
from shardwise._distributed.mesh import DeviceMesh
from shardwise._dtensor.tensor import DTensor
from shardwise._nn.changes import Change, Patch, changes_of
from shardwise.errors import Error

# Unlike a set, this has the same order on all ranks, and their collectives follow that.
parallel_models: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
# This rank has loaded shards into these models since they were made parallel.
loaded: weakref.WeakSet[nn.Module] = weakref.WeakSet()
# What `fully_shard` has done with each module's own parameters. None stands for an ignored one.
_slots: weakref.WeakKeyDictionary[nn.Module, dict[str, weakref.ref[_C.FsdpParameter] | None]] = (
    weakref.WeakKeyDictionary()
)
# For each parameter, the 1-D meshes along which it has been found equal.
_found_equal = WeakIdKeyDictionary()
# For each parameter of a pipeline's stage: the pipeline's ranks, and whether another counts it.
in_pipeline = WeakIdKeyDictionary()


def note_pipeline(
    mesh: _C.DeviceMesh, parameters: Iterable[torch.Tensor], copies: Collection[torch.Tensor]
) -> None:
    for parameter in parameters:
        in_pipeline[parameter] = mesh, parameter in copies


def note_slot(
    patch: Patch, owner: nn.Module, name: str, parameter: _C.FsdpParameter | None
) -> None:
    patch.on_undo(owner, lambda module: _slots.pop(module, None))
    _slots.setdefault(owner, {})[name] = None if parameter is None else weakref.ref(parameter)


def parameters_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """Returns all but the ignored ones, as an optimizer sees them even within a unit's forward."""
    parameters = {}
    for path, owner in model.named_modules():
        slots = _slots.get(owner, {})
        for name, weight in parameter_table(owner).items():
            slot = slots.get(name, lambda: None)
            if weight is not None and slot is not None:
                sharded = slot()
                parameters[f"{path}.{name}".lstrip(".")] = sharded.tensor if sharded else weight
    return parameters


def ignored_parameters() -> set[torch.Tensor | None]:
    """Returns the parameters in `ignored_params`, whose gradients are the user's to reduce."""
    return {
        parameter_table(owner).get(name)
        for owner, slots in _slots.items()
        for name, slot in slots.items()
        if slot is None
    }


def meshes_of(model: nn.Module) -> list[DeviceMesh]:
    return [change.mesh for change in changes_of(model) if change.mesh]


def submeshes_with_changes(changes: Iterable[Change]) -> Iterator[tuple[DeviceMesh, Change]]:
    """Yields each 1-D mesh once, with the last of the changes that use it."""
    yield from {mesh: one for one in changes if one.mesh for mesh in submeshes_of(one.mesh)}.items()


def is_left_to_the_user(weight: torch.Tensor, mesh: DeviceMesh) -> bool:
    """Whether it is trained on several ranks of `mesh`, and `fully_shard` does not reduce it."""
    is_reduced = (
        isinstance(weight, DTensor)
        and _C.is_data_parallel(weight)
        and set(mesh._native.ranks) <= set(_C.device_mesh_of(weight).ranks)
    )
    return weight.requires_grad and _C.may_have_replicas(weight, mesh._native) and not is_reduced


def check_weights(model: nn.Module) -> None:
    """Raises on all ranks unless the replicas of each weight are equal. Collective.

    A weight is compared once, since ranks that compute the same gradient may round it differently.
    Only while training on different batches, it is compared again if nothing is known to reduce
    its gradient. That finds the mistake in a loop that updates the weights without an optimizer.
    """
    changes = changes_of(model)
    may_drift = any(one.shares_batch for one in changes) or not torch.is_grad_enabled()
    weights = {name: p for name, p in parameters_of(model).items() if is_comparable(p)}
    problems: list[str | None] = []
    for mesh, change in submeshes_with_changes(changes):
        due = {
            name: weight
            for name, weight in weights.items()
            if _C.may_have_replicas(weight, mesh._native)
            and (is_new(weight, mesh) or (not may_drift and is_left_to_the_user(weight, mesh)))
        }
        if due:
            problems.append(_problem_with(due, mesh, change))
    if problems:
        with on_every_rank(Error, groups_of(meshes_of(model))):
            for problem in filter(None, problems):
                raise Error(problem)
        for mesh, _ in submeshes_with_changes(changes):
            for weight in weights.values():
                _found_equal.setdefault(weight, set()).add(tuple(mesh._native.ranks))


def is_new(weight: torch.Tensor, mesh: DeviceMesh) -> bool:
    return tuple(mesh._native.ranks) not in _found_equal.get(weight, ())


def _problem_with(weights: dict[str, torch.Tensor], mesh: DeviceMesh, change: Change) -> str | None:
    for name, how in differences(mesh, weights, allow_rounding=False).items():
        if name in weights and not is_new(weights[name], mesh):
            return f"after an update, the weight {name!r} {how}; {how_to_reduce(change)}"
        return (
            f"the weight {name!r} {how}, but {change.name} takes it to be the same on both. "
            f"Add adapters and other parameters before {change.name}, and call "
            "torch.manual_seed with one seed on all ranks before you create or initialise weights, "
            "or load the same ones on all."
        )
    return None


def how_to_reduce(change: Change) -> str:
    if change.name == "fully_shard":
        return (
            "fully_shard has not taken it, so nothing reduces its gradient. Add adapters and other "
            "parameters before fully_shard, and call that on the whole model after the blocks. If "
            "each rank is meant to have its own, list it in ignored_params."
        )
    return (
        f"{change.name} sums only the gradients of the experts. Call fully_shard on the model "
        "afterwards, over the same ranks, or all_reduce the other gradients before clipping and "
        "the optimizer's step."
    )
