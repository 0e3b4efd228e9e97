"""What the trainer does for a mixture of experts, on any layout."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from transformers import PreTrainedModel

from shardwise._dtensor.tensor import DTensor
from shardwise._models.trials import experts_in
from shardwise._modules.missing import as_unsplit
from shardwise._parallelize.expert_adapters import without_adapters
from shardwise._parallelize.experts import check_experts
from shardwise.errors import InputError


def check_can_spread_experts(model: PreTrainedModel) -> None:
    try:
        with without_adapters(model):
            check_experts(model)
    except ValueError as error:
        raise InputError(f"parallel.expert must be 1 for this model: {error}") from error


def balancing_coefficient(model: PreTrainedModel, setting: float | None) -> float:
    """By default, what the model's own loss would use."""
    config = model.config.get_text_config()
    has_one = all(hasattr(config, key) for key in ("router_aux_loss_coef", "num_experts_per_tok"))
    if setting is None:
        is_on = has_one and getattr(config, "output_router_logits", False)
        return float(config.router_aux_loss_coef) if is_on else 0.0
    if setting > 0 and not has_one:
        raise InputError(
            f"train.balancing_loss is {setting}, but a {type(model).__name__} has no such loss; "
            "leave the key out"
        )
    return setting


class LoadMeter:
    """Counts how often each expert of each layer is chosen in training."""

    def __init__(
        self, model: nn.Module, groups: list[dist.ProcessGroup], device: torch.device
    ) -> None:
        self._groups = groups
        self._counts: list[torch.Tensor] = []
        self.is_token = torch.ones(1, dtype=torch.bool)  # Of the present microbatch.
        with as_unsplit(model):  # The layers of other stages count nothing here.
            layers = experts_in(model).values()
        for module in layers:
            stack = next((w for w in module.parameters(recurse=False) if w.dim() == 3), None)
            if stack is not None:
                self._counts.append(torch.zeros(len(stack), dtype=torch.long, device=device))
                module.register_forward_pre_hook(functools.partial(self._count, self._counts[-1]))

    def take_imbalances(self) -> list[float] | None:
        """For each layer, the busiest expert's load over the mean since last time. Collective."""
        if not self._counts:
            return None
        totals = torch.cat(self._counts)
        for group in self._groups:
            dist.all_reduce(totals, group=group)
        for counts in self._counts:
            counts.zero_()
        layers = totals.cpu().double().split([len(counts) for counts in self._counts])
        return [float(loads.max() / loads.mean()) for loads in layers] if totals.any() else None

    def _count(self, counts: torch.Tensor, module: nn.Module, args: tuple[Any, ...]) -> None:
        ids = args[1] if len(args) > 1 else None
        is_first_run = module.training and torch._C._current_graph_task_id() < 0  # Not recomputed.
        if is_first_run and isinstance(ids, torch.Tensor) and ids.dtype == torch.long:
            chosen = ids.full_tensor() if isinstance(ids, DTensor) else ids
            is_token = self.is_token.flatten()
            if chosen.numel() % len(is_token) == 0:
                votes = is_token.long().repeat_interleave(chosen.numel() // len(is_token))
                counts.index_add_(0, chosen.flatten().clamp(0, len(counts) - 1), votes)
