"""Classes that change how one module runs, and leave all others of its class as they are."""

import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any


@functools.cache
def subclass_of(cls: type, bases: tuple[type, ...]) -> type:
    """It keeps `cls`'s name, by which transformers looks up much."""
    namespace = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls.__name__, bases, namespace | {"_shardwise_original": original_class(cls)})


def original_class(cls: type) -> Any:
    """The class that a module of `cls` had before any change."""
    return vars(cls).get("_shardwise_original", cls)


def global_of(cls: type, name: str) -> tuple[type, Any] | None:
    """The base of `cls` whose forward has a global variable `name`, and its value."""
    for base in reversed(cls.__mro__):
        forward = vars(base).get("forward")
        if inspect.isfunction(forward) and name in (scope := inspect.unwrap(forward).__globals__):
            return base, scope[name]
    return None


@functools.cache
def calling(wrapper: Callable[..., Any], name: str, base: Any, function: Any) -> type:
    """A subclass whose forward calls `wrapper(function, ...)` in place of the global `name`."""
    forward = _with_global(base.forward, name, functools.partial(wrapper, function))
    return type(base.__name__, (base,), {"forward": forward, "__module__": base.__module__})


def _with_global(function: Any, name: str, value: object) -> Any:
    """A copy of `function`. That of a decorator has a copy of what it wraps in its closure."""
    inner = getattr(function, "__wrapped__", None)
    cells = tuple(
        CellType(_with_global(inner, name, value))
        if inner and cell.cell_contents is inner
        else cell
        for cell in function.__closure__ or ()
    )
    scope = function.__globals__ if inner else function.__globals__ | {name: value}
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)
