"""Classes that change how one module runs, and leave all others of its class as they are."""

import functools
import inspect
from types import CellType, FunctionType
from typing import Any


@functools.cache
def subclass_of(cls: type, bases: tuple[type, ...]) -> type:
    """Makes a class of `bases` with the name of `cls`, since transformers looks up much by that."""
    original = original_class(cls)

    @functools.wraps(original.__init__)
    def initialise(self: Any, /, *args: Any, **kwargs: Any) -> None:
        # `type(model)(config)` makes a new module, which has had none of the changes.
        self.__class__ = original_class(type(self))
        original.__init__(self, *args, **kwargs)

    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    members = {"__init__": initialise, "_shardwise_original": original}
    return type(cls.__name__, bases, names | members)


def original_class(cls: type) -> Any:
    """The class that a module of `cls` had before any change."""
    return vars(cls).get("_shardwise_original", cls)


def is_built_upon(module: object) -> bool:
    """Whether other code has since subclassed the module's new class, or wrapped its forward."""
    cls: Any = type(module)
    if original_class(cls) is cls:
        return hasattr(cls, "_shardwise_original")
    return "forward" in vars(module) and cls.forward is not original_class(cls).forward


def global_of(cls: type, name: str) -> tuple[type, Any] | None:
    """The base of `cls` whose forward has a global variable `name`, and its value there.

    If `with_global` has made subclasses of that base, the last of those takes its place.
    """
    forwards = ((base, vars(base).get("forward")) for base in reversed(cls.__mro__))
    found = [(base, inspect.unwrap(one)) for base, one in forwards if inspect.isfunction(one)]
    for _, forward in found:
        if name in forward.__globals__:
            latest = [base for base, other in found if other is forward][-1]
            return latest, forward.__globals__[name]
    return None


@functools.cache
def with_global(base: Any, name: str, value: object) -> type:
    """A subclass whose forward finds `value` in place of the global variable `name`."""
    forward = _with_global(base.forward, name, value)
    return type(base.__name__, (base,), {"forward": forward, "__module__": base.__module__})


def _with_global(function: Any, name: str, value: object) -> Any:
    """Copies `function`, and any function that it decorates, with one global variable replaced."""

    class Globals(dict[str, Any]):
        def __getitem__(self, key: str) -> Any:  # The program may still change the other globals.
            is_theirs = key != name and key in function.__globals__
            return function.__globals__[key] if is_theirs else super().__getitem__(key)

    def is_decorated(content: object) -> bool:
        return inspect.isfunction(content) and inspect.unwrap(content) is innermost

    innermost = inspect.unwrap(function)
    cells = tuple(
        CellType(_with_global(cell.cell_contents, name, value))
        if is_decorated(cell.cell_contents)
        else cell
        for cell in function.__closure__ or ()
    )
    is_innermost = function.__code__ is innermost.__code__
    replaced = Globals(function.__globals__ | {name: value})
    replaced.pop("__name__", None)  # Or torch.compile would read the variable from the module.
    scope = replaced if is_innermost else function.__globals__
    return copy_of(function, scope, cells)


def copy_of(function: Any, scope: dict[str, Any], cells: tuple[CellType, ...] | None) -> Any:
    """`function` with other global variables, and another closure."""
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)
