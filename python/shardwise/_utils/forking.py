import multiprocessing
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar, cast

Result = TypeVar("Result")

_inherited: list[Callable[[], Any]] = []  # A fork has the function, so it need not be pickled.


def call_in_fork(function: Callable[[], Result]) -> Result:
    """Returns or raises what `function` does, and leaves none of its threads in this process."""
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(1, context, _begin, (function,)) as child:
        return cast(Result, child.submit(_call_inherited).result())


def _begin(function: Callable[[], Any]) -> None:
    _inherited.append(function)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        signal.raise_signal(signal.SIGKILL)


def _call_inherited() -> Any:
    return _inherited[-1]()
