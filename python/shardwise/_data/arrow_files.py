"""The rows of Arrow tables as the JSON that they were made from."""

import datetime
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

from shardwise._data.columns import PICTURES, Columns
from shardwise._data.files import kind_of
from shardwise._data.picture_files import MOST_BYTES
from shardwise._utils.input_errors import explained

_ROWS_AT_ONCE = 32


def rows_in_file(
    path: Path, columns: Columns, advance: Callable[[int], object]
) -> Iterator[dict[str, Any]]:
    with explained(f"cannot read {path}"), pa.OSFile(str(path)) as file:
        if kind_of(path) == "arrow":
            position = 0
            for batch in pa.ipc.open_stream(file):
                yield from _rows_of(batch)
                advance(file.tell() - position)
                position = file.tell()
            return
        table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        names = table.schema_arrow.names
        is_known = any(map(columns.has_content, names))
        wanted = list(filter(columns.name_of, names)) if is_known else None
        for batch in table.iter_batches(_ROWS_AT_ONCE, columns=wanted, use_threads=False):
            # Advice on a record that fits no form needs the names of the other columns too.
            unread = dict.fromkeys(names if wanted else (), "")
            yield from (unread | row for row in _rows_of(batch))
            advance(file.size() * len(batch) // table.metadata.num_rows)


def rows_on_hub(
    name: str, usual_split: str, columns: Columns, advance: Callable[[int], object]
) -> Iterator[dict[str, Any]]:
    repository, *details = name.split(":")
    split = details.pop() if details else usual_split
    with explained(f"'{name}' is no path here, and cannot be read as a dataset on the hub"):
        import datasets  # Nothing else needs it, so a host may do without.

        dataset = datasets.load_dataset(repository, *details, split=split, streaming=True)
        for table in dataset.with_format("arrow").iter(_ROWS_AT_ONCE):
            for row in _rows_of(table):
                keys = (key for key in row if columns.name_of(key) in PICTURES)
                yield row | {key: _with_contents(row[key], repository) for key in keys}
            advance(len(table))


def _with_contents(cell: Any, repository: str) -> Any:
    """Downloads a picture that is a file of the dataset's own repository, and no other."""
    if isinstance(cell, list):
        return [_with_contents(one, repository) for one in cell]
    own = rf"(zip://[^:*]+::)?hf://datasets/{re.escape(repository)}@\w+/(?!.*\.\./)[^:*]+"
    if isinstance(cell, dict) and cell.keys() == {"path"} and re.fullmatch(own, cell["path"]):
        with fsspec.open(cell["path"]) as file:
            return {"bytes": file.read(MOST_BYTES)}
    return cell


def _rows_of(table: Any) -> Iterator[dict[str, Any]]:
    types = {field.name: field.type for field in table.schema}
    for row in table.to_pylist():
        yield {name: _as_json(value, types[name]) for name, value in row.items()}


def _as_json(value: Any, kind: Any) -> Any:
    """Undoes what Arrow does to give all objects of a column one type."""
    if isinstance(value, str) and getattr(kind, "extension_name", "") == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict) and pa.types.is_struct(kind):
        given = ((key, item) for key, item in value.items() if item is not None)
        return {key: _as_json(item, kind.field(key).type) for key, item in given}
    if isinstance(value, list) and pa.types.is_map(kind):
        return {key: _as_json(item, kind.item_type) for key, item in value}
    if isinstance(value, list):
        return [_as_json(item, getattr(kind, "value_type", None)) for item in value]
    if isinstance(value, datetime.date):  # Arrow's reader of JSON makes these of strings.
        return value.isoformat().removesuffix("T00:00:00")
    return value
