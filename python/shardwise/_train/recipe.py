"""The recipe: its keys, defaults and limits."""

import itertools
import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from shardwise._data.files import Origin, origins_of
from shardwise._data.settings import Data
from shardwise._train.output import is_written_by_run
from shardwise._utils.schema import Amount, Count, Natural, Section
from shardwise._utils.sizes import parse_size
from shardwise.errors import InputError

_MOST_TOKENS_A_STEP = 2**28  # Every rank holds a step's rows.


def _known_schedule(name: str) -> str:
    from shardwise import _C

    try:
        return _C.schedule_named(name)
    except ValueError:
        raise ValueError("Input should be gpipe, 1f1b, interleaved or zbv") from None


_DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16"}

Size = Annotated[int, BeforeValidator(lambda size: parse_size(str(size)))]


class Lora(Section):
    rank: Annotated[Count, Field(le=2**14)] = 8
    alpha: Count | None = None
    dropout: Annotated[Amount, Field(lt=1)] = 0.0
    targets: Annotated[list[str], Field(min_length=1)] | None = None


class Model(Section):
    name: Annotated[str, Field(min_length=1)]
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16"],
        BeforeValidator(lambda name: _DTYPE_ALIASES.get(str(name), name)),
    ] = "auto"
    lora: Lora | None = None
    chat_template: Path | None = None


class Train(Section):
    epochs: Annotated[Amount, Field(gt=0, le=10**6)] | None = 1.0  # None if `steps` is given.
    steps: Annotated[Count, Field(le=10**12)] | None = None
    global_batch: Annotated[Count, Field(le=2**16)] = 8
    micro_batch: Count = 2
    seed: Natural = 0
    clip: Annotated[Amount, Field(gt=0)] | None = 1.0
    eval_every: Count | None = None
    balancing_loss: Amount | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_one_length(cls, given: dict[str, Any]) -> dict[str, Any]:
        values = {k: v for k, v in given.items() if v is not None or k not in ("epochs", "steps")}
        if "steps" in values and "epochs" in values:
            raise ValueError("takes train.epochs or train.steps, not both; remove one")
        return values | {"epochs": None} if "steps" in values else values


class Optimizer(Section):
    name: Literal["adamw", "muon"] = "adamw"
    lr: Amount = 1e-4
    weight_decay: Amount = 0.01
    warmup: Natural = 0
    schedule: Literal["constant", "cosine"] = "constant"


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


class Memory(Section):
    recompute: bool = False
    activation_budget: Size | None = None


class Checkpoint(Section):
    every: Count | None = 100
    keep: Count = 2


class Recipe(Section):
    model: Model
    data: Data
    train: Train = Train()
    optimizer: Optimizer = Optimizer()
    parallel: Parallel = Parallel()
    memory: Memory = Memory()
    checkpoint: Checkpoint = Checkpoint()
    output: Path

    @model_validator(mode="after")
    def _check_evaluation(self) -> Self:
        if self.train.eval_every is not None and self.data.eval_path is None:
            raise ValueError("train.eval_every needs data.eval_path")
        return self

    @model_validator(mode="after")
    def _check_step_size(self) -> Self:
        rows, length = self.train.global_batch, self.data.seq_len
        if length != "auto" and rows * length > _MOST_TOKENS_A_STEP:
            raise ValueError(
                f"train.global_batch ({rows}) times data.seq_len ({length}) must be at most "
                f"{_MOST_TOKENS_A_STEP:,}; lower one"
            )
        return self

    def origins(self) -> tuple[Origin, Origin | None]:
        """Where the records for training and for evaluation are."""
        return origins_of(self.data.path, self.data.eval_path, self.is_written_by_run)

    def is_written_by_run(self, file: Path) -> bool:
        return is_written_by_run(file, self.output)

    def with_values(self, values: dict[str, Any]) -> Self:
        """A copy with these values for keys such as `data.seq_len`. They are not checked."""
        sections: dict[str, Section] = {}
        for key, value in values.items():
            section, name = key.split(".")
            before = sections.get(section, getattr(self, section))
            sections[section] = before.model_copy(update={name: value})
        return self.model_copy(update=sections)
