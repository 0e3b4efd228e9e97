"""Makes the optimizer that a recipe asks for."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwise._checkpoint.manifest_file import Group
from shardwise._nn.missing import as_unsplit
from shardwise._optim.adamw import AdamW
from shardwise._parallelize.muon import muon_with_adamw
from shardwise._parallelize.weight_decay import NO_DECAY, decay_groups, norms_and_biases
from shardwise._train import output
from shardwise._train.recipe import Recipe


def create_optimizer(model: nn.Module, recipe: Recipe, verbose: bool) -> torch.optim.Optimizer:
    """Each step sets the rate. A run that resumes keeps each weight in the group that it had."""
    settings, stored = recipe.optimizer, _stored_groups(recipe.output)
    adamw: dict[str, Any] = {"betas": settings.betas, "eps": settings.eps}
    no_decay = _names_in([one for one in stored if one["settings"].get("name") == NO_DECAY])
    if not stored:
        no_decay = norms_and_biases(model)
    if settings.name == "muon":
        return muon_with_adamw(
            model,
            0.0,
            settings.weight_decay,
            adamw=adamw,
            matrices=_names_in([group for group in stored if group["kind"] == "Muon"]) or None,
            no_decay=no_decay,
            ns_dtype=torch.float32 if recipe.model.dtype == "float32" else None,
            verbose=verbose,
        )
    with as_unsplit(model):
        trained = [(name, one) for name, one in model.named_parameters() if one.requires_grad]
    groups = decay_groups(trained, no_decay, present=set(model.parameters()))
    return AdamW(groups, 0.0, weight_decay=settings.weight_decay, **adamw)


def _stored_groups(folder: Path) -> list[Group]:
    saved = (reader := output.newest_manifest(folder)) and reader.manifest["optimizer"]
    return saved["groups"] if saved else []


def _names_in(groups: list[Group]) -> set[str]:
    return {name for group in groups for name in group["parameters"]}
