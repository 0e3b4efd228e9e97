"""What ends a run early, and how the ranks say so."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch.distributed as dist

from shardwise import lifecycle
from shardwise._utils.text import printable
from shardwise.errors import InputError


class StoppedError(Exception):
    def __init__(self, number: int, step: int) -> None:
        super().__init__(f"stopped after step {step}, which is saved; the same command resumes")
        self.exit_code = 128 + number


@dataclass(frozen=True)
class Failure:
    """How a rank ended, if not well."""

    message: str
    exit_code: int = 1
    is_on_every_rank: bool = False
    is_consequence: bool = False  # Of another rank's failure.


INTERRUPTED = Failure(
    "interrupted; the same command resumes from the last checkpoint, if there is one",
    128 + signal.SIGINT,
    is_on_every_rank=True,
)


def say(text: str, is_alarm: bool = False) -> None:
    """Once for all ranks."""
    if dist.get_rank() == 0:
        print(printable(text), file=sys.stderr if is_alarm else sys.stdout, flush=True)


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
