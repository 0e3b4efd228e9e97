"""The characters of a file, whatever its compression, byte-order mark and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from shardwise._utils.input_errors import first_line
from shardwise.errors import InputError

LONGEST_RECORD = 16 << 20  # Characters.

_BLOCK = 1 << 16
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}

# Bad bytes become a character that no text has, so that their line can be told.
codecs.register_error("shardwise.mark", lambda error: ("\0", getattr(error, "end", 0)))


def too_long(place: str) -> InputError:
    return InputError(
        f"{place}: the record has more than {LONGEST_RECORD:,} characters; split it, or look for a "
        "quote that is not closed"
    )


def blocks_of(path: Path, encoding: str, advance: Callable[[int], object]) -> Iterator[str]:
    """A byte-order mark overrules `encoding`. `advance` is told of the bytes that are read."""
    try:
        with path.open("rb") as raw:
            opener = next((f for k, f in _DECOMPRESSORS.items() if raw.peek(8).startswith(k)), None)
            stream = raw if opener is None else opener(raw)
            start = stream.peek(4)
            encoding = next((e for mark, e in _MARKS.items() if start.startswith(mark)), encoding)
            text = io.TextIOWrapper(stream, encoding, errors="shardwise.mark")
            line, position = 1, 0
            while block := text.read(_BLOCK):
                good, is_bad, _ = block.partition("\0")
                line += good.count("\n")
                if is_bad:
                    raise InputError(
                        f"{path}, line {line} is not {encoding.removesuffix('-sig').upper()} text; "
                        "save it as UTF-8, or set data.encoding, such as to cp1252 or utf-16-le"
                    )
                advance(raw.tell() - position)
                position = raw.tell()
                yield block
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"cannot read {path}: {cause}") from error


def lines_of(path: Path, blocks: Iterator[str]) -> Iterator[str]:
    number = 1
    unfinished: list[str] = []
    for block in blocks:
        *ends, rest = block.split("\n")
        for end in ends:
            yield "".join([*unfinished, end, "\n"])
            unfinished.clear()
        number += len(ends)
        unfinished.append(rest)
        if sum(map(len, unfinished)) > LONGEST_RECORD:
            raise too_long(f"{path}, line {number}")
    if last := "".join(unfinished):
        yield last
