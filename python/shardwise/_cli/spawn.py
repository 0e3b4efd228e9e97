"""Runs one attempt's ranks on this host, and finds out how each has ended.

The ranks meet through a private file. PyTorch's launcher would open its store to the network.
"""

import contextlib
import functools
import gc
import multiprocessing
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

from shardwise._cli.failure import Failure
from shardwise._cli.liveness import LOOK_SECONDS, Liveness
from shardwise._distributed.cores import share_cores
from shardwise._train.events import Event, Reply
from shardwise._train.recovery.attempt import Attempt
from shardwise._train.signals import stop_signals

# It takes the file through which the ranks meet.
RunRank = Callable[[Attempt, Path], Failure | None]

# Once a rank has failed, the others get this long to say why and end, or to begin a rescue.
_GRACE_SECONDS = 5
# Ranks that the launcher ends get this before SIGKILL, which tells them from ranks that are lost.
_DISMISSAL = signal.SIGUSR2


@dataclass(frozen=True)
class Job:
    run_rank: RunRank
    ranks: int
    # Ranks on CPUs are forked, and so have this process's imports and inputs. Their state outlives
    # them. An accelerator's driver does not survive a fork, nor its memory a rank.
    is_on_cpu: bool


class Signals:
    """Asks the ranks to stop, and kills them at a second Ctrl-C."""

    def __init__(self) -> None:
        self.first = 0
        self.is_urgent = False
        self.ranks: list[BaseProcess] = []
        for number in stop_signals():
            signal.signal(number, self._pass_on)

    def _pass_on(self, number: int, _frame: object) -> None:
        self.is_urgent |= self.first == number == signal.SIGINT
        self.first = self.first or number
        self.tell_ranks()
        if number == signal.SIGINT and not self.is_urgent:
            os.write(2, b"shardwise: saving after this step; press Ctrl-C again to quit at once\n")

    def tell_ranks(self) -> None:
        for rank in self.ranks if self.first else ():
            rank.kill() if self.is_urgent else rank.terminate()


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """A process that is started within this gets no signal until it has its own handlers."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def stop_with(owner: Connection) -> None:
    """Sends this process SIGTERM once the pipe ends. A run that trains saves first."""

    def watch() -> None:
        wait([owner])
        os.kill(os.getpid(), signal.SIGTERM)

    with signals_held():  # A signal that this thread took would not wake the main one.
        threading.Thread(target=watch, daemon=True).start()


class _Rescue(NamedTuple):
    is_under_way: bool


@dataclass(eq=False)
class _Rank:
    number: int
    process: BaseProcess
    pipe: Connection  # Events come through this, and at last how the rank has ended.
    liveness: Liveness
    has_ended: bool = False
    is_rescuing: bool = False


def spawn(job: Job, attempt: Attempt, signals: Signals) -> list[Failure]:
    """Returns the failures in the order in which they came. By then no rank is alive."""
    context: Any = multiprocessing.get_context("fork" if job.is_on_cpu else "spawn")
    with tempfile.NamedTemporaryFile(prefix="shardwise-store-", delete=False) as file:
        store = Path(file.name)
    lifeline, lifeline_holder = context.Pipe(duplex=False)
    ranks: list[_Rank] = []
    gc.freeze()  # A collection would make each rank copy the pages that it shares with the others.
    try:
        for number in range(job.ranks):
            ours, theirs = context.Pipe()
            # A fork has this process's ends too, which would keep its pipes from ever ending.
            foreign = [lifeline_holder, ours, *(one.pipe for one in ranks)] * job.is_on_cpu
            arguments = job, _for_rank(job, attempt, theirs), number, store, lifeline, theirs
            with theirs, signals_held():
                process = context.Process(target=_serve, args=(*arguments, foreign))
                process.start()
                ranks.append(_Rank(number, process, ours, Liveness(process.pid)))
                signals.ranks.append(process)
        signals.tell_ranks()
        return _Watch(job, attempt, ranks).until_the_end()
    finally:
        signals.ranks = []
        for rank in ranks:
            rank.process.kill()
        for rank in ranks:
            rank.process.join()
            rank.process.close()
            rank.pipe.close()
        lifeline.close()
        lifeline_holder.close()
        store.unlink(missing_ok=True)


class _Watch:
    """Waits for the ranks, but not for one that outlasts a failure."""

    def __init__(self, job: Job, attempt: Attempt, ranks: list[_Rank]) -> None:
        self._attempt, self._ranks = attempt, ranks
        self._needs_survivors = not job.is_on_cpu or attempt.memory is None
        self._failures: list[Failure] = []
        self._deadline = float("inf")

    def until_the_end(self) -> list[Failure]:
        next_look = time.monotonic() + LOOK_SECONDS
        while (running := self._running()) and self._is_patient():
            ready = wait([rank.pipe for rank in running], max(next_look - time.monotonic(), 0))
            for rank in running:
                # A child of the rank may keep its pipe open.
                if rank.pipe in ready or rank.process.exitcode is not None:
                    self._hear_from(rank)
            if time.monotonic() >= next_look:
                next_look = time.monotonic() + LOOK_SECONDS
                self._end_frozen_ranks()
        self._dismiss_the_rest()
        return self._failures

    def _running(self) -> list[_Rank]:
        return [rank for rank in self._ranks if not rank.has_ended]

    def _is_patient(self) -> bool:
        return time.monotonic() < self._deadline or any(one.is_rescuing for one in self._running())

    def _hear_from(self, rank: _Rank) -> None:
        try:
            if not rank.pipe.poll():
                raise EOFError
            message = rank.pipe.recv()
        except (EOFError, OSError):
            rank.process.join()
            self._end(rank, _death_of(rank))
            return
        if isinstance(message, Event):
            assert self._attempt.listener is not None
            reply = self._attempt.listener(message)
            with contextlib.suppress(ConnectionError):
                rank.pipe.send(reply)
        elif isinstance(message, _Rescue):
            rank.is_rescuing = message.is_under_way
        else:
            rank.process.join(_GRACE_SECONDS)
            self._end(rank, message)

    def _end_frozen_ranks(self) -> None:
        for rank in self._running() if self._attempt.memory is not None else ():
            if (how := rank.liveness.look()) is not None:
                self._end_frozen(rank, how)

    def _end_frozen(self, rank: _Rank, how: str) -> None:
        rank.process.kill()
        message, since = f"rank {rank.number} is frozen: {how}", rank.liveness.last_active
        self._end(rank, Failure(message, kind="lost", ranks=(rank.number,), since=since))

    def _end(self, rank: _Rank, failure: Failure | None) -> None:
        rank.has_ended = True
        if failure is None:
            return
        self._failures.append(replace(failure, since=failure.since or time.time()))
        is_urgent = failure.kind == "lost" and not self._needs_survivors
        self._deadline = min(
            self._deadline, time.monotonic() + (0 if is_urgent else _GRACE_SECONDS)
        )

    def _dismiss_the_rest(self) -> None:
        rest = [rank for rank in self._running() if rank.process.exitcode is None]
        # A rank that hangs is better described by those that have waited for it.
        blamed = {number for failure in self._failures for number in failure.ranks}
        for rank in rest:
            # One that is stopped could not die of the first signal.
            if rank.number not in blamed and rank.liveness.is_stopped():
                self._end_frozen(rank, "it was stopped when another was lost")
                continue
            assert rank.process.pid is not None
            os.kill(rank.process.pid, _DISMISSAL)
            rank.process.kill()
        for rank in self._running():
            rank.process.join()
            if rank.process.exitcode not in (0, -_DISMISSAL) and rank.number not in blamed:
                self._end(rank, _death_of(rank))


def _death_of(rank: _Rank) -> Failure:
    code, ranks = rank.process.exitcode or 0, (rank.number,)
    if code >= 0:
        return Failure(f"rank {rank.number} exited with code {code}", kind="lost", ranks=ranks)
    is_killed = -code == signal.SIGKILL
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    message = f"rank {rank.number} was killed by {name}" + "; was it out of memory?" * is_killed
    if (
        -code in stop_signals()
    ):  # Someone has asked it to stop, before it could do so in good order.
        return Failure(message)
    return Failure(message, kind="lost", ranks=ranks, is_killed=is_killed)


def _for_rank(job: Job, attempt: Attempt, pipe: Connection) -> Attempt:
    """A pipe lasts for one attempt, so no message that a kill has cut short stays in it."""
    may_rescue = not job.is_on_cpu and attempt.memory is not None
    return replace(
        attempt,
        listener=attempt.listener and functools.partial(ask, pipe),
        while_rescuing=functools.partial(_announcing_rescue, pipe) if may_rescue else None,
    )


def ask(pipe: Connection, event: Event) -> Reply:
    """A listener that is in another process."""
    try:
        pipe.send(event)
        return Reply(pipe.recv())
    except (EOFError, ConnectionError):
        return Reply.ABORT


@contextlib.contextmanager
def _announcing_rescue(pipe: Connection) -> Iterator[None]:
    with contextlib.suppress(ConnectionError):
        pipe.send(_Rescue(is_under_way=True))
    try:
        yield
    finally:
        with contextlib.suppress(ConnectionError):
            pipe.send(_Rescue(is_under_way=False))


def _serve(
    job: Job,
    attempt: Attempt,
    rank: int,
    store: Path,
    lifeline: Connection,
    pipe: Connection,
    foreign: list[Connection],
) -> None:
    for number in stop_signals():
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if not attempt.inherits_state:  # Otherwise they wait until the run can save before it ends.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals())
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(job.ranks), LOCAL_WORLD_SIZE=str(job.ranks))
    share_cores(job.ranks)
    for end in foreign:
        end.close()
    stop_with(lifeline)
    failure = job.run_rank(attempt, store)
    with contextlib.suppress(ConnectionError):
        pipe.send(failure)
