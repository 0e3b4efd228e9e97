"""The recipe: its keys, defaults and limits."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from shardwise._data.files import Origins, origins_of
from shardwise._data.settings import Data, entries_of
from shardwise._models.adapters.settings import Lora
from shardwise._parallelize import settings
from shardwise._train.output import is_written_by_run
from shardwise._utils.schema import Amount, Count, Natural, Section, as_number

_MOST_TOKENS_A_STEP = 2**28  # Every rank holds a step's rows.


_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_unaliased = BeforeValidator(lambda name: _DTYPE_ALIASES.get(str(name), name))


def _steps_or_fraction(number: float) -> int | float:
    if number > 1 and not number.is_integer():
        raise ValueError("Input should be a whole number of steps, or a fraction below 1")
    return int(number) if number.is_integer() else number


def _two_numbers(given: Any) -> Any:
    if not (isinstance(given, list | tuple) and len(given) == 2):
        raise ValueError("Input should be a list of two numbers, such as [0.9, 0.95]")
    return given


def _as_list(given: Any) -> Any:
    if given is None:
        return []
    return [given] if isinstance(given, str) and given != "auto" else given


def _typed(given: Any) -> Any:
    """A recipe's values come as text, and no schema here says what these should be."""
    if isinstance(given, dict):
        return {key: _typed(value) for key, value in given.items()} or None
    if isinstance(given, list):
        return list(map(_typed, given))
    if isinstance(given, str) and given.lower() in _FLAGS:
        return _FLAGS[given.lower()]
    return as_number(given)


def _blocks_or_flag(given: Any) -> Any:
    value = _typed(given)
    if value == "auto" or (isinstance(value, int) and value >= 0):
        return value
    raise ValueError("Input should be true, false, auto or a number of blocks")


Name = Annotated[str, Field(min_length=1)]
Duration = Annotated[Amount, Field(le=10**12), AfterValidator(_steps_or_fraction)]
Beta = Annotated[Amount, Field(lt=1)]


class Model(Section):
    name: Name
    revision: Name | None = None
    trust_remote_code: bool = False
    init: Literal["pretrained", "random"] = "pretrained"
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], _unaliased] = "auto"
    lora: Lora | None = None
    quantize: Literal["int8", "nf4"] | None = None
    compile: bool | Literal["auto"] = "auto"
    chat_template: Path | None = None
    freeze: Annotated[list[Name] | Literal["auto"], BeforeValidator(_as_list)] = "auto"
    processor: Annotated[dict[str, Any] | None, BeforeValidator(_typed)] = None


class Train(Section):
    epochs: Annotated[Amount, Field(gt=0, le=10**6)] | None = 1.0  # None if `steps` is given.
    steps: Annotated[Count, Field(le=10**12)] | None = None
    global_batch: Annotated[Count, Field(le=2**16)] = 8
    micro_batch: Count | Literal["auto"] = "auto"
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
    lr: Amount | Literal["auto"] = "auto"
    weight_decay: Amount = 0.01
    betas: Annotated[tuple[Beta, Beta], BeforeValidator(_two_numbers)] = (0.9, 0.999)
    eps: Annotated[Amount, Field(gt=0)] = 1e-8
    schedule: Literal["constant", "cosine", "linear", "wsd"] = "constant"
    warmup: Duration = 0
    decay: Duration = 0.2
    min_lr: Amount = 0.0

    def problem_with_rates(self, lr: float) -> str | None:
        if self.min_lr <= lr:
            return None
        return f"optimizer.min_lr ({self.min_lr}) is above optimizer.lr ({lr}); lower it"


class Parallel(settings.Parallel):
    replicate: Count | Literal["auto"] = 1  # type: ignore[assignment]  # `on_hosts` settles it.
    auto: bool = False  # Whether the planner chooses the keys that are not given.


class Memory(Section):
    recompute: Annotated[bool | int | Literal["auto"], PlainValidator(_blocks_or_flag)] = "auto"
    activation_budget: settings.Size | None = None
    limit: Annotated[settings.Size, Field(gt=0)] | None = None


class Checkpoint(Section):
    every: Count | None = 100
    keep: Count = 2


class Export(Section):
    dtype: Annotated[Literal["float32", "bfloat16", "float16"], _unaliased] = "float32"
    which: Literal["last", "best"] = "last"


class Recipe(Section):
    model: Model
    data: Data
    train: Train = Train()
    optimizer: Optimizer = Optimizer()
    parallel: Parallel = Parallel()
    memory: Memory = Memory()
    checkpoint: Checkpoint = Checkpoint()
    export: Export = Export()
    output: Path

    @model_validator(mode="after")
    def _check_evaluation(self) -> Self:
        if self.data.eval_path is not None and self.data.eval_fraction is not None:
            raise ValueError("it takes data.eval_path or data.eval_fraction, not both; remove one")
        needs = {
            "train.eval_every": self.train.eval_every,
            "export.which: best": self.export.which == "best",
        }
        for key, is_set in needs.items():
            if is_set and not self.data.has_evaluation:
                raise ValueError(f"{key} needs data.eval_path or data.eval_fraction")
        if any(entry.weight for entry in entries_of(self.data.eval_path)):
            raise ValueError(
                "data.eval_path takes no weight, since each record counts once; remove it"
            )
        return self

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        model = self.model
        if model.init == "random" and (model.lora or model.quantize):
            key = "model.lora" if model.lora else "model.quantize"
            raise ValueError(f"{key} freezes the weights, but model.init is random; remove one")
        if model.revision is not None and Path(model.name).is_absolute():
            raise ValueError(
                f"model.revision is for the hub, and {model.name} is a folder; remove it"
            )
        return self

    @model_validator(mode="after")
    def _check_rates(self) -> Self:
        lr = self.optimizer.lr
        if lr != "auto" and (problem := self.optimizer.problem_with_rates(lr)):
            raise ValueError(problem)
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

    def on_hosts(self, hosts: int) -> Self:
        """`parallel.replicate: auto` is one replica for each host, however many are left."""
        is_auto = self.parallel.replicate == "auto"
        return self.with_values({"parallel.replicate": hosts}) if is_auto else self

    def origins(self) -> Origins:
        """Where the records for training and for evaluation are."""
        return origins_of(self.data, self.is_written_by_run)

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
