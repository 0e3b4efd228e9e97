import os
import warnings
from pathlib import Path
from typing import Self

from shardwise import _C, accelerator
from shardwise._utils.disk import spill_folder
from shardwise._utils.sizes import parse_size
from shardwise.errors import Error
from shardwise.offload._hooks import Hooks
from shardwise.offload._plot import plot_timeline


def _check_directory(directory: Path) -> None:
    if not (directory.is_dir() and os.access(directory, os.W_OK | os.X_OK)):
        raise ValueError(
            f"activations cannot go to {directory}, which is not a directory that this process may "
            "write to; create it, or name another with `directory` or TMPDIR"
        )
    if _C.is_in_memory(directory):
        warnings.warn(
            f"{directory} is itself in memory (a tmpfs or ramfs), so moving activations there "
            "frees none; name a directory on a disk with `directory` or TMPDIR",
            stacklevel=3,
        )


class OffloadSession:
    """Within `with session:`, the tensors that autograd saves take at most `budget` on each device.

    The rest wait in pinned host memory or, from a CPU, in an unnamed file in `directory`, which by
    default is $TMPDIR or else /var/tmp. Use one session for all steps: it plans each from the last.
    Leaving the block raises `BudgetError` if no plan could have kept the budget.
    """

    def __init__(self, budget: int | str, directory: str | os.PathLike[str] | None = None) -> None:
        self._budget = parse_size(budget)
        path = Path(spill_folder() if directory is None else directory).expanduser().absolute()
        if directory is not None or not accelerator.is_available():
            _check_directory(path)
        self._native = _C.OffloadSession(self._budget, path)
        self._hooks = Hooks(self._native)
        self._is_entered = False

    @property
    def budget(self) -> int:
        """In bytes."""
        return self._budget

    def __enter__(self) -> Self:
        if self._is_entered:
            raise Error("this offload session is already entered; leave it first, or use another")
        self._native.begin()
        self._hooks.__enter__()
        self._is_entered = True
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_rest: object) -> None:
        if not self._hooks.are_innermost():
            raise Error("leave the saved-tensor hooks or the session that were entered later first")
        self._is_entered = False
        self._hooks.__exit__()
        if exception_type is None:
            self._native.end()
        else:
            self._native.abandon()

    def stats(self) -> dict[str, float]:
        """Figures since the session was last entered.

        `peak_bytes` is what the budget bounds, and `saved_bytes` what it would have been with no
        session. `held_bytes` is the most that could not leave because something else held it.
        `offloaded_bytes` and `fetched_bytes` were moved, and the step waited `stall_seconds` for
        them. `replayed` says whether all of it went by a plan; `plans` counts those ever made.
        """
        return self._native.stats()

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws the last step's memory with and without offloading, as PNG, SVG or PDF."""
        plot_timeline(self._native.timeline(), self._budget, Path(path))
