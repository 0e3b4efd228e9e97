"""Keeps weight decay off a model's norms and biases."""

from collections.abc import Collection
from typing import Any

from torch import nn

from shardwise._models.structure import describe
from shardwise._nn.missing import as_unsplit

NO_DECAY = "no decay"  # This is the `name` of their group, by which a resumed run knows them.


def norms_and_biases(model: nn.Module) -> set[str]:
    with as_unsplit(model):
        found = describe(model)
        names = set()
        for name, parameter in model.named_parameters():
            path, _, leaf = name.rpartition(".")
            # The description leaves out norms with a second input, such as Mamba's gated ones.
            is_gated_norm = "Norm" in found.classes.get(path, "") and parameter.dim() == 1
            if path in found.norms or is_gated_norm or "bias" in leaf.lower():
                names.add(name)
    return names


def decay_groups(
    named: list[tuple[str, nn.Parameter]], no_decay: Collection[str], present: set[nn.Parameter]
) -> list[dict[str, Any]]:
    """Groups the parameters of a whole model, so that all stages have the same groups."""
    groups: list[dict[str, Any]] = [{"params": [pair for pair in named if pair[0] not in no_decay]}]
    if spared := [pair for pair in named if pair[0] in no_decay]:
        groups.append({"params": spared, "weight_decay": 0.0, "name": NO_DECAY})
    return [only(present, group) for group in groups]


def only(present: set[nn.Parameter], group: dict[str, Any]) -> dict[str, Any]:
    """The part of a group of named parameters that this stage has, which may be empty."""
    named = [pair for pair in group["params"] if pair[1] in present]
    return group | {"params": named, "param_names": [name for name, _ in named]}
