"""What is left in a model of the modules that a pipeline has put on other ranks."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from torch import nn

from shardwise._nn.changes import Patch
from shardwise._nn.paths import is_within
from shardwise.errors import CheckpointError, Error


class Proxy(nn.Module):
    """Has the plain attributes of `original`, since a model may ask a layer for its kind."""

    _original: nn.Module

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        vars(self)["_original"] = original  # As a child, it would be in the state dict.

    def __getattr__(self, name: str) -> Any:
        with contextlib.suppress(AttributeError):
            return super().__getattr__(name)
        value = getattr(vars(self).get("_original"), name, self)
        if name.startswith("__") or isinstance(value, nn.Module):
            raise AttributeError(f"this module is in another stage, so it has no {name!r} here")
        return value


class MissingLayer(Proxy):
    """Stands in for a module on another rank, and keeps only weights tied to this rank's."""

    def forward(self, *_args: object, **_kwargs: object) -> NoReturn:
        raise Error(
            f"this {type(self._original).__name__} is in a stage on another rank; run a model that "
            "is split with a Schedule's step or eval"
        )

    def extra_repr(self) -> str:
        return type(self._original).__name__


def present(model: nn.Module, paths: Iterable[str]) -> dict[str, Any]:
    """The modules at those of `paths` that this rank has."""
    missing = [path for path, one in model.named_modules() if isinstance(one, MissingLayer)]
    own = (path for path in paths if not any(is_within(path, outer) for outer in missing))
    return {path: model.get_submodule(path) for path in own}


def check_unsplit(model: nn.Module, request: str) -> None:
    """Refuses a `request` for all the weights of a model of which this rank has only some."""
    if any(isinstance(one, MissingLayer) for one in model.modules()):
        raise CheckpointError(
            f"this {type(model).__name__} is split into a pipeline's stages, so {request} would "
            "give only this rank's; save it with sw.checkpoint.save, from which `shardwise export` "
            "makes the whole model"
        )


@contextlib.contextmanager
def as_unsplit(model: nn.Module) -> Iterator[None]:
    """Puts the missing modules back on the meta device, so that all stages decide alike."""
    modules = model.named_modules()
    with Patch() as patch:
        patch.replace(model, {p: m._original for p, m in modules if isinstance(m, MissingLayer)})
        yield
