"""Keeping ranks together through set-up, failure and teardown, on any backend.

`group` is a process group, a mesh of one dimension, or None for the world. A process that has no
world group is a job of one rank.
"""

import pickle
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from shardwise import _C  # noqa: F401 - raises if the core cannot be loaded.
from shardwise._C import Registration, register
from shardwise._distributed.agreement import Failure, all_gather_values, on_every_rank
from shardwise._distributed.groups import AnyGroup
from shardwise.errors import Error

__all__ = ["Registration", "collective_call", "exchange", "register"]

_T = TypeVar("_T")


def _joint_error(stage: str, failures: dict[int, Failure], _is_unanimous: bool) -> Error:
    ranks_by_problem: dict[str, list[str]] = {}
    for rank, (_, name, message) in sorted(failures.items()):
        ranks_by_problem.setdefault(f"{name}: {message}", []).append(f"rank {rank}")
    lines = [f"{stage} failed on {len(failures)} rank(s):"]
    for problem, (*others, last) in ranks_by_problem.items():
        ranks = f"{', '.join(others)} and {last}" if others else last
        lines.append(f"  {ranks}: {problem}")
    return Error("\n".join(lines).encode(errors="backslashreplace").decode())


def exchange(value: _T, group: AnyGroup = None) -> list[_T]:
    """Every rank's `value`, in rank order. If one cannot be pickled, all ranks raise `sw.Error`."""
    own = collective_call(lambda: pickle.dumps(value), "pickling the value to exchange", group)
    payloads = all_gather_values(own, group, "lifecycle.exchange")
    return collective_call(
        lambda: list(map(pickle.loads, payloads)), "unpickling the exchanged values", group
    )


def collective_call(
    fn: Callable[[], _T], stage: str = "a collective call", group: AnyGroup = None
) -> _T:
    """Returns this rank's `fn()`. If it raises on any rank, all ranks raise the same `sw.Error`.

    The error names `stage`, and groups the ranks by what they raised. Where `fn` failed, its
    exception is the error's `__cause__`.
    """
    with on_every_rank((Exception, SystemExit), [group], stage, partial(_joint_error, stage)):
        return fn()
