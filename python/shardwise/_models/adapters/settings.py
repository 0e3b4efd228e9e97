"""A recipe's `model.lora`."""

from typing import Annotated

from pydantic import Field

from shardwise._utils.schema import Amount, Count, Section


class Lora(Section):
    rank: Annotated[Count, Field(le=2**14)] = 8
    alpha: Count | None = None
    dropout: Annotated[Amount, Field(lt=1)] = 0.0
    targets: Annotated[list[str], Field(min_length=1)] | None = None
