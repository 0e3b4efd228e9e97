"""A recipe's `data` section."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Discriminator, Field, Tag

from shardwise._data import columns
from shardwise._utils.schema import Amount, Count, Section

Length = Annotated[Count, Field(ge=2, le=2**24)]
Overlong = Literal["refuse", "drop", "truncate"]


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("Input should be an encoding such as utf-8 or cp1252") from None
    return name


def _known_columns(mapping: dict[str, str | None]) -> dict[str, str | None]:
    if any(name not in columns.READ and key is not None for name, key in mapping.items()):
        raise ValueError(f"Input should give the file's name for {' or '.join(columns.READ)}")
    return mapping


ColumnNames = Annotated[dict[str, str | None], AfterValidator(_known_columns)]


class Entry(Section):
    """An item of a list of sources."""

    path: Path  # A relative path is a name on the hub.
    weight: Annotated[Amount, Field(gt=0)] | None = None
    columns: ColumnNames | None = None  # These replace `data.columns`.


Sources = Annotated[
    Annotated[Path, Tag("one")] | Annotated[list[Entry], Field(min_length=1), Tag("several")],
    Discriminator(lambda given: "several" if isinstance(given, list) else "one"),
]


def entries_of(sources: Sources | None) -> list[Entry]:
    return [Entry(path=sources)] if isinstance(sources, Path) else sources or []


class Data(Section):
    path: Sources
    eval_path: Sources | None = None
    eval_fraction: Annotated[Amount, Field(gt=0, lt=1)] | None = None
    limit: Annotated[Count, Field(le=10**15)] | None = None
    seq_len: Length | Literal["auto"] = "auto"
    max_len: Length | Literal["auto"] = "auto"
    overlong: Overlong = "refuse"
    columns: ColumnNames | None = None
    special_tokens: list[str] = Field(default=[])
    encoding: Annotated[str, AfterValidator(_known_encoding)] = "utf-8"

    @property
    def has_evaluation(self) -> bool:
        return self.eval_path is not None or self.eval_fraction is not None
