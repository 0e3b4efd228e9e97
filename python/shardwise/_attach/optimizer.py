"""A trainer's optimizer on a sharded model."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise._dtensor.tensor import DTensor
from shardwise._optim.adamw import AdamW


def fastest_form(kind: Any, model: nn.Module) -> Any:
    """Ours would give narrow weights an fp32 copy, which is another algorithm and more memory."""
    is_wide = all(one.itemsize >= 4 for one in model.parameters() if one.requires_grad)
    return AdamW if kind is torch.optim.AdamW and is_wide else kind


def move_to_shards(optimizer: Optimizer, names: dict[nn.Parameter, str], model: nn.Module) -> None:
    """Gives an optimizer that was made before sharding the parameters that have the same names."""
    state = optimizer.state_dict()
    for group in optimizer.param_groups:
        group["params"] = [
            model.get_parameter(names[one]) if one in names else one for one in group["params"]
        ]
    load_whole(optimizer, state)


def load_whole(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Loads a state dict of whole tensors, of which each rank copies only its own part."""
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    parameters = [one for group in optimizer.param_groups for one in group["params"]]
    # The optimizer itself reports a state dict of another length.
    owners = dict(zip(keys, parameters, strict=False))
    state = {
        key: {name: _placed_like(owners.get(key), value) for name, value in values.items()}
        for key, values in saved["state"].items()
    }
    optimizer.load_state_dict(saved | {"state": state})


def _placed_like(parameter: torch.Tensor | None, value: object) -> object:
    if not isinstance(value, torch.Tensor):
        return value
    if isinstance(parameter, DTensor) and value.shape == parameter.shape and value.dim() > 0:
        return torch.empty_like(parameter, dtype=value.dtype).copy_(value.to(parameter.device))
    return value.clone()  # The value may be mapped from a file that rotation will remove.
