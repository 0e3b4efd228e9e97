"""What is left in a model of the modules that a pipeline has put on other ranks."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from torch import nn

from shardwise.errors import Error


class Proxy(nn.Module):
    """Has the plain attributes of `original`, since a model may ask a layer for its kind."""

    _original: nn.Module

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        vars(self)["_original"] = original  # And not as a child.

    def __getattr__(self, name: str) -> Any:
        with contextlib.suppress(AttributeError):
            return super().__getattr__(name)
        value = getattr(vars(self).get("_original"), name, self)
        if name.startswith("__") or isinstance(value, nn.Module):
            raise AttributeError(f"this module is in another stage, so it has no {name!r} here")
        return value


class Absent(Proxy):
    """Its original is on the meta device. It keeps only weights that are tied to present ones."""

    def forward(self, *_args: object, **_kwargs: object) -> NoReturn:
        raise Error(
            f"this {type(self._original).__name__} is in a stage on another rank; run a model that "
            "is split with a Schedule's step or eval"
        )

    def extra_repr(self) -> str:
        return type(self._original).__name__


def _absent_in(model: nn.Module) -> dict[str, Absent]:
    return {path: one for path, one in model.named_modules() if isinstance(one, Absent)}


def is_within(path: str, outer: str) -> bool:
    return f"{path}.".startswith(f"{outer}.")


def is_present(model: nn.Module, path: str) -> bool:
    for name in filter(None, path.split(".")):
        model = model.get_submodule(name)
        if isinstance(model, Absent):
            return False
    return True


def replace(model: nn.Module, modules: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """Returns those that were at the paths before."""
    displaced = {}
    for path, module in modules.items():
        parent, _, name = path.rpartition(".")
        displaced[path] = model.get_submodule(path)
        model.get_submodule(parent)._modules[name] = module
    return displaced


@contextlib.contextmanager
def replaced(model: nn.Module, modules: Mapping[str, nn.Module]) -> Iterator[None]:
    displaced = replace(model, modules)
    try:
        yield
    finally:
        replace(model, displaced)


def as_unsplit(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Within this, every stage sees the same structure, to make the same decisions from."""
    return replaced(model, {path: one._original for path, one in _absent_in(model).items()})
