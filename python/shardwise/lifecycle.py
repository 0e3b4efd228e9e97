"""Keeping ranks together through set-up, failure and teardown, on any backend.

`group` is a process group, a mesh of one dimension, or None for the world. A process that has no
world group is a job of one rank.
"""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from shardwise import _C
from shardwise._distributed.groups import AnyGroup, native_group, process_group
from shardwise.errors import Error

__all__ = ["Registration", "collective_call", "exchange", "register"]

_T = TypeVar("_T")


def _gather(payload: bytes, stage: str, group: AnyGroup) -> dict[int, bytes]:
    """Each rank's payload, by its rank in the job."""
    if group is None and not dist.is_initialized():
        return {0: payload}
    ranks = dist.get_process_group_ranks(process_group(group))
    return dict(zip(ranks, native_group(group).exchange(payload, stage), strict=True))


def _summary(error: BaseException) -> bytes:
    return f"{type(error).__name__}: {error}".encode(errors="backslashreplace")


def _joint_error(stage: str, problems: dict[int, bytes]) -> Error:
    ranks_by_problem: dict[bytes, list[str]] = {}
    for rank, problem in problems.items():
        ranks_by_problem.setdefault(problem, []).append(f"rank {rank}")
    lines = [f"{stage} failed on {len(problems)} rank(s):"]
    for problem, (*others, last) in ranks_by_problem.items():
        ranks = f"{', '.join(others)} and {last}" if others else last
        lines.append(f"  {ranks}: {problem.decode()}")
    return Error("\n".join(lines))


def exchange(value: _T, group: AnyGroup = None) -> list[_T]:
    """Every rank's `value`, in rank order. If one cannot be pickled, all ranks raise `sw.Error`."""
    cause = None
    try:
        payload = pickle.dumps(value)
    except Exception as error:
        payload, cause = _summary(error), error
    payloads = _gather(payload, "lifecycle.exchange", group)
    # A pickle starts with a byte that starts no text.
    problems = {rank: text for rank, text in payloads.items() if not text.startswith(pickle.PROTO)}
    if problems:
        raise _joint_error("pickling the value to exchange", problems) from cause
    return collective_call(
        lambda: [pickle.loads(payload) for payload in payloads.values()],
        "unpickling the exchanged values",
        group,
    )


def collective_call(
    fn: Callable[[], _T], stage: str = "a collective call", group: AnyGroup = None
) -> _T:
    """Returns this rank's `fn()`. If it raises on any rank, all ranks raise the same `sw.Error`.

    The error names `stage`, and groups the ranks by what they raised. Where `fn` failed, its
    exception is the error's `__cause__`.
    """
    result: Any = None
    cause = None
    try:
        result = fn()
    except (Exception, SystemExit) as error:
        cause = error
    summaries = _gather(b"" if cause is None else _summary(cause), f"the end of {stage}", group)
    if problems := {rank: summary for rank, summary in summaries.items() if summary}:
        raise _joint_error(stage, problems) from cause
    return result  # type: ignore[no-any-return]


class Registration:
    """What `register` returns."""

    def __init__(self, number: int) -> None:
        self._number = number

    def remove(self) -> None:
        """Takes the callback back, if it has not run."""
        _C.cancel_teardown(self._number)


def register(callback: Callable[[], object], group: AnyGroup = None) -> Registration:
    """Runs `callback()` once, before `group` or the world is torn down, or at interpreter exit.

    The newest runs first. If one raises, so does the teardown: the callback and the group stay,
    for another try. At exit it is logged instead.
    """
    if not callable(callback):
        raise TypeError(f"expected a callback that takes no arguments, got {callback!r}")
    return Registration(_C.on_teardown(callback, None if group is None else native_group(group)))
