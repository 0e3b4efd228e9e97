"""The recipe: its keys, defaults and limits."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from shardwise._train.problems import InputError


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


_DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16"}

Count = Annotated[int, BeforeValidator(_not_bool), Field(ge=1)]
Natural = Annotated[int, BeforeValidator(_not_bool), Field(ge=0, lt=2**63)]
Amount = Annotated[float, BeforeValidator(_not_bool), Field(ge=0, allow_inf_nan=False)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Model(Section):
    name: Annotated[str, Field(min_length=1)]
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16"],
        BeforeValidator(lambda name: _DTYPE_ALIASES.get(str(name), name)),
    ] = "auto"


class Data(Section):
    path: Path
    eval_path: Path | None = None
    seq_len: Annotated[Count, Field(ge=2)] = 128


class Train(Section):
    steps: Count = 20
    global_batch: Count = 8
    micro_batch: Count = 2
    seed: Natural = 0
    clip: Annotated[Amount, Field(gt=0)] | None = 1.0
    eval_every: Count | None = None


class Optimizer(Section):
    name: Literal["adamw", "muon"] = "adamw"
    lr: Amount = 1e-4
    weight_decay: Amount = 0.01
    warmup: Natural = 0
    schedule: Literal["constant", "cosine"] = "constant"


class Parallel(Section):
    replicate: Count = 1
    shard: Count | Literal["auto"] = "auto"
    pooled: bool = True  # Where it is possible.

    def mesh_shape(self, ranks: int) -> tuple[int, int]:
        """(replicate, shard) for a job of `ranks`."""
        shard = ranks // self.replicate if self.shard == "auto" else self.shard
        if self.replicate * shard != ranks:
            raise InputError(
                f"parallel.replicate ({self.replicate}) times parallel.shard ({self.shard}) must "
                f"equal the number of ranks ({ranks}); change them or --nproc"
            )
        return self.replicate, shard


class Memory(Section):
    recompute: bool = False


class Recipe(Section):
    model: Model
    data: Data
    train: Train = Train()
    optimizer: Optimizer = Optimizer()
    parallel: Parallel = Parallel()
    memory: Memory = Memory()
    output: Path

    @model_validator(mode="after")
    def _check_evaluation(self) -> Self:
        if self.train.eval_every is not None and self.data.eval_path is None:
            raise ValueError("train.eval_every needs data.eval_path")
        return self


# Keys of features that this version lacks, each with the feature and the value that leaves it off.
UNAVAILABLE: dict[str, tuple[str, Any]] = {
    "model.lora": ("LoRA", None),
    "parallel.tensor": ("tensor parallelism", 1),
    "parallel.context": ("context parallelism", 1),
    "parallel.pipeline": ("pipeline parallelism", 1),
    "parallel.schedule": ("pipeline parallelism", "1f1b"),
    "parallel.expert": ("expert parallelism", 1),
    "memory.activation_budget": ("activation offload", None),
    "checkpoint.every": ("checkpoints", None),
    "checkpoint.keep": ("checkpoints", None),
}
