"""Tells a rank that is frozen from one that is busy or waiting."""

import contextlib
import time

import psutil

from shardwise._distributed.backend import time_limit

LOOK_SECONDS = 0.25
_SECONDS_STOPPED = 2.0  # Tools that limit or sample a process stop it for much less.


class Liveness:
    """It counts looks and not time, since the launcher may be stopped along with its ranks."""

    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        self._activity: object = None
        self._still_looks = 0
        self.last_active = time.time()

    def is_stopped(self) -> bool:
        return self._process.status() == psutil.STATUS_STOPPED

    def look(self) -> str | None:
        """Returns in what way the process is frozen, if it is."""
        with contextlib.suppress(psutil.Error), self._process.oneshot():
            # A rank that waits for another wakes many times a second.
            activity = self._process.num_ctx_switches(), self._process.cpu_times()[:2]
            if activity != self._activity:
                self._activity, self._still_looks, self.last_active = activity, 0, time.time()
                return None
            self._still_looks += 1
            seconds, limit = self._still_looks * LOOK_SECONDS, time_limit()
            if self.is_stopped() and seconds >= _SECONDS_STOPPED:
                return f"it has been stopped for {seconds:g} s"
            if limit is not None and seconds >= limit.total_seconds():
                return f"it has not run for {seconds:g} s, which is SHARDWISE_TIMEOUT"
        return None
