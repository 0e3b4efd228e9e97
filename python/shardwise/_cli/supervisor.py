"""Starts the ranks again whenever one is lost, and saves what it can if the run must end."""

import contextlib
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from shardwise._cli.failure import INTERRUPTED, Failure
from shardwise._cli.spawn import Job, Signals, spawn
from shardwise._train import output
from shardwise._train.events import Announcer, Event, Listener, Reply
from shardwise._train.recovery.attempt import Attempt, HeldMemory
from shardwise._train.recovery.failures import FailureLog
from shardwise._train.signals import StoppedError
from shardwise._train.status import State, Status
from shardwise._utils.text import printable

# So many losses before the run gets any further have a cause that another attempt will not cure.
_MOST_LOSSES_AT_A_STEP = 5


@dataclass
class _OnlyOnce:
    """New ranks may repeat an event. The listener hears it once, and its reply holds."""

    announcer: Announcer
    _newest: dict[str, int] = field(default_factory=dict)

    def __call__(self, event: Event) -> Reply:
        if event.step > self._newest.get(event.kind, -1):
            self._newest[event.kind] = event.step
            self.announcer.announce(event)
        return self.announcer.reply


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
            attempt = replace(attempt, listener=_OnlyOnce(Announcer(listener)))
        while failures := self._spawn(attempt):
            cause = _cause_among(failures)
            if memory is not None:
                memory.clear() if cause.kind == "damage" else memory.hand_over()
            if cause.kind == "damage":
                _say(f"{cause.message}, so the run falls back to its newest checkpoint")
                if self._log.note_damage(cause.message):
                    continue
                cause = replace(cause, kind="lost")  # A save has found it, and no rank has failed.
            # At a second Ctrl-C the launcher has killed the ranks itself.
            if cause.kind != "lost" or self._signals.is_urgent:
                return self._end(cause, attempt)
            self._record(cause, failures)
            if self._signals.first or self.max_restarts == 0:
                return self._end(cause, attempt)
            if (limit := self._limit_reached()) is not None:
                return self._end(replace(cause, message=f"{cause.message}\n{limit}"), attempt)
            self._announce_restart(cause)
        return None

    def _spawn(self, attempt: Attempt) -> list[Failure]:
        return spawn(self.job, replace(attempt, restarts=self._restarts), self._signals)

    def _record(self, cause: Failure, failures: list[Failure]) -> None:
        status, number = self._progress(), self._log.next_number()
        for failure in [one for one in failures if one.kind == "lost"] or [cause]:
            for rank in failure.ranks or [None]:
                self._log.add(number, rank, failure.message, status.current_step, failure.since)
        is_further = status.step > self._furthest_step
        self._losses_at_step = 1 if is_further else self._losses_at_step + 1
        self._furthest_step = max(self._furthest_step, status.step)

    def _limit_reached(self) -> str | None:
        if self._restarts == self.max_restarts:
            return f"The run has had the {self.max_restarts} restart(s) of --max-restarts"
        if self._losses_at_step == _MOST_LOSSES_AT_A_STEP:
            return (
                f"The run has lost a rank {self._losses_at_step} times without getting past step "
                f"{max(self._progress().current_step, self._furthest_step)}, so it stops"
            )
        return None

    def _announce_restart(self, cause: Failure) -> None:
        self._restarts += 1
        self._enter("recovering")
        limit = "" if self.max_restarts is None else f" of {self.max_restarts}"
        _say(f"restart {self._restarts}{limit}: {cause.message}")

    def _end(self, cause: Failure, attempt: Attempt) -> Failure:
        status, number = self._own_status(), self._signals.first
        # Ranks that end in good order have saved, unless they never got as far as taking over.
        has_taken_over = status is None or status.state != "recovering"
        is_agreed = cause.kind == "on every rank" and cause.message != INTERRUPTED.message
        saved = 0 if is_agreed and has_taken_over else self._salvage(attempt)
        self._log.close(None, output.newest_step(self.folder))
        self._enter("stopped" if cause.exit_code > 128 or number else "failed")
        if number and saved:
            return Failure(str(StoppedError(number, saved)), 128 + number)
        if number and (cause.exit_code > 128 or not is_agreed):
            return replace(cause if is_agreed else INTERRUPTED, exit_code=128 + number)
        path = output.checkpoint_of(self.folder, saved)
        ending = f"\nStep {saved} is saved in {path}, and the same command resumes" if saved else ""
        return replace(cause, message=cause.message.rstrip("\n") + ending)

    def _salvage(self, attempt: Attempt) -> int:
        """Has the state in memory saved, if that is worth it. Returns its step, or 0."""
        before = output.newest_step(self.folder)
        if self._signals.is_urgent or not attempt.inherits_state or self._progress().step <= before:
            return 0
        failures = self._spawn(replace(attempt, only_saves=True))
        if (after := output.newest_step(self.folder)) > before:
            return after
        if failures:
            _say(f"the steps after {before} cannot be saved: {_cause_among(failures).message}")
        return 0

    def _enter(self, state: State) -> None:
        if (status := self._own_status()) is not None:
            replace(status, state=state).write(self.folder)

    def _own_status(self) -> Status | None:
        """One that is older than this command may be that of another, which holds the folder."""
        status = Status.read(self.folder)
        return status if status is not None and status.began == self._began else None

    def _progress(self) -> Status:
        """Before the ranks have written a status, the newest checkpoint shows where they are."""
        return self._own_status() or Status(step=output.newest_step(self.folder))


def _cause_among(failures: list[Failure]) -> Failure:
    """If all have only waited in vain for one that hangs, that is lost."""
    cause = min(failures, key=lambda failure: failure.kind == "consequence")
    return replace(cause, kind="lost") if cause.kind == "consequence" else cause


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # A run must outlive its terminal in order to save.
        print(f"shardwise: {printable(text)}", file=sys.stderr, flush=True)
