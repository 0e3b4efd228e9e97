"""The one way to change a model: a `Patch` makes the edits, records them, and can undo them."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from shardwise._compat import child_table, parameter_table, share_gradient_hooks
from shardwise._distributed.mesh import DeviceMesh
from shardwise._dtensor.tensor import DTensor
from shardwise._nn.subclasses import is_built_upon, subclass_of

# The records of changes are attributes of the module, so that a deep copy has them too.
BOOKKEEPING = _CHANGES, _UNDO_LOG = "_shardwise_changes", "_shardwise_undo_log"

# This is passed the edited object. Holding it instead would make a cycle, which delays freeing it.
Undo = Callable[[Any], object]


@dataclass(frozen=True, eq=False)
class Change:
    """What one call has done to a module, or why it has not.

    Attributes:
        name: The name of the call, such as "fully_shard".
        mesh: The ranks over which it has distributed the module.
        shares_batch: Whether those ranks must all pass the same batch.
    """

    name: str
    detail: str = ""
    mesh: DeviceMesh | None = None
    shares_batch: bool = False
    is_applied: bool = True
    is_reversible: bool = True


class Patch:
    """Edits that are undone when its `with` block ends, unless `keep` has been called."""

    def __init__(self) -> None:
        self._edits: list[tuple[Any, Undo]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        while self._edits:
            owner, undo = self._edits.pop()
            undo(owner)

    def keep(self, model: nn.Module, change: Change) -> None:
        """Makes the edits so far last, until `undo(model)`."""
        record(model, change)
        for owner, undo in self._edits if change.is_reversible else ():
            vars(owner).setdefault(_UNDO_LOG, []).append((change, undo))
        self._edits.clear()

    def on_undo(self, owner: object, undo: Undo) -> None:
        self._edits.append((owner, undo))

    def set(self, owner: Any, name: str, value: object, table: Callable[[Any], Any] = vars) -> None:
        """Sets an attribute, or an entry in another `table` of `owner`."""
        entries = table(owner)
        previous = {name: entries[name]} if name in entries else {}
        self.on_undo(owner, functools.partial(_restore, table, name, previous))
        entries[name] = value

    def replace(self, model: nn.Module, modules: Mapping[str, nn.Module]) -> None:
        """Puts `modules` at their paths."""
        for path, module in modules.items():
            parent, _, name = path.rpartition(".")
            self.set(model.get_submodule(parent), name, module, child_table)

    def mix_in(self, module: nn.Module, mixin: type) -> None:
        """Gives `module` the methods of `mixin`, whose `super()` is the module's own class."""
        self._set_class(module, (mixin, type(module)))

    def override(self, module: nn.Module, subclass: type) -> None:
        """Puts `subclass` in the place of its base, where the module's own `super()` finds it."""
        own = type(module)
        self._set_class(module, (subclass,) if issubclass(subclass, own) else (own, subclass))

    def pre_hook(self, module: nn.Module, hook: Callable[..., Any], **options: bool) -> None:
        self.hold(module, module.register_forward_pre_hook(hook, **options))

    def hook(self, module: nn.Module, hook: Callable[..., Any], **options: bool) -> None:
        self.hold(module, module.register_forward_hook(hook, **options))

    def hold(self, module: nn.Module, handle: RemovableHandle) -> None:
        self.on_undo(module, functools.partial(_remove, handle))

    def _set_class(self, module: nn.Module, bases: tuple[type, ...]) -> None:
        own: type = type(module)
        self.on_undo(module, functools.partial(_restore_class, own))
        module.__class__ = subclass_of(own, bases)


def _restore(table: Callable[[Any], Any], name: str, previous: dict[str, Any], owner: Any) -> None:
    if previous:
        table(owner).update(previous)
    else:
        table(owner).pop(name, None)


def _remove(handle: RemovableHandle, _module: nn.Module) -> None:
    handle.remove()


def _restore_class(previous: type, module: nn.Module) -> None:
    module.__class__ = previous


def record(model: nn.Module, change: Change) -> None:
    vars(model).setdefault(_CHANGES, []).append(change)


def changes_of(module: nn.Module) -> list[Change]:
    """Lists the changes by calls that were given `module` itself, oldest first."""
    return list(vars(module).get(_CHANGES, ()))


def undo(model: nn.Module) -> None:
    """Takes back all that Shardwise has applied to `model`, in place.

    Distributed weights become plain ones with their present values, which is collective, and need
    a new optimizer.
    """
    modules = list(model.modules())
    changes = [change for module in modules for change in changes_of(module)]
    edits = [
        (one, change, step) for one in modules for change, step in vars(one).get(_UNDO_LOG, ())
    ]
    for change in changes:
        if not change.is_reversible:
            raise ValueError(f"{change.name} cannot be undone; load a checkpoint into a new model")
    for _, change, _ in edits:
        if change not in changes:
            raise ValueError(f"{change.name} was given a model around this one; pass that instead")
    for module, _, _ in edits:
        # Removing accelerate's hooks leaves the class's own forward behind as an attribute.
        method = vars(module).get("forward")
        if inspect.ismethod(method) and method.__func__ is type(module).forward:
            del module.forward
        if is_built_upon(module):
            raise ValueError(
                f"a {type(module).__name__} has been changed again by other code, such as a "
                "parametrization or accelerate's hooks; remove that first"
            )

    for module, _, undo_edit in reversed(edits):
        undo_edit(module)
    gathered = functools.cache(_gathered)  # So that tied weights stay tied.
    for module in modules:
        for key in BOOKKEEPING:
            vars(module).pop(key, None)
        for name, weight in parameter_table(module).items():
            if isinstance(weight, DTensor) and any(change.mesh for change in changes):
                parameter_table(module)[name] = gathered(weight)


@torch.no_grad()
def _gathered(weight: Any) -> nn.Parameter:
    weight.grad = None  # An optimizer that still has this weight is refused by that sign.
    whole = weight.to(weight.device_mesh.device_type).full_tensor()
    return replacement_for(weight, whole.clone())


def replacement_for(weight: torch.Tensor, values: torch.Tensor) -> nn.Parameter:
    """A parameter of `values` that is trained as `weight` was, with the same gradient hooks."""
    parameter = nn.Parameter(values, weight.requires_grad)
    share_gradient_hooks(weight, parameter)
    return parameter
