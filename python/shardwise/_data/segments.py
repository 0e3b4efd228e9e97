"""Documents, and the segments of text in them that the model either reads or learns."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from shardwise._data.picture_files import Picture

_PART = 1 << 15  # Characters. A tokenizer takes a hundred times its input in memory.
_BETWEEN_WORDS = re.compile(r"(?<=\w)\s")


class Segment(NamedTuple):
    """No token spans two segments, since a prompt is tokenised before its answer exists."""

    text: str
    is_label: bool = False
    stop: str = ""  # The token that it ends with, if generation is to stop there.
    ids: list[int] | None = None  # A record that is tokenised already has these, and no text.


class Run(NamedTuple):
    """Consecutive image tokens, for which a document's text has a single one."""

    picture: int  # Its number in the corpus.
    length: int


class Document(NamedTuple):
    location: str  # Error messages name it.
    segments: Iterable[Segment]  # They may be made as they are read, and raise a `RecordError`.
    has_prompt: bool = False
    has_special_tokens: bool = False  # Whether they are in it already, as a template puts them.
    source: int = 0  # This is its index among the sources of the corpus.
    pictures: Sequence[Picture] = ()  # The text has a placeholder for each, until it is expanded.
    runs: Sequence[Run] = ()  # Then it has these.


def in_parts(blocks: Iterable[str]) -> Iterator[str]:
    """Cuts a text between words, into parts that are quick to tokenise. It yields at least one."""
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
