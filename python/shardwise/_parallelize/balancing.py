"""Makes a model's own balancing loss count the tokens of all ranks.

transformers computes it in a function of the model's Python module, from the router logits that the
backbone returns. That function is wrapped, and acts as before unless a hook has marked the logits.
A change to the model's class would not reach a caller that lies outside the model.
"""

import functools
import sys
import warnings
from typing import Any

import torch
from torch import nn

from shardwise import _C
from shardwise._models.description import Description
from shardwise._models.families import BALANCING_LOSS
from shardwise._models.trials import is_usual_balancing_loss
from shardwise._nn.changes import Change, Patch, record
from shardwise._nn.subclasses import global_of, original_class
from shardwise.moe import FusedExperts


class _SharedLogits(tuple[torch.Tensor, ...]):
    groups: list[_C.Group]  # The first loss from these logits counts the tokens of these groups.


def share_balancing_loss(model: nn.Module, description: Description, patch: Patch) -> None:
    backbone = model.get_submodule(description.backbone)
    if (found := global_of(original_class(type(backbone)), BALANCING_LOSS)) is None:
        return
    if not description.is_pretrained:
        obstacle = "expert_parallel was given only a part of the model"
    elif not is_usual_balancing_loss(found[1]):
        obstacle = f"that of {description.name} is of an unknown form"
    else:
        if getattr(found[1], "func", None) is not _shared_loss:
            source = sys.modules[found[0].__module__]
            vars(source)[BALANCING_LOSS] = functools.partial(_shared_loss, found[1])
        patch.hook(backbone, _mark_logits)
        return
    record(model, Change("a balancing loss over all ranks", obstacle, is_applied=False))
    warnings.warn(f"the balancing loss counts each rank's own tokens: {obstacle}", stacklevel=3)


def _shared_loss(
    own: Any,
    gate_logits: Any,
    num_experts: int | None = None,
    top_k: int = 2,
    attention_mask: torch.Tensor | None = None,
) -> Any:
    if (groups := getattr(gate_logits, "__dict__", {}).pop("groups", None)) is None:
        return own(gate_logits, num_experts, top_k, attention_mask)
    return _C.balancing_loss(gate_logits, top_k, attention_mask, groups)


def _mark_logits(backbone: nn.Module, _args: object, output: Any) -> None:
    layer = next((one for one in backbone.modules() if isinstance(one, FusedExperts)), None)
    if layer is not None and getattr(output, "router_logits", None):
        output.router_logits = _SharedLogits(output.router_logits)
        output.router_logits.groups = _groups_with_batches(layer)


def _groups_with_batches(layer: FusedExperts) -> list[_C.Group]:
    """The groups may overlap, since counting every token equally often leaves the loss as it is."""
    around = [] if layer._data_mesh is None else layer._data_mesh.get_all_groups()
    groups = dict.fromkeys([layer._mesh.get_group(), *around])
    return [_C.Group(group) for group in groups if group.size() > 1]
