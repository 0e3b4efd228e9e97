"""Mistakes in what the user gave, which end a run with one message and no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist


class InputError(Exception):
    """Its message names the value at fault and the fix."""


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
    problems: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(problems, problem)
    for message in problems:
        if message is not None:
            raise InputError(message)
