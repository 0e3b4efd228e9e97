"""PyTorch's saved-tensor hooks, which hand tensors to the C++ session, and the way around them."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, overload

import torch

from shardwise import _C
from shardwise._compat import (
    local_tensor_of,
    pop_saved_tensors_hooks,
    push_saved_tensors_hooks,
    spec_of,
    top_saved_tensors_hooks,
)
from shardwise._dtensor.tensor import DTensor, is_dtensor

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _SavedTorchDTensor:
    """PyTorch's DTensor keeps its shard in a Python attribute, where C++ does not see it."""

    def __init__(self, session: _C.OffloadSession, tensor: Any) -> None:
        self._check = _C.VersionCheck(tensor)
        self._type, self._spec = type(tensor), spec_of(tensor)
        self._shard = session.save(local_tensor_of(tensor))

    def unpack(self) -> Any:
        self._check.verify()
        return self._type(self._shard.unpack().detach(), self._spec, requires_grad=False)


class Hooks(torch.autograd.graph.saved_tensors_hooks):
    def __init__(self, session: _C.OffloadSession) -> None:
        super().__init__(_Pack(session), lambda saved: saved.unpack())

    def are_innermost(self) -> bool:
        return _innermost_hooks()[0] is self.pack_hook


class _Pack:
    def __init__(self, session: _C.OffloadSession) -> None:
        self._session = session

    def __call__(self, tensor: torch.Tensor) -> _C.SavedTensor | _SavedTorchDTensor:
        if isinstance(tensor, torch.nn.Parameter):  # C++ cannot tell a frozen one from an input.
            return _C.SavedTensor(tensor)
        if is_dtensor(tensor) and not isinstance(tensor, DTensor):
            return _SavedTorchDTensor(self._session, tensor)
        return self._session.save(tensor)


def _innermost_hooks() -> tuple[Any, Any]:
    return top_saved_tensors_hooks(True) or (None, None)


@contextlib.contextmanager
def _without_sessions() -> Iterator[None]:
    lifted = []
    while isinstance((hooks := _innermost_hooks())[0], _Pack):
        pop_saved_tensors_hooks()
        lifted.append(hooks)
    try:
        yield
    finally:
        for hooks in reversed(lifted):
            push_saved_tensors_hooks(*hooks)


def _call_without_sessions(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _without_sessions():
        return function(*args, **kwargs)


@overload
def skip() -> contextlib.AbstractContextManager[None]: ...
@overload
def skip(region: _Function, /) -> _Function: ...
def skip(region: Any = None, /) -> Any:
    """What is saved in a region stays in memory, and outside the budget.

    The region is a function, the forward of a module or of a module class, or a `with skip():`.
    """
    if region is None:
        return _without_sessions()
    if isinstance(region, torch.nn.ModuleList | torch.nn.ModuleDict):
        for child in region.children():
            skip(child)
    elif issubclass(region if isinstance(region, type) else type(region), torch.nn.Module):
        region.forward = skip(region.forward)
    elif isinstance(region, type) or not callable(region):
        raise TypeError(f"skip takes a function or a module, got {region!r}")
    elif inspect.isfunction(region):
        return _without_sessions()(region)
    else:  # A deep copy rebinds the method within a partial, but not one within a closure.
        return functools.update_wrapper(
            functools.partial(_call_without_sessions, region), region, updated=()
        )
    return region
