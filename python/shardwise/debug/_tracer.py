import _thread
import logging
import threading
from collections.abc import Callable
from typing import Self

from shardwise import _C
from shardwise.debug._module_tracker import tracker

_log = logging.getLogger("shardwise")


class CollectiveTracer:
    """Calls `callback(event)` after each collective of this process, on the thread that ends it.

    It sees every call on the shardwise backend, and the library's own on any other. Tracers nest,
    and may be removed in any order and from any thread. What `callback` raises is logged.
    """

    def __init__(self, callback: Callable[[_C.CollectiveEvent], object]) -> None:
        if not callable(callback):
            raise TypeError(f"expected a callback that takes an event, got {callback!r}")
        self._callback = callback
        self._lock = threading.RLock()
        self._observer: int | None = None

    def install(self) -> Self:
        """Does nothing if it is installed."""
        with self._lock:
            if self._observer is None:
                tracker.acquire()
                self._observer = _C.add_observer(self._observe)
        return self

    def uninstall(self) -> None:
        """Does nothing if it is not installed."""
        with self._lock:
            if self._observer is not None:
                _C.remove_observer(self._observer)
                self._observer = None
                tracker.release()

    def __enter__(self) -> Self:
        return self.install()

    def __exit__(self, *_exception: object) -> None:
        self.uninstall()

    def _observe(self, event: _C.CollectiveEvent) -> None:
        try:
            self._callback(event)
        except KeyboardInterrupt:
            # Another thread sends it, so that it is raised after the collective, and not in here.
            threading.Timer(0.01, _thread.interrupt_main).start()
        except Exception:
            _log.exception("a tracer's callback failed on %s", event.name)
