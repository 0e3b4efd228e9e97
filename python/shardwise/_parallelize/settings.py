"""A recipe's `parallel` and `memory` sections. Needs the `train` extra."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator

from shardwise import _C
from shardwise._utils.schema import Count, Section
from shardwise._utils.sizes import parse_size
from shardwise.errors import InputError

Size = Annotated[int, BeforeValidator(lambda size: parse_size(str(size)))]


def _known_schedule(name: str) -> str:
    try:
        return _C.schedule_named(name)
    except ValueError:
        raise ValueError("Input should be gpipe, 1f1b, interleaved or zbv") from None


class Parallel(Section):
    replicate: Count = 1
    shard: Count | Literal["auto"] = "auto"
    context: Count = 1
    tensor: Count = 1
    expert: Count = 1  # Experts are spread among the ranks of `replicate` and `shard`.
    pipeline: Count = 1
    schedule: Annotated[str, AfterValidator(_known_schedule)] = "1f1b"
    sequence: bool = False
    pooled: bool = True  # Weights are pooled only where the ranks share memory.

    def sizes(self, ranks: int) -> dict[str, int]:
        """Returns the size of each dimension of the mesh, for a job of `ranks`."""
        try:
            return _C.mesh_sizes(self, ranks)
        except ValueError as error:
            raise InputError(str(error)) from None


class Memory(Section):
    recompute: bool = False
    activation_budget: Size | None = None
