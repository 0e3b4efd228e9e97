"""JSON and JSON Lines alike: values one after another, or in an array of any length."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardwise._data.text_files import LONGEST_RECORD, too_long
from shardwise.errors import InputError

DEEPEST = 32

_SPACE = re.compile(r"[\s\ufeff]*")  # Files that were joined have byte-order marks inside.
_DECODER = json.JSONDecoder()


def values_of(path: Path, blocks: Iterator[str]) -> Iterator[tuple[str, Any]]:
    """Each with its place."""
    scanner = _Scanner(path, blocks)
    while scanner.peek():
        if not scanner.accept("["):
            yield scanner.value()
            continue
        while not scanner.accept("]"):
            yield scanner.value()
            if not scanner.accept(",") and scanner.peek() != "]":
                raise scanner.not_json("Expecting ',' or ']'")


def _check_depth(value: Any, place: str) -> None:
    level = [value]
    for _ in range(DEEPEST + 1):
        containers = [one for one in level if isinstance(one, dict | list)]
        if not containers:
            return
        level = [x for one in containers for x in (one.values() if isinstance(one, dict) else one)]
    raise _too_deep(place)


def _too_deep(place: str) -> InputError:
    return InputError(f"{place}: the record is nested more than {DEEPEST} deep")


class _Scanner:
    def __init__(self, path: Path, blocks: Iterator[str]) -> None:
        self._path = path
        self._blocks = blocks
        self._text = ""
        self._at = 0
        self._line = 1

    def peek(self) -> str:
        """The next character that is not space, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def accept(self, character: str) -> bool:
        is_next = self.peek() == character
        self._at += is_next
        return is_next

    def value(self) -> tuple[str, Any]:
        self.peek()
        place = f"{self._path}, line {self._line}"
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if is_cut and len(self._text) - self._at > LONGEST_RECORD:
                    raise too_long(place) from None
                if not (is_cut and self._read_more()):
                    below = self._text.count("\n", self._at, error.pos)
                    where = f" in line {self._line + below}" if below else ""
                    raise self.not_json(error.msg.removesuffix(" at") + where) from None
            except RecursionError:
                raise _too_deep(place) from None
            except ValueError:
                raise self.not_json("a number has too many digits") from None
        if end - self._at > LONGEST_RECORD:
            raise too_long(place)
        _check_depth(value, place)
        self._advance(end)
        return place, value

    def not_json(self, cause: str) -> InputError:
        return InputError(
            f"{self._path}, line {self._line} is not JSON ({cause}); each record must be one "
            'object, such as {"text": "..."}'
        )

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Doubles what is unread, so that a long record is parsed only a few times."""
        parts = [self._text[self._at :]]
        missing = len(parts[0])
        for block in self._blocks:
            parts.append(block)
            if (missing := missing - len(block)) <= 0:
                self._text, self._at = "".join(parts), 0
                return True
        if len(parts) > 1:
            self._text, self._at = "".join(parts), 0
        return len(parts) > 1
