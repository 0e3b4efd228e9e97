"""The types of a record's values. A table's cell holds a list or an object as text."""

import ast
import json
import re
import warnings
from typing import Any, TypeVar

from shardwise._data.errors import RecordError
from shardwise._data.text_files import LONGEST_RECORD

_LONGEST_LITERAL = 1 << 20  # Python's parser takes some hundred times its input in memory.
# numpy prints no commas between numbers or objects. The first group skips what is within quotes.
_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?<=[\d}])\s++(?=[-\d{])""")
_Container = TypeVar("_Container", list[Any], dict[str, Any])


def as_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        fix = "; save the column as text" if isinstance(value, int | float) else ""
        raise RecordError(f'"{name}" must be a string, got {value!r:.60}{fix}')
    if len(value) > LONGEST_RECORD:
        raise RecordError(f'"{name}" has more than {LONGEST_RECORD:,} characters; split it')
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise RecordError(f'"{name}" has half a character, {value[error.start]!a}') from None
    return value


def as_container(value: Any, kind: type[_Container], name: str, example: str) -> _Container:
    expected = f'"{name}" must be {"a list" if kind is list else "an object"} such as {example}'
    try:
        value = _parsed(value) if isinstance(value, str) else value
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise RecordError(f"{expected}, in JSON, got {value!r:.60}") from None
    if not isinstance(value, kind):
        raise RecordError(f"{expected}, got {value!r:.60}")
    return value


def _parsed(cell: str) -> Any:
    """Reads JSON, or a Python literal, which is what pandas and `datasets` write of a list."""
    try:
        return json.loads(cell)
    except ValueError:
        if len(cell) > _LONGEST_LITERAL:
            raise
    with warnings.catch_warnings(action="ignore"):
        return json.loads(
            json.dumps(ast.literal_eval(_GAP.sub(lambda found: found[1] or ",", cell.strip())))
        )
