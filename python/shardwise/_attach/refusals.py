"""What cannot work with `attach`, and is refused by name before anything is changed."""

import inspect
from collections.abc import Iterator
from typing import Any

import transformers
from packaging.version import Version
from torch import nn

from shardwise._attach.models import is_laid_out, models_of
from shardwise._attach.settings import Settings
from shardwise._compat import TRAINER_LOOP
from shardwise._dtensor.tensor import is_dtensor
from shardwise._models.structure import describe
from shardwise._parallelize.layout import check_model
from shardwise.errors import InputError

OLDEST_TRANSFORMERS = Version("5.23")
TRIED_OF_TRL = (
    "SFTTrainer",
    "DPOTrainer",
    "KTOTrainer",
    "RewardTrainer",
    "GRPOTrainer",
    "RLOOTrainer",
)
# The others run kernels of their own on plain tensors, or update the weights within backward.
OPTIMIZERS = "adamw_torch", "adamw_torch_fused", "adafactor", "adagrad", "rmsprop", "sgd"

_CONFLICTS = {
    "deepspeed": "shards the model too",
    "fsdp": "shards the model too",
    "parallelism_config": "lays the model out too, as the keywords of attach do",
    "use_liger_kernel": "replaces the same layers as the fused kernels",
    "activation_offloading": "does what the keyword activation_budget does",
}
_IN_ACCELERATE = {"deepspeed": "deepspeed_plugin", "fsdp": "fsdp_plugin"}
_NEED_ONE_RANK = {
    "auto_find_batch_size": "would restart only the ranks that run out of memory",
    "enable_jit_checkpoint": "lets each rank save when its own signal comes, out of step",
    "use_vllm": "copies the weights to vLLM, and would copy shards",
    "use_transformers_continuous_batching": "runs the model on a thread, out of step with others",
}


def check(trainer: Any, settings: Settings, ranks: int) -> None:
    problems = [
        *_problems_with_class(trainer),
        *_problems_with_arguments(trainer),
        *(_problems_on_several_ranks(trainer) if ranks > 1 else ()),
        *_problems_with_layout(trainer, settings),
        *_problems_with_models(models_of(trainer)),
    ]
    if problems:
        raise InputError("\n  ".join(["attach cannot work with this trainer:", *problems]))
    settings.sizes(ranks)
    check_model(trainer.model, describe(trainer.model), settings, settings.recompute)


def _problems_with_class(trainer: Any) -> Iterator[str]:
    if Version(transformers.__version__) < OLDEST_TRANSFORMERS:
        yield f"transformers is {transformers.__version__}; install {OLDEST_TRANSFORMERS} or later"
    kinds = type(trainer).__mro__
    of_trl = [kind.__name__ for kind in kinds if kind.__module__.partition(".")[0] == "trl"]
    if of_trl and of_trl[0] not in TRIED_OF_TRL:
        yield (
            f"TRL's {of_trl[0]} has not been tried, and may use its models in ways that bypass "
            f"the sharding; those that work are {', '.join(TRIED_OF_TRL)}"
        )
    for kind in kinds[: kinds.index(transformers.Trainer)]:
        for name in TRAINER_LOOP & vars(kind).keys():
            used = set(inspect.unwrap(vars(kind)[name]).__code__.co_names)
            if name not in used or used.isdisjoint(["super", *(one.__name__ for one in kinds)]):
                yield (
                    f"{kind.__name__} replaces Trainer.{name}, and so bypasses the hooks of "
                    f"attach; have it call super().{name}, or use sw.fully_shard in its own loop"
                )


def _problems_with_arguments(trainer: Any) -> Iterator[str]:
    args, state = trainer.args, trainer.accelerator.state
    for name, reason in _CONFLICTS.items():
        if getattr(args, name, None):
            yield f"the argument {name} {reason}; leave it out"
        elif getattr(state, _IN_ACCELERATE.get(name, name), None):
            yield f"{name} in accelerate's configuration {reason}; launch without it"
    if trainer.state.global_step > 0:
        yield f"it has trained {trainer.state.global_step} steps already; attach before train()"
    if args.n_gpu > 1:
        yield (
            f"one process sees {args.n_gpu} GPUs, and would use nn.DataParallel; start it with "
            f"torchrun --nproc-per-node {args.n_gpu}"
        )


def _problems_on_several_ranks(trainer: Any) -> Iterator[str]:
    args = trainer.args
    for name, reason in _NEED_ONE_RANK.items():
        if getattr(args, name, None):
            yield f"the argument {name} {reason}; leave it out"
    is_named = trainer.optimizer is None and trainer.optimizer_cls_and_kwargs is None
    if is_named and args.optim not in OPTIMIZERS:
        yield f"optim={args.optim.value!r} cannot update shards; use one of {', '.join(OPTIMIZERS)}"
    for model in models_of(trainer):
        if method := getattr(model, "quantization_method", None):
            yield (
                f"the {type(model).__name__} has a quantization_config "
                f"({getattr(method, 'value', method)}), whose weights cannot be sharded; load it "
                "without one, or use `shardwise train` with model.quantize"
            )


def _problems_with_layout(trainer: Any, settings: Settings) -> Iterator[str]:
    for key in ("pipeline", "context"):
        if (size := getattr(settings, key)) > 1:
            yield (
                f"{key}={size} splits a batch's forward in a way that the Trainer's loop cannot "
                "run; use shard or tensor, or `shardwise train`"
            )
    args = trainer.args
    counts_ranks = {
        f"{type(trainer).__name__}'s rewards": hasattr(trainer, "reward_funcs"),
        "eval_use_gather_object": args.eval_use_gather_object,
        "train_sampling_strategy='batch_rebalance'": (
            args.train_sampling_strategy == "batch_rebalance"
        ),
        "dispatch_batches": trainer.accelerator.dispatch_batches,
    }
    for name, is_set in counts_ranks.items():
        if is_set and settings.tensor > 1:
            yield (
                f"{name} would take the ranks of tensor={settings.tensor} to have different "
                "batches; use shard instead"
            )


def _problems_with_models(models: list[nn.Module]) -> Iterator[str]:
    trained = set(models[0].parameters())
    for model in models:
        name = type(model).__name__
        if any(map(is_dtensor, model.parameters())) and not any(map(is_laid_out, model.modules())):
            yield f"the {name} is sharded already; call sw.undo on it first"
        if len(devices := set(getattr(model, "hf_device_map", {}).values())) > 1:
            yield f"the {name} has a device_map over {len(devices)} devices; load it without one"
        if model is not models[0] and not trained.isdisjoint(model.parameters()):
            yield f"a frozen {name} shares weights with the trained model; pass a copy.deepcopy"
