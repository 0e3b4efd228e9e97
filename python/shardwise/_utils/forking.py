import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar, cast

Result = TypeVar("Result")

_inherited: list[Callable[[], Any]] = []  # A fork has the function, so it need not be pickled.


def call_in_fork(function: Callable[[], Result]) -> Result:
    """Returns or raises what `function` does, and leaves none of its threads in this process."""
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(1, context, _inherited.append, (function,)) as child:
        return cast(Result, child.submit(_call_inherited).result())


def _call_inherited() -> Any:
    return _inherited[-1]()
