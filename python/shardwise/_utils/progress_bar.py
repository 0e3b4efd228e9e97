"""Shows how far a long piece of work is: as a bar on a terminal, and as lines in a log."""

import contextlib
import os
import sys
import threading
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from shardwise._utils.text import printable

_SECONDS_BETWEEN_LINES = 10
if TYPE_CHECKING:
    _Tqdm = tqdm[Any]
else:
    _Tqdm = tqdm


def has_terminal() -> bool:
    """A terminal that gives no size, as those of job runners may, has no room for a bar."""
    with contextlib.suppress(OSError, ValueError):
        return all(os.get_terminal_size(sys.stdout.fileno())) and sys.stdout.isatty()
    return False


class ProgressBar(_Tqdm):
    """Takes the arguments of tqdm. A log gets the description at once, and figures now and then."""

    monitor_interval = 0  # Its thread would outlive the bar.

    def __init__(self, iterable: Any = None, desc: str = "", **options: Any) -> None:
        self.is_log = not has_terminal()
        options |= {"file": sys.stdout, "leave": False, "miniters": 0}
        if self.is_log:
            options |= {"ncols": 0, "mininterval": _SECONDS_BETWEEN_LINES}
        super().__init__(iterable, printable(desc), dynamic_ncols=not self.is_log, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        with contextlib.suppress(OSError):  # A run must outlive its terminal in order to save.
            if not self.is_log:
                return super().display(msg, pos)
            if msg is None:
                print(self if self.n > self.initial else self.desc, flush=True)
        return False

    def clear(self, nolock: bool = False) -> None:
        if not self.is_log:
            super().clear(nolock)


# tqdm's own lock is a named semaphore, which a process that is killed would leave behind.
ProgressBar.set_lock(threading.RLock())
