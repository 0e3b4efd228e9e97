"""A document as the pieces of text that the model reads or learns."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_PART = 1 << 15  # Characters. A tokenizer takes a hundred times its input in memory.
_BETWEEN_WORDS = re.compile(r"(?<=\w)\s")


class Piece(NamedTuple):
    """No token spans two pieces, since a prompt is tokenised before its answer exists."""

    text: str
    is_label: bool = False
    stop: str = ""  # The token that it ends with, if generation is to stop there.


class Document(NamedTuple):
    place: str  # For messages.
    pieces: Iterable[Piece]  # They may be made as they are read, and raise a `RecordError`.
    has_prompt: bool = False
    is_chat: bool = False  # Then the template has put in the special tokens.


def in_parts(blocks: Iterable[str]) -> Iterator[str]:
    """The same text in parts that are quick to tokenise, cut between words. There is always one."""
    text = ""
    for block in blocks:
        text, start = text + block, 0
        while len(text) - start > 3 * _PART:
            gap = _BETWEEN_WORDS.search(text, start + _PART, start + 2 * _PART)
            cut = gap.start() if gap else start + _PART
            yield text[start:cut]
            start = cut
        text = text[start:]
    yield text


def without_blank_ends(parts: Iterator[str]) -> Iterator[str]:
    """Leaves out the blank lines at either end of a text."""
    lines = next(parts).split("\n")
    part = "\n".join(lines[next((n for n, line in enumerate(lines) if line.strip()), 0) :])
    for following in parts:
        yield part
        part = following
    lines = part.split("\n")
    while lines and not lines[-1].strip():
        lines.pop()
    yield "\n".join(lines)
