"""Shardwise's exceptions. A caller's bad argument is a `ValueError` or `TypeError` instead."""

import re

__all__ = [
    "BudgetError",
    "CheckpointError",
    "CollectiveMismatchError",
    "Error",
    "NativeUnavailableError",
    "RankFailedError",
]


class Error(RuntimeError):
    """The base of all errors that Shardwise defines."""


class CollectiveMismatchError(Error):
    """The ranks of a group made different collective calls. The message shows each."""


class RankFailedError(Error):
    """The ranks in `ranks` died, left the group, or did not arrive in time."""

    @property
    def ranks(self) -> list[int]:
        # On its way through torch, an error of the C++ core keeps only its type and message.
        culprits = str(self).partition(" failed: ")[0]
        return [int(rank) for rank in re.findall(r"rank (\d+)", culprits)]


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


class InputError(Exception):
    """A mistake in what the user gave the command. The message names the value and the fix."""
