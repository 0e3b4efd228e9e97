"""Makes a model return its loss in place of its logits, which then never exist all at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardwise._compat import version_of
from shardwise._models.description import Description
from shardwise._nn.changes import Change, Patch, record
from shardwise._nn.subclasses import original_class


def fusable_head(model: nn.Module, found: Description, forward: Callable[[], Any]) -> Any:
    """Returns the head, if the logits of `forward` are a plain linear layer's untouched output."""
    head = model.get_submodule(found.head or "")
    is_linear = original_class(type(head)) is nn.Linear and "forward" not in vars(head)
    outputs = []
    with Patch() as patch:
        patch.hook(head, lambda _, __, output: outputs.append(output), prepend=True)
        logits = forward().logits
    reason = ""
    if not is_linear or type(logits) is not torch.Tensor:
        reason = "it is no plain linear layer with whole logits"
    elif len(outputs) != 1 or logits is not outputs[0] or version_of(logits) > 0:
        reason = "the model changes the logits afterwards"
    record(head, Change("fused linear_cross_entropy", reason, is_applied=not reason))
    return None if reason else head


def return_loss(patch: Patch, head: nn.Linear, labels: torch.Tensor, scale: float) -> None:
    """The model's `logits` become `scale` times the summed cross-entropy."""

    def loss(hidden: torch.Tensor) -> Any:
        fused = torch.ops.shardwise.linear_cross_entropy
        return fused(hidden, head.weight, head.bias, labels, scale)

    patch.set(head, "forward", loss)
