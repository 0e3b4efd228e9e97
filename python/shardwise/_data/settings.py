"""A recipe's `data` section."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from shardwise._data import columns
from shardwise._utils.schema import Count, Section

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


class Data(Section):
    path: Path  # A relative path is a name on the hub.
    eval_path: Path | None = None
    seq_len: Length | Literal["auto"] = "auto"
    max_len: Length | Literal["auto"] = "auto"
    overlong: Overlong = "refuse"
    columns: Annotated[dict[str, str | None], AfterValidator(_known_columns)] | None = None
    special_tokens: list[str] = Field(default=[])
    encoding: Annotated[str, AfterValidator(_known_encoding)] = "utf-8"
