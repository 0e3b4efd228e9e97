"""Mistakes in what the user gave, which need one message and no traceback."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager

from shardwise.errors import InputError

_LONGEST_LINE, _MOST_LINES = 400, 6


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def summary_of(error: BaseException) -> str:
    """Joins a message into one line. A long one keeps its end, which often has the fix."""
    lines = [textwrap.shorten(line, _LONGEST_LINE) for line in str(error).splitlines()]
    lines = [line for line in lines if line]
    if len(lines) > _MOST_LINES:
        lines[1 : 2 - _MOST_LINES] = ["[...]"]
    return " ".join(lines) or type(error).__name__


@contextmanager
def explained(problem: str) -> Iterator[None]:
    # transformers, the hub client and the readers of files raise many types for bad input.
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{problem} ({summary_of(error)})") from error
