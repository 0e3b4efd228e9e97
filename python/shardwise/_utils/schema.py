"""What the sections of a recipe are built from. Needs the `train` extra."""

import contextlib
from functools import partial
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def as_number(value: Any) -> object:
    """Parses text as a Python number, so that `1.0e+3` can be a count too."""
    for parse in (partial(int, base=0), float) if isinstance(value, str) else ():
        with contextlib.suppress(ValueError):
            return parse(value)
    return value


Count = Annotated[int, BeforeValidator(as_number), Field(ge=1)]
Natural = Annotated[int, BeforeValidator(as_number), Field(ge=0, lt=2**63)]
Amount = Annotated[float, BeforeValidator(as_number), Field(ge=0, allow_inf_nan=False)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
