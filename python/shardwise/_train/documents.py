"""Reads the documents of a data file."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path

from shardwise._train.problems import InputError

_JSON_LINES = (".jsonl", ".ndjson")
_TEXT = (".txt", ".text", ".md", ".rst", "")


def check_data_file(path: Path, key: str) -> None:
    if not path.is_file():
        what = "is a folder" if path.is_dir() else "does not exist"
        raise InputError(f"{key} must name a text or JSON Lines file, but {path} {what}")
    if path.suffix.lower() not in _JSON_LINES + _TEXT:
        raise InputError(
            f"{key} names {path}, a kind of file that this version cannot read; "
            "give plain text (.txt) or JSON Lines (.jsonl)"
        )


def read_documents(path: Path) -> Iterator[str]:
    """A text file is one document. In JSON Lines each line's "text" is one."""
    if path.suffix.lower() in _TEXT:
        yield "".join(_lines(path))
        return
    for number, line in enumerate(_lines(path), start=1):
        if line.strip():
            yield _text_of(line, f"{path}, line {number}")


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as raw:
            is_utf16 = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        encoding = "utf-16" if is_utf16 else "utf-8-sig"
        # Decoding runs ahead of the lines, so bad bytes are kept until their line's turn.
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(file, start=1):
                if "\0" in line or not _is_unicode(line):
                    raise InputError(f"{path}, line {number} is not UTF-8 text; save it as UTF-8")
                yield line
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not valid UTF-16; save it as UTF-8") from error


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _text_of(line: str, place: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{place} is not JSON ({getattr(error, 'msg', error)}); "
            'each line must be one object, such as {"text": "..."}'
        ) from error
    if not isinstance(record, dict) or "text" not in record:
        found = f"the keys {list(record)}" if isinstance(record, dict) else type(record).__name__
        raise InputError(f'{place} must be an object with the key "text", got {found}')
    text = record["text"]
    if not isinstance(text, str) or not _is_unicode(text):
        raise InputError(f'{place}: "text" must be a string of valid Unicode, got {text!r:.60}')
    return text
