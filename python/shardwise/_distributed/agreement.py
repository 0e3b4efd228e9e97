"""How ranks agree that something has failed, so that none goes on to wait for the others."""

import contextlib
import functools
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import torch.distributed as dist

from shardwise._distributed.groups import AnyGroup, native_group
from shardwise.errors import CheckpointError, DamageError, Error, InputError

Value = TypeVar("Value")

# Callers catch these by type, so every rank raises the first that fits.
_KINDS = (DamageError, CheckpointError, InputError, TypeError, ValueError)


class Failure(NamedTuple):
    """An exception on its way to other ranks, which could not unpickle every class."""

    kind: type[Exception] | None
    name: str
    message: str


# A merge takes the failures by rank and whether they are unanimous, and returns what all raise.
Merge = Callable[[dict[int, Failure], bool], Exception]


def rank() -> int:
    """Returns this process's rank, which is 0 if there is no world group."""
    return dist.get_rank() if dist.is_initialized() else 0


def all_gather_values(value: Value, group: AnyGroup = None, stage: str = "values") -> list[Value]:
    """Gathers a picklable value from every rank. Raises if one is at another `stage`."""
    payloads = [pickle.dumps(value)]
    if group is not None or dist.is_initialized():
        payloads = native_group(group).exchange(payloads[0], stage)
    return list(map(pickle.loads, payloads))


def first_failure(
    failures: dict[int, Failure], is_unanimous: bool, otherwise: type[Exception] = Error
) -> Exception:
    """Rebuilds the lowest rank's exception, as an `otherwise` if its type is unknown."""
    first, (kind, name, message) = min(failures.items())
    if kind is None and name != otherwise.__name__:
        message = f"{name}: {message}"
    if not is_unanimous:
        others = f", the first of {len(failures)} that failed" if len(failures) > 1 else ""
        message += f" (on rank {first}{others})"
    return (kind or otherwise)(message)


@contextlib.contextmanager
def on_every_rank(
    catching: type[BaseException] | tuple[type[BaseException], ...],
    groups: Iterable[AnyGroup] = (None,),
    stage: str = "a step that may fail",
    merge: Merge = first_failure,
) -> Iterator[None]:
    """If the block raises `catching` on any rank that `groups` connect, all raise the same.

    Collective. A rank that fails skips the rest of the block, so that must not communicate.
    """
    cause, failures, is_unanimous = None, {}, True
    try:
        yield
    except catching as error:
        kind = next((kind for kind in _KINDS if isinstance(error, kind)), None)
        cause, failures = error, {rank(): Failure(kind, type(error).__name__, str(error))}
    for group in groups:
        verdicts = all_gather_values((failures, is_unanimous), group, f"the end of {stage}")
        own = set(failures.values())
        is_unanimous = all(agrees and set(theirs.values()) == own for theirs, agrees in verdicts)
        failures = functools.reduce(dict.__or__, (theirs for theirs, _ in verdicts))
    if failures:
        raise merge(failures, is_unanimous) from cause
