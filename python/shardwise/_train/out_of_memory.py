"""Explains a run that has run out of memory although it was planned to fit.

A process that the kernel kills can say nothing. So if no launcher waits for it, it starts this file
as a script that does. That is why this imports only the standard library.
"""

import contextlib
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

KEY = "if_out_of_memory"  # A run's `plan.json` has the explanation under this.

_FAILED_ALLOCATION = re.compile(
    r"out of memory|can't allocate memory|Cannot allocate memory|bad_alloc|cannot have .* of shared"
)
_KERNEL_COUNTERS = Path("/proc/vmstat")


def is_failed_allocation(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError | OSError) and bool(_FAILED_ALLOCATION.search(str(error)))
    )


def explanation(plan: Path) -> str:
    """What a run's `plan.json` says for this case, if it has got as far as writing one."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return str(json.loads(plan.read_bytes())[KEY])
    return "It had not loaded its weights yet; `shardwise plan` says what it needs, and what helps"


@contextlib.contextmanager
def watched(plan: Path, counters: Path = _KERNEL_COUNTERS) -> Iterator[None]:
    """Has the explanation printed if the kernel kills this process for memory within the block."""
    command = [sys.executable, "-I", "-S", __file__, str(plan), str(counters)]
    command.append(str(_count_kills(counters)))
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as watcher:
        try:
            yield
        finally:
            watcher.kill()


def _count_kills(counters: Path) -> int:
    with contextlib.suppress(OSError):
        if found := re.search(r"(?m)^oom_kill (\d+)", counters.read_text()):
            return int(found[1])
    return 0


if __name__ == "__main__":
    sys.stdin.read()  # This returns once the other end of the pipe has gone with its process.
    if _count_kills(Path(sys.argv[2])) > int(sys.argv[3]):
        message = (
            f"the kernel has killed the run for lack of memory. {explanation(Path(sys.argv[1]))}"
        )
        print(f"shardwise: error: {message}", file=sys.stderr)
