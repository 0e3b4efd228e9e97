"""Runs ranks on this host, and finds the failure that came first.

The ranks meet through a private file. PyTorch's launcher would open its store to the network.
"""

import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from shardwise._distributed.cores import share_cores
from shardwise._train.signals import stop_signals
from shardwise._utils.text import printable


@dataclass(frozen=True)
class Failure:
    """How a rank ended, if not well."""

    message: str
    exit_code: int = 1
    is_on_every_rank: bool = False
    is_consequence: bool = False  # Whether another rank's failure has caused this one.
    is_killed: bool = False  # Whether SIGKILL has ended it, as when memory runs out.


INTERRUPTED = Failure(
    "interrupted; the same command resumes from the last checkpoint, if there is one",
    128 + signal.SIGINT,
    is_on_every_rank=True,
)


RunRank = Callable[[Path], Failure | None]  # Takes the file through which the ranks meet.

# Once a rank has failed, the others get this long to say why and end.
_GRACE_SECONDS = 5


@dataclass(frozen=True)
class Job:
    run_rank: RunRank
    ranks: int
    # A forked rank has this process's imports, which take longer than all the rest of its start.
    # An accelerator's driver does not survive a fork.
    may_fork: bool
    # If this ends, the ranks stop, as they do when this process dies.
    caller: Connection | None = None


def spawn(job: Job, max_restarts: int) -> Failure | None:
    signals = _Signals()
    restarts = 0
    while (failure := _attempt(job, signals)) is not None:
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


def _attempt(job: Job, signals: _Signals) -> Failure | None:
    context: Any = multiprocessing.get_context("fork" if job.may_fork else "spawn")
    running: dict[Connection, tuple[int, BaseProcess]] = {}
    signals.ranks = []
    with tempfile.NamedTemporaryFile(prefix="shardwise-store-", delete=False) as file:
        store = Path(file.name)
    lifeline = context.Pipe(duplex=False)  # Only this process keeps the end for writing.
    gc.freeze()  # A collection would make each rank copy the pages that it shares with the others.
    try:
        for rank in range(job.ranks):
            reader, writer = context.Pipe(duplex=False)
            with writer, signals_held():
                process = context.Process(target=_serve, args=(job, rank, store, lifeline, writer))
                process.start()
                running[reader] = rank, process
                signals.ranks.append(process)
            if signals.first:
                return INTERRUPTED
        return _first_failure(running)
    finally:
        for started in signals.ranks:
            started.kill()
            started.join()
        store.unlink(missing_ok=True)


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """A process that is started within this gets no signal until it has its own handlers."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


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
    is_killed = -exit_code == signal.SIGKILL
    cause = signal.Signals(-exit_code).name + "; was it out of memory?" * is_killed
    return Failure(f"rank {rank} was killed by {cause}", is_killed=is_killed)


def _serve(
    job: Job, rank: int, store: Path, lifeline: tuple[Connection, Connection], result: Connection
) -> None:
    for number in stop_signals():
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals())
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(job.ranks), LOCAL_WORLD_SIZE=str(job.ranks))
    share_cores(job.ranks)
    lifeline[1].close()
    owners = [lifeline[0], *filter(None, [job.caller])]
    threading.Thread(target=_stop_with, args=(owners,), daemon=True).start()
    failure = job.run_rank(store)
    with contextlib.suppress(BrokenPipeError):
        result.send(failure)


def _stop_with(owners: list[Connection]) -> None:
    """Sends this rank SIGTERM once one of these pipes ends. A rank that trains saves first."""
    wait(owners)
    os.kill(os.getpid(), signal.SIGTERM)
