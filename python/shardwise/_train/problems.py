"""What ends a run with one message and no traceback, such as a mistake in what the user gave."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from shardwise import lifecycle


class InputError(Exception):
    """Its message names the value at fault and the fix."""


@dataclass(frozen=True)
class Failure:
    """How a rank ended, if not well."""

    message: str
    exit_code: int = 1
    is_on_every_rank: bool = False
    is_consequence: bool = False  # Of another rank's failure.


INTERRUPTED = Failure("interrupted; no model was saved", 130, is_on_every_rank=True)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def on_every_rank() -> Iterator[None]:
    """Raises an `InputError` on all ranks if the block, which may not communicate, does on any."""
    problem = None
    try:
        yield
    except InputError as error:
        problem = str(error)
    for message in lifecycle.exchange(problem):
        if message is not None:
            raise InputError(message)
