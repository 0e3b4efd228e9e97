"""What things are called in a checkpoint, whatever has been wrapped around the model."""

import json
import re
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise._compat import CHECKPOINTED, COMPILED, child_table


def check_arguments(model: object, optimizer: object) -> None:
    for name, given, kind in (("model", model, nn.Module), ("optimizer", optimizer, Optimizer)):
        if not isinstance(given, kind | None):
            raise TypeError(
                f"{name} must be a torch {kind.__name__}, got a {type(given).__name__}; other "
                "state goes in `extra`"
            )


def unwrapped(model: nn.Module) -> nn.Module:
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    inner = child_table(model).get(COMPILED)
    return model if inner is None else unwrapped(inner)


def plain_name(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in (COMPILED, CHECKPOINTED))


def parameter_names(model: nn.Module | None, optimizer: Optimizer) -> list[list[str]]:
    """Returns each group's names. A parameter that nothing has named goes by its position."""
    named = () if model is None else unwrapped(model).named_parameters()
    known: dict[torch.Tensor, str] = {parameter: plain_name(name) for name, parameter in named}
    groups = []
    for number, group in enumerate(optimizer.param_groups):
        others = group.get("param_names") or [f"{number}:{i}" for i in range(len(group["params"]))]
        pairs = zip(group["params"], map(plain_name, others), strict=True)
        groups.append([known.get(*pair) for pair in pairs])
    names = [name for group in groups for name in group]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"the optimizer has two parameters named {twice}; pass their model too")
    return groups


def are_positions(groups: list[list[str]]) -> bool:
    return all(re.fullmatch(r"\d+:\d+", name) for group in groups for name in group)


def group_kinds(optimizer: Optimizer) -> list[str]:
    """Ours and torch's optimizers of one name take each other's state."""
    if chained := getattr(optimizer, "_chained", None):
        return [kind for one in chained for kind in group_kinds(one)]
    return [type(optimizer).__name__] * len(optimizer.param_groups)


def transformers_description(model: Any) -> dict[str, str] | None:
    """What it takes to build a Hugging Face model again, as JSON texts."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not hasattr(getattr(base, "config", None), "to_json_string"):
        return None
    # Sharding makes a subclass, whose name transformers would not know.
    kind = next(k for k in type(base).__mro__ if not k.__module__.startswith("torch.distributed"))
    description = {"class": kind.__name__, "config": base.config.to_json_string(False)}
    if getattr(base, "generation_config", None) is not None:
        description["generation_config"] = base.generation_config.to_json_string()
    if adapter := getattr(model, "peft_config", {}).get("default"):
        description["adapter_config"] = json.dumps(adapter.to_dict(), default=sorted)
    return description
