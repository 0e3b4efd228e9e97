"""Shardwise's exceptions. A caller's bad argument is a `ValueError` or `TypeError` instead."""

import functools
from collections.abc import Sequence
from typing import Any

__all__ = [
    "BudgetError",
    "CheckpointError",
    "CollectiveMismatchError",
    "Error",
    "InputError",
    "NativeUnavailableError",
    "PooledWriteError",
    "RankFailedError",
]


class Error(RuntimeError):
    """The base of all errors that Shardwise defines."""


class CollectiveMismatchError(Error):
    """The ranks of a group made different collective calls. The message shows each."""


class RankFailedError(Error):
    """The ranks in `ranks` died, left the group, or did not arrive in time."""

    ranks: Sequence[int] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return RankFailedError, self.args, {**vars(self), "ranks": self.ranks}


@functools.cache
def _rank_failed_type(*ranks: int) -> type[RankFailedError]:
    """Torch lets a C++ error choose only its type and its text, so the type carries `ranks`."""
    attributes = {"ranks": list(ranks), "__module__": __name__}
    return type(RankFailedError.__name__, (RankFailedError,), attributes)


class PooledWriteError(Error):
    """A forward tried to write to a pooled weight, whose memory all ranks of the host read."""


class CheckpointError(Error):
    """A checkpoint cannot be written, is damaged, or does not fit. All ranks raise it."""


class DamageError(CheckpointError):
    """The files are not what was saved, so an older checkpoint may serve where this does not."""


class BudgetError(Error, ValueError):
    """A step could not keep an activation budget. It could keep one of `smallest` bytes."""

    def __init__(self, message: str, smallest: int = 0) -> None:
        super().__init__(message)
        self.smallest = smallest


class NativeUnavailableError(Error):
    """The compiled core cannot be loaded. `code` says why, and the message how to mend it."""

    def __init__(self, message: str, code: str = "load_failed") -> None:
        super().__init__(message)
        self.code = code


class InputError(Error):
    """A mistake in a recipe, or in the model or data that it names. The message has the fix."""
