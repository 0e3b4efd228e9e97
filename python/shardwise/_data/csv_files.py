"""CSV and TSV as spreadsheets save them. Every cell is text."""

import csv
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from shardwise._data.column_advice import advice_on
from shardwise._data.columns import Columns
from shardwise._data.text_files import LONGEST_RECORD, too_long
from shardwise.errors import InputError

_HEADER_WITHIN = 20  # Lines.
_LONGEST_NAME = 40
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str


def rows_of(
    path: Path, lines: Iterator[str], columns: Columns
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields each row with its location."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
    # Files that were joined have byte-order marks inside.
    lines, top = itertools.tee(line.removeprefix("\ufeff") for line in lines)
    header_line, header, delimiter = _find_header(path, top, columns)
    del top  # While it exists, `tee` keeps every line in memory.
    rows = csv.reader(
        itertools.islice(lines, header_line, None),
        delimiter=delimiter,
        skipinitialspace=any(name.startswith(" ") for name in header[1:]),
        strict=True,
    )
    width = _width_of(header)
    while True:
        location = f"{path}, line {header_line + rows.line_num + 1}"
        try:
            cells = next(rows, None)
        except csv.Error as error:
            raise InputError(
                f"{location} has a quote that is out of place or not closed, or too long a cell "
                f'({error}); put the cell in quotes, and write each " within it as ""'
            ) from None
        if cells is None:
            return
        if not "".join(cells).strip() or cells == header:
            continue
        if len(cells) < width or "".join(cells[width:]).strip():
            raise InputError(
                f"{location} has {len(cells)} cell(s), but the header has {width}; put cells with "
                f"{delimiter!r} or line breaks in quotes, and remove notes from below the table"
            )
        if sum(map(len, cells)) > LONGEST_RECORD:
            raise too_long(location)
        row = dict(zip(header, cells, strict=False))
        _check_has_answer(location, {columns.name_of(name): row[name].strip() for name in row})
        yield location, row


def _check_has_answer(location: str, cells: dict[str | None, str]) -> None:
    """Refuses an empty answer, which is usually a gap or a row of totals."""
    answers = ("completion", "output", "text", "messages", "conversations")
    for question, answer in (("prompt", "completion"), ("instruction", "output")):
        if cells.get(question) and answer in cells and not any(map(cells.get, answers)):
            raise InputError(
                f"{location} has the {question} {cells[question]!r:.60} and no {answer}; remove "
                "the row, or fill the cell"
                + ". For an empty answer, write the tokenizer's end-of-text token"
                * (answer == "completion")
            )


def _width_of(cells: list[str]) -> int:
    return max(index for index, cell in enumerate(cells) if cell.strip()) + 1


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:100_000]], delimiter=delimiter))


def _as_header(columns: Columns, number: int, line: str) -> _Header | None:
    readings = [(_split(line, d), d) for d in _DELIMITERS]
    named = [(cells, d) for cells, d in readings if any(map(columns.has_content, cells))]
    if not named:
        return None
    names, delimiter = max(named, key=lambda reading: len(reading[0]))
    return _Header(number, names, delimiter if len(names) > 1 else _NO_DELIMITER)


def _no_header(path: Path, top: list[tuple[int, str]], columns: Columns) -> InputError:
    """Takes the first line with several cells for the header, as a title has only one."""
    problem = f"{path} has no header that can be read in its first {_HEADER_WITHIN} lines"
    if not top:
        return InputError(f"{problem}; it is empty")

    def cells_in(line: str, delimiter: str) -> list[str]:
        return [cell.strip() for cell in _split(line, delimiter)]

    readings = [(n, d, cells_in(line, d)) for n, (_, line) in enumerate(top) for d in _DELIMITERS]
    # Prose has commas too, but a column's name is short.
    tables = [
        (index, delimiter, cells)
        for index, delimiter, cells in readings
        if sum(map(bool, cells)) > 1 and max(map(len, cells)) <= _LONGEST_NAME
    ]
    index, delimiter, names = min(
        tables or readings[:1], key=lambda reading: (reading[0], -len(reading[2]))
    )
    below = cells_in(top[index + 1][1], delimiter) if index + 1 < len(top) else []
    row = dict(zip(names, itertools.chain(below, itertools.repeat("")), strict=False))
    return InputError(f"{problem}; line {top[index][0]} has {advice_on(row, columns)}")


def _find_header(path: Path, lines: Iterator[str], columns: Columns) -> _Header:
    """Finds the first line that names a column. The lines above it are a title."""
    filled = ((number, line) for number, line in enumerate(lines, start=1) if line.strip())
    top = list(itertools.islice(filled, _HEADER_WITHIN))
    as_header = functools.partial(_as_header, columns)
    header = next(filter(None, itertools.starmap(as_header, top)), None)
    if header is None:
        raise _no_header(path, top, columns)
    below = (pair for pair in top if pair[0] > header.line)
    whole_rows = itertools.takewhile(lambda pair: pair[1].count('"') % 2 == 0, below)
    is_like_a_title = any(": " in f"{name} " for name in header.names)
    for rival in filter(None, itertools.starmap(as_header, whole_rows)):
        is_wider = _width_of(rival.names) > _width_of(header.names)
        if is_wider or (is_like_a_title and rival.names != header.names):
            raise InputError(
                f"{path}, line {header.line} and line {rival.line} both look like the header; "
                "remove the title, or the columns' names from it"
            )
    for name in filter(columns.name_of, header.names):
        if header.names.count(name) > 1:
            raise InputError(f"{path}, line {header.line} has two columns {name!r}; rename one")
    return header
