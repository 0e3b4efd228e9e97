"""Reads the characters of a file, whatever its compression, byte-order mark and line ends."""

import codecs
import io
from collections.abc import Callable, Iterator
from pathlib import Path

from bs4.dammit import EncodingDetector
from xopen import xopen

from shardwise._utils.input_errors import explained
from shardwise.errors import InputError

LONGEST_RECORD = 16 << 20  # Characters.
BLOCK = 1 << 16

# Python's own error does not give the line. So bad bytes are decoded as NUL, which no text has,
# and are refused where a NUL is. That also refuses UTF-16 without a byte-order mark.
codecs.register_error("shardwise.nul", lambda error: ("\0", getattr(error, "end", 0)))


def too_long(location: str) -> InputError:
    return InputError(
        f"{location}: the record has more than {LONGEST_RECORD:,} characters; split it, or look "
        "for a quote that is not closed"
    )


def read(
    path: Path,
    encoding: str = "utf-8",
    advance: Callable[[int], object] | None = None,
    by_line: bool = False,
) -> Iterator[str]:
    """Yields the text in blocks, or in lines.

    A byte-order mark overrules `encoding`. `advance` is called with each count of bytes read.
    """
    with (
        explained(f"cannot read {path}"),
        path.open("rb") as file,
        io.BufferedReader(xopen(file, "rb", threads=0)) as data,  # type: ignore[type-var]
    ):
        rest, declared = EncodingDetector.strip_byte_order_mark(data.peek()[:4].ljust(4))
        data.read(4 - len(rest))
        text = io.TextIOWrapper(data, declared or encoding, "shardwise.nul")
        line, position = 1, 0
        while block := text.read(BLOCK):
            end_of_line = text.readline(LONGEST_RECORD + 1) if by_line else ""
            good, is_bad, _ = (block + end_of_line).partition("\0")
            line += good.count("\n")
            if is_bad:
                raise InputError(
                    f"{path}, line {line} is not {text.encoding.upper()} text; save it as UTF-8, "
                    "or for a data file set data.encoding, such as to cp1252 or utf-16-le"
                )
            if len(end_of_line.removesuffix("\n")) > LONGEST_RECORD:
                raise too_long(f"{path}, line {line}")
            if advance:
                advance(file.tell() - position)
                position = file.tell()
            yield from io.StringIO(good) if by_line else [good]
