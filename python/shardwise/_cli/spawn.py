"""Runs ranks on this host, and finds the failure that came first.

The ranks meet through a private file. PyTorch's launcher would open its store to the network.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from shardwise._train.signals import stop_signals
from shardwise._utils.text import printable


@dataclass(frozen=True)
class Failure:
    """How a rank ended, if not well."""

    message: str
    exit_code: int = 1
    is_on_every_rank: bool = False
    is_consequence: bool = False  # Whether another rank's failure has caused this one.


INTERRUPTED = Failure(
    "interrupted; the same command resumes from the last checkpoint, if there is one",
    128 + signal.SIGINT,
    is_on_every_rank=True,
)


RunRank = Callable[[Path], Failure | None]  # Takes the file through which the ranks meet.

# Once a rank has failed, the others get this long to say why and end.
_GRACE_SECONDS = 5


def spawn(run_rank: RunRank, ranks: int, max_restarts: int) -> Failure | None:
    threads = str(max(1, len(os.sched_getaffinity(0)) // ranks))
    for variable in ("OMP_NUM_THREADS", "RAYON_NUM_THREADS"):
        os.environ.setdefault(variable, threads)

    signals = _Signals()
    restarts = 0
    while (failure := _attempt(run_rank, ranks, signals)) is not None:
        if signals.first:
            told = failure if failure.is_on_every_rank else INTERRUPTED
            return replace(told, exit_code=128 + signals.first) if told.exit_code > 128 else told
        if failure.is_on_every_rank or restarts == max_restarts:
            break
        restarts += 1
        cause = printable(failure.message)
        print(f"shardwise: restart {restarts} of {max_restarts}: {cause}", file=sys.stderr)
    return failure


class _Signals:
    """Asks the ranks to stop, and kills them at a second Ctrl-C."""

    def __init__(self) -> None:
        self.first = 0
        self.ranks: list[BaseProcess] = []
        for number in stop_signals():
            signal.signal(number, self._pass_on)

    def _pass_on(self, number: int, _frame: object) -> None:
        is_urgent = self.first == number == signal.SIGINT
        self.first = self.first or number
        for rank in self.ranks:
            rank.kill() if is_urgent else rank.terminate()
        if number == signal.SIGINT and not is_urgent:
            os.write(2, b"shardwise: saving after this step; press Ctrl-C again to quit at once\n")


def _attempt(run_rank: RunRank, ranks: int, signals: _Signals) -> Failure | None:
    context = multiprocessing.get_context("spawn")
    running: dict[Connection, tuple[int, BaseProcess]] = {}
    signals.ranks = []
    with tempfile.NamedTemporaryFile(prefix="shardwise-store-", delete=False) as file:
        store = Path(file.name)
    try:
        for rank in range(ranks):
            reader, writer = context.Pipe(duplex=False)
            with writer:
                process = context.Process(
                    target=_serve, args=(run_rank, rank, ranks, store, writer)
                )
                process.start()
            running[reader] = rank, process
            signals.ranks.append(process)
            if signals.first:  # The signal came before this rank could be told.
                return INTERRUPTED
        return _first_failure(running)
    finally:
        for started in signals.ranks:
            started.kill()
            started.join()
        store.unlink(missing_ok=True)


def _first_failure(running: dict[Connection, tuple[int, BaseProcess]]) -> Failure | None:
    """Waits for the ranks, but not for one that outlasts a failure, such as a frozen one."""
    failures: list[Failure] = []
    deadline = None
    while running:
        patience = None if deadline is None else max(deadline - time.monotonic(), 0)
        if not (ready := wait(list(running), patience)):
            break
        for reader in [one for one in running if one in ready]:
            rank, process = running.pop(reader)
            try:
                failure = reader.recv()
                process.join(_GRACE_SECONDS)
            except EOFError:
                process.join()
                failure = _death_of(rank, process.exitcode or 0)
            if failure is not None:
                failures.append(failure)
                deadline = deadline or time.monotonic() + _GRACE_SECONDS
    return min(failures, key=lambda failure: failure.is_consequence, default=None)


def _death_of(rank: int, exit_code: int) -> Failure:
    if exit_code >= 0:
        return Failure(f"rank {rank} exited with code {exit_code}")
    hint = "; was it out of memory?" if -exit_code == signal.SIGKILL else ""
    return Failure(f"rank {rank} was killed by {signal.Signals(-exit_code).name}{hint}")


def _serve(run_rank: RunRank, rank: int, ranks: int, store: Path, result: Connection) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    threading.Thread(target=_stop_with_launcher, daemon=True).start()
    failure = run_rank(store)
    with contextlib.suppress(BrokenPipeError):
        result.send(failure)


def _stop_with_launcher() -> None:
    """Sends this rank SIGTERM once the launcher has died. A rank that trains saves first."""
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    launcher.join()
    os.kill(os.getpid(), signal.SIGTERM)
