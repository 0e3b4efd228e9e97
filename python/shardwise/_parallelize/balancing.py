"""Makes a model's own balancing loss count the tokens of all ranks.

transformers computes it in a function of the model's Python module, from the router logits that the
backbone returns. That function is wrapped, and acts as before unless a hook has marked the logits.
"""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardwise import _C
from shardwise._modules.layers import backbone_of, pretrained_models_in
from shardwise.moe._experts import FusedExperts

_FUNCTION = "load_balancing_loss_func"


class _SharedLogits(tuple[torch.Tensor, ...]):
    """The first loss that is computed from them is over `groups`."""

    groups: list[_C.Group] | None = None


def share_balancing_loss(model: nn.Module) -> None:
    backbone = backbone_of(model)
    namespace = vars(sys.modules[type(backbone).__module__])
    own = namespace.get(_FUNCTION)
    if own is None:
        return
    is_shared = hasattr(own, "_is_shared")
    if not pretrained_models_in(model):
        obstacle = "expert_parallel was given only a part of the model"
    elif not (is_shared or _is_the_usual_loss(own)):
        obstacle = f"that of {type(model).__name__} is of an unknown form"
    else:
        namespace[_FUNCTION] = own if is_shared else _shared(own)
        backbone.register_forward_hook(_mark_logits)
        return
    warnings.warn(f"the balancing loss counts each rank's own tokens: {obstacle}", stacklevel=3)


def _is_the_usual_loss(function: Callable[..., Any]) -> bool:
    generator = torch.Generator().manual_seed(0)
    logits = tuple(torch.randn(2, 6, 5, generator=generator, device="cpu"))
    mask = torch.tensor([[1, 1, 0], [1, 1, 1]], device="cpu")
    try:
        return torch.allclose(function(logits, 5, 2, mask), _C.balancing_loss(logits, 2, mask, []))
    except Exception:
        return False


def _shared(own: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(own)
    def loss(
        gate_logits: Any,
        num_experts: int | None = None,
        top_k: int = 2,
        attention_mask: torch.Tensor | None = None,
    ) -> Any:
        groups = getattr(gate_logits, "groups", None)
        if groups is None:
            return own(gate_logits, num_experts, top_k, attention_mask)
        del gate_logits.groups
        return _C.balancing_loss(gate_logits, top_k, attention_mask, groups)

    vars(loss)["_is_shared"] = True
    return loss


def _mark_logits(backbone: nn.Module, _args: object, output: Any) -> None:
    layer = next((one for one in backbone.modules() if isinstance(one, FusedExperts)), None)
    if layer is not None and getattr(output, "router_logits", None):
        output.router_logits = _SharedLogits(output.router_logits)
        output.router_logits.groups = _groups_with_batches(layer)


def _groups_with_batches(layer: FusedExperts) -> list[_C.Group]:
    """Where two overlap, all tokens count equally often, which changes nothing."""
    around = [] if layer._data_mesh is None else layer._data_mesh.get_all_groups()
    groups = dict.fromkeys([layer._line.get_group(), *around])
    return [_C.Group(group) for group in groups if group.size() > 1]
