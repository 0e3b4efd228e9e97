"""Lines for the user, which only the first rank prints."""

import contextlib
import sys

from shardwise._distributed.agreement import rank
from shardwise._utils.progress_bar import ProgressBar
from shardwise._utils.text import printable


def print_once(text: str, is_alarm: bool = False) -> None:
    if rank() == 0:
        # A run must outlive its terminal in order to save.
        with contextlib.suppress(OSError), ProgressBar.external_write_mode():
            print(printable(text), file=sys.stderr if is_alarm else sys.stdout, flush=True)
