"""SIGTERM, Ctrl-C and the loss of the terminal, which let the step finish."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass


class StoppedError(Exception):
    def __init__(self, number: int, step: int) -> None:
        super().__init__(f"stopped after step {step}, which is saved; the same command resumes")
        self.exit_code = 128 + number


@dataclass
class StopRequest:
    signal: int = 0  # This is the first signal that came, or 0.
    _has_had_interrupt: bool = False

    def _note(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT:
            if self._has_had_interrupt:
                raise KeyboardInterrupt
            self._has_had_interrupt = True
        self.signal = self.signal or number


def stop_signals() -> list[signal.Signals]:
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if is_under_nohup else [signal.SIGHUP])]


@contextlib.contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    """Notes signals for the run to act on between steps. A second Ctrl-C interrupts at once."""
    request = StopRequest()
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in stop_signals():
                restore.callback(signal.signal, number, signal.signal(number, request._note))
            signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals())  # A launcher may hold them.
        yield request
