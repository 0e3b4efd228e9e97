"""The records of a file or of a dataset on the hub, one at a time."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from shardwise._data import csv_files, json_files, text_files
from shardwise._data.columns import Columns
from shardwise._data.files import DataSource, kind_of

Records = Iterator[tuple[str, Any]]  # Each record comes with its location.


class TextFile(NamedTuple):
    """The one record of such a file, which may be too long to hold in memory."""

    blocks: Iterator[str]


def of(
    origin: DataSource, encoding: str, columns: Columns, advance: Callable[[int], object]
) -> Records:
    """Yields all the records of `origin`, and calls `advance` with each count of bytes read.

    A dataset on the hub has no size in bytes, so there it counts records.
    """
    if not origin.files:
        from shardwise._data import arrow_files

        rows = arrow_files.rows_on_hub(str(origin.path), origin.split, columns, advance)
        yield from _numbered(origin.path, rows)
    for file in origin.files:
        yield from _in_file(file, encoding, columns, advance)


def _in_file(
    path: Path, encoding: str, columns: Columns, advance: Callable[[int], object]
) -> Records:
    kind = kind_of(path)
    if kind in ("parquet", "arrow"):
        from shardwise._data import arrow_files

        return _numbered(path, arrow_files.rows_in_file(path, columns, advance))
    text = text_files.read(path, encoding, advance, by_line=kind == "csv")
    if kind == "csv":
        return csv_files.rows_of(path, text, columns)
    if kind == "json":
        return _unwrapped(json_files.values_of(path, text), columns)
    return iter([(str(path), TextFile(text))])


def _numbered(name: object, rows: Iterable[Any]) -> Records:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, start=1))


def _unwrapped(values: Records, columns: Columns) -> Records:
    """Takes the records out of {"data": [...]}."""
    for location, value in values:
        items = value.values() if isinstance(value, dict) else ()
        lists = [one for one in items if isinstance(one, list)]
        first = lists[0][0] if len(lists) == 1 and lists[0] else None
        inner = set(map(columns.name_of, first)) if isinstance(first, dict) else set()
        # A list under a name of ours holds messages, unless its items are chats themselves.
        if inner & {"messages", "conversations"} or (
            isinstance(first, dict)
            and any(map(columns.has_content, first))
            and not any(map(columns.is_read, value))
        ):
            yield from _numbered(location, lists[0])
        else:
            yield location, value
