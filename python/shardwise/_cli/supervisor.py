"""Starts the ranks again whenever one is lost, and saves what it can if the run must end."""

import contextlib
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from shardwise._cli.failure import INTERRUPTED, Failure
from shardwise._cli.spawn import Job, Signals, spawn
from shardwise._train import output
from shardwise._train.events import Event, Listener, Reply
from shardwise._train.recovery.attempt import Attempt, HeldMemory
from shardwise._train.recovery.failures import FailureLog
from shardwise._train.signals import StoppedError
from shardwise._train.status import Status
from shardwise._utils.text import printable

# So many losses before the run gets any further have a cause that another attempt will not cure.
_MOST_LOSSES_AT_A_STEP = 5


@dataclass
class _OnlyOnce:
    """New ranks may repeat an event. The listener hears it once, and its reply holds."""

    listener: Listener
    _newest: dict[str, int] = field(default_factory=dict)
    _reply: Reply = Reply.GO_ON

    def __call__(self, event: Event) -> Reply:
        if event.step > self._newest.get(event.kind, -1) and self._reply != Reply.ABORT:
            self._newest[event.kind] = event.step
            self._reply = max(self._reply, self.listener(event))
        return self._reply


@dataclass
class Supervisor:
    """A `max_restarts` of None sets no limit, and one of 0 keeps no state."""

    job: Job
    folder: Path
    max_restarts: int | None
    _restarts: int = 0
    _furthest_step: int = -1
    _losses_at_step: int = 0
    _signals: Signals = field(default_factory=Signals)

    def run(self, listener: Listener | None, began: float) -> Failure | None:
        self._log, self._began = FailureLog(self.folder), began
        memory = None if self.max_restarts == 0 else HeldMemory(self.job.ranks)
        attempt = Attempt(has_launcher=True, memory=memory, began=began)
        if listener is not None:
            attempt = replace(attempt, listener=_OnlyOnce(listener))
        while failures := self._spawn(attempt):
            cause = _cause_among(failures)
            if memory is not None:
                memory.clear() if cause.kind == "damage" else memory.hand_over()
            if cause.kind == "damage":
                _say(f"{cause.message}, so the run falls back to its newest checkpoint")
                if self._log.note_damage(cause.message):
                    continue
                cause = replace(cause, kind="lost")  # A save has found it, and no rank has failed.
            if cause.kind != "lost" or (cause := self._after_loss(cause, failures)).kind != "lost":
                return self._end(cause, attempt)
        return None

    def _spawn(self, attempt: Attempt) -> list[Failure]:
        return spawn(self.job, replace(attempt, restarts=self._restarts), self._signals)

    def _after_loss(self, cause: Failure, failures: list[Failure]) -> Failure:
        """Records it. Returns `cause` itself if the run goes on, and else why it does not."""
        step, number = self._step(), self._log.next_number()
        for failure in [one for one in failures if one.kind == "lost"] or [cause]:
            for rank in failure.ranks or [None]:
                self._log.add(number, rank, failure.message, step + 1, failure.since)
        self._losses_at_step = 1 if step > self._furthest_step else self._losses_at_step + 1
        self._furthest_step = max(self._furthest_step, step)

        if self._signals.first or self.max_restarts == 0:
            return replace(cause, kind="error")
        if self._restarts == self.max_restarts:
            reason = f"The run has had the {self.max_restarts} restart(s) of --max-restarts"
        elif self._losses_at_step == _MOST_LOSSES_AT_A_STEP:
            reason = (
                f"The run has lost a rank {self._losses_at_step} times without getting past step "
                f"{self._furthest_step + 1}, so it stops"
            )
        else:
            self._restarts += 1
            limit = "" if self.max_restarts is None else f" of {self.max_restarts}"
            _say(f"restart {self._restarts}{limit}: {cause.message}")
            return cause
        return replace(cause, kind="error", message=f"{cause.message}\n{reason}")

    def _end(self, cause: Failure, attempt: Attempt) -> Failure:
        is_orderly = cause.kind == "on every rank" and cause.message != INTERRUPTED.message
        saved = 0 if is_orderly else self._salvage(attempt)
        self._log.close(None, output.newest_step(self.folder))
        number = self._signals.first
        if (status := self._own_status()) is not None and status.is_live:
            status.state = "stopped" if number else "failed"
            status.write(self.folder)
        if number and saved:
            return Failure(str(StoppedError(number, saved)), 128 + number)
        if number and (cause.exit_code > 128 or not is_orderly):
            return replace(cause if is_orderly else INTERRUPTED, exit_code=128 + number)
        path = output.checkpoint_of(self.folder, saved)
        ending = f"\nStep {saved} is saved in {path}, and the same command resumes" if saved else ""
        return replace(cause, message=cause.message.rstrip("\n") + ending)

    def _salvage(self, attempt: Attempt) -> int:
        """Has the state in memory saved, if that is worth it. Returns its step, or 0."""
        before = output.newest_step(self.folder)
        if self._signals.is_urgent or not attempt.inherits_state or self._step() <= before:
            return 0
        if failures := self._spawn(replace(attempt, only_saves=True)):
            _say(f"the last steps cannot be saved: {_cause_among(failures).message}")
        after = output.newest_step(self.folder)
        return after if after > before else 0

    def _own_status(self) -> Status | None:
        """One that is older than this command may be that of another, which holds the folder."""
        status = Status.read(self.folder)
        return status if status is not None and status.began == self._began else None

    def _step(self) -> int:
        """The last one that the ranks have finished."""
        status = self._own_status()
        return output.newest_step(self.folder) if status is None else status.step


def _cause_among(failures: list[Failure]) -> Failure:
    """If all have only waited in vain for one that hangs, that is lost."""
    cause = min(failures, key=lambda failure: failure.kind == "consequence")
    return replace(cause, kind="lost") if cause.kind == "consequence" else cause


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # A run must outlive its terminal in order to save.
        print(f"shardwise: {printable(text)}", file=sys.stderr, flush=True)
