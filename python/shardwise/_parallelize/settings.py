"""A recipe's `parallel` section. Needs the `train` extra."""

import itertools
import math
from typing import Annotated, Literal

from pydantic import AfterValidator

from shardwise import _C
from shardwise._utils.schema import Count, Section
from shardwise.errors import InputError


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
    expert: Count = 1  # Among the ranks of `replicate` and `shard`.
    pipeline: Count = 1
    schedule: Annotated[str, AfterValidator(_known_schedule)] = "1f1b"
    sequence: bool = False
    pooled: bool = True  # Where it is possible.

    def sizes(self, ranks: int) -> dict[str, int]:
        """The mesh for a job of `ranks`. The last dimension talks most, and has neighbours."""
        others = self.pipeline * self.replicate * self.context * self.tensor
        shard = max(ranks // others, 1) if self.shard == "auto" else self.shard
        sizes = {
            "pipeline": self.pipeline,
            "replicate": self.replicate,
            "shard": shard,
            "context": self.context,
            "tensor": self.tensor,
        }
        if others * shard != ranks:
            factors = " times ".join(f"parallel.{key} ({getattr(self, key)})" for key in sizes)
            raise InputError(
                f"{factors} must equal the number of ranks ({ranks}); pass --nproc "
                f"{others * shard}, or choose {_choices(sizes, ranks)}"
            )
        if (batches := self.replicate * shard) % self.expert != 0:
            fitting = (str(size) for size in range(1, batches + 1) if batches % size == 0)
            per_batch = self.pipeline * self.context * self.tensor
            raise InputError(
                f"parallel.expert ({self.expert}) must divide the {batches} rank(s) of "
                f"parallel.replicate times parallel.shard; choose {' or '.join(fitting)}, or pass "
                f"--nproc {per_batch * math.lcm(self.replicate, self.expert)}"
            )
        return sizes


def _choices(wanted: dict[str, int], ranks: int) -> str:
    """The layouts of `ranks` that use no other kinds than `wanted` does, nearest first."""
    keys = [key for key, size in wanted.items() if size > 1 or key == "shard"]
    divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
    fitting = [
        dict(zip(keys, sizes, strict=True))
        for sizes in itertools.product(divisors, repeat=len(keys))
        if math.prod(sizes) == ranks
    ]
    fitting.sort(key=lambda sizes: sum(abs(math.log(sizes[key] / wanted[key])) for key in keys))
    texts = (", ".join(f"{key}: {size}" for key, size in sizes.items()) for sizes in fitting[:6])
    return " or ".join(f"{{{text}}}" for text in texts)
