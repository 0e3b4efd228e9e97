"""Reads JSON and JSON Lines alike: values one after another, or in an array of any length.

The standard library parses each value, and this module only moves a window over the file for it.
The streaming parsers misread in silence: ijson turns half a surrogate pair into another character,
and json-stream takes `[1 500]` for two numbers.
"""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardwise._data.text_files import BLOCK, LONGEST_RECORD, too_long
from shardwise.errors import InputError

DEEPEST = 32

_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # Files that were joined have byte-order marks inside.
_DECODER = json.JSONDecoder()
# The window ends with a character that JSON allows nowhere. So a value that the window cuts off,
# even within a string, fails no further from that end than the length of one literal or escape.
_END = "\0"
_LONGEST_LITERAL = 16


def values_of(path: Path, blocks: Iterator[str]) -> Iterator[tuple[str, Any]]:
    """Yields each value with its location."""
    window = _Window(path, blocks)
    while window.peek() != _END:
        if not window.accept("["):
            yield window.value()
            continue
        while not window.accept("]"):
            yield window.value()
            if not window.accept(",") and window.peek() != "]":
                raise window.not_json("Expecting ',' or ']'")


def _depth_of(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth_of, value.values() if isinstance(value, dict) else value), default=0)


class _Window:
    def __init__(self, path: Path, blocks: Iterator[str]) -> None:
        self._path, self._blocks = path, blocks
        self._text, self._at, self._line = _END, 0, 1

    def peek(self) -> str:
        """Skips white space, and returns the next character."""
        while found := _NOT_SPACE.search(self._text, self._at):
            self._move_to(found.start())
            if found[0] != _END or not self._grow():
                break
        return self._text[self._at]

    def accept(self, character: str) -> bool:
        is_next = self.peek() == character
        self._at += is_next
        return is_next

    def value(self) -> tuple[str, Any]:
        self.peek()
        location = f"{self._path}, line {self._line}"
        try:
            value, end = self._decode(location)
            if _depth_of(value) > DEEPEST:
                raise RecursionError
        except RecursionError:
            raise InputError(f"{location}: the record is nested more than {DEEPEST} deep") from None
        except json.JSONDecodeError as error:
            cause = "the file ends" if self._text[error.pos] == _END else error.msg
            line = self._line + self._text.count("\n", self._at, error.pos)
            raise self.not_json(f"{cause.removesuffix(' at')} in line {line}") from None
        if end - self._at > LONGEST_RECORD:
            raise too_long(location)
        self._move_to(end)
        return location, value

    def not_json(self, cause: str) -> InputError:
        return InputError(
            f"{self._path}, line {self._line} is not JSON ({cause}); each record must be one "
            'object, such as {"text": "..."}'
        )

    def _decode(self, location: str) -> tuple[Any, int]:
        while True:
            try:
                return _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if error.pos - self._at > LONGEST_RECORD:
                    raise too_long(location) from None
                if len(self._text) - error.pos > _LONGEST_LITERAL or not self._grow():
                    raise
            except ValueError:
                raise self.not_json("a number has too many digits") from None

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _grow(self) -> bool:
        """Doubles what is unread, so that a long record is parsed only a few times."""
        unread = self._text[self._at : -1]
        if more := "".join(itertools.islice(self._blocks, len(unread) // BLOCK + 1)):
            self._text, self._at = unread + more + _END, 0
        return bool(more)
