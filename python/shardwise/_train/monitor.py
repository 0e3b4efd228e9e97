"""Tells a user how a run is doing: its status, its failures, its useful time and any straggler."""

import contextlib
import os
import socket
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist

from shardwise import _C
from shardwise._distributed.agreement import all_gather_values
from shardwise._train import output
from shardwise._train.console import print_once
from shardwise._train.position import Position
from shardwise._train.recovery.attempt import Attempt
from shardwise._train.recovery.failures import FailureLog
from shardwise._train.signals import StoppedError
from shardwise._train.status import State, Status, restore
from shardwise._utils.progress_bar import ProgressBar
from shardwise.errors import InputError

_SOURCES = {
    "start": "the start, since there is no checkpoint",
    "memory": "the state in memory, which matches its checksums",
    "replica": "what a replica has saved",
    "snapshot": "a snapshot in host memory, which matches its checksums",
    "checkpoint": "the newest checkpoint",
}


class Monitor:
    """Every rank has one, and the first rank's writes. Making one is collective."""

    def __init__(self, folder: Path, attempt: Attempt) -> None:
        self._folder, self._attempt = folder, attempt
        self._is_first = dist.get_rank() == 0
        self._failures = FailureLog(folder)
        self._stragglers = _C.StragglerDetector()
        self._named: set[int] = set()
        self._earlier = Status.read(folder) if self._is_first else None
        self._status = self._first_status() if self._is_first else Status()
        own = {"rank": dist.get_rank(), "pid": os.getpid(), "host": socket.gethostname()}
        number = self._failures.next_number() if self._is_first else 0
        everyone = all_gather_values((own, number))
        self._status.ranks, self._number = [one for one, _ in everyone], everyone[0][1]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self.enter(self._status.state)
        try:
            yield
        except (StoppedError, KeyboardInterrupt):
            self.enter("stopped")
            raise
        except Exception as error:
            if isinstance(error, InputError) and self._status.state == "starting":
                if self._is_first:
                    restore(self._folder, self._earlier)
            elif not self._attempt.has_launcher:  # That would know better how the run goes on.
                self.enter("failed")
            raise
        if not self._attempt.only_saves:
            self.enter("finished")

    def enter(self, state: State) -> None:
        self._status.state = state
        if self._is_first:
            self._status.write(self._folder)

    def begin_steps(self, position: Position, steps: int) -> None:
        step = position.progress.step
        self._status.step, self._status.steps = position.reported_steps, steps
        if self._is_first and (cost := self._failures.close(position.source, step)):
            print_once(
                f"resume  after step {step}, from {_SOURCES[position.source]}; the run has paused "
                f"for {cost[0]:.1f} s, and lost {cost[1]} step(s)"
            )
        elif self._status.state == "starting":
            self._status.furthest_step = self._status.step
        self.enter("training")

    def end_step(self, step: int, seconds: float) -> None:
        status = self._status
        status.step = step
        if step > status.furthest_step:  # A step that is repeated is useful only once.
            status.furthest_step, status.useful_seconds = step, status.useful_seconds + seconds
        self.enter("training")

    def compare_ranks(self, seconds: list[float], tokens: list[int]) -> None:
        """Takes the time that each rank has worked in a step, without its waits."""
        found = self._stragglers.observe(seconds, tokens)
        self._status.straggler = found.rank if found else None
        if found is not None and found.rank not in self._named:
            self._named.add(found.rank)
            process = self._status.ranks[found.rank]
            print_once(
                f"WARNING rank {found.rank} (process {process['pid']} on {process['host']}) is "
                f"steadily slower than the others, which wait for it: it has taken "
                f"{found.slowdown:.1f} times as long in {found.steps} steps",
                is_alarm=True,
            )

    def note_loss(self, ranks: Iterable[int], cause: str) -> None:
        """Any rank may call this alone, since the first may be the one that is lost."""
        for rank in () if self._attempt.has_launcher else ranks:
            self._failures.add(self._number, rank, cause, self._status.current_step, time.time())

    def sum_up(self) -> None:
        status = self._status
        if status.useful_seconds > 0:
            seconds = time.time() - status.began
            restarts = f", with {status.restarts} restart(s)" if status.restarts else ""
            print_once(
                f"time    {status.useful_seconds / seconds:.1%} of "
                f"{ProgressBar.format_interval(seconds)} was useful{restarts}"
            )

    def _first_status(self) -> Status:
        earlier = self._earlier
        is_restart = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) > 0
        if is_restart and earlier and earlier.is_live and not self._failures.are_any_open():
            cause = "no rank was left to say why; see torchrun's log"
            number = self._failures.next_number()
            self._failures.add(number, None, cause, earlier.current_step, earlier.updated)
        # Under torchrun, only a failure shows that this attempt belongs to an earlier command.
        is_own = earlier is not None and earlier.began == self._attempt.began
        is_own &= self._attempt.restarts > 0 or self._attempt.only_saves
        goes_on = is_own if self._attempt.has_launcher else self._failures.are_any_open()
        if earlier is None or not goes_on:
            step = output.newest_step(self._folder)
            return Status(step=step, furthest_step=step, began=self._attempt.began)
        restarts = self._attempt.restarts if self._attempt.has_launcher else earlier.restarts + 1
        return replace(earlier, state="recovering", restarts=restarts)
