"""One step of training, and one pass of evaluation."""

import math
from collections.abc import Iterator

import torch
import torch.distributed as dist
import torch.nn.functional as F
from transformers import PreTrainedModel

import shardwise as sw
from shardwise._train.batches import IGNORED, Microbatch, count_labels, microbatches
from shardwise._train.recipe import Optimizer, Recipe


def learning_rate(settings: Optimizer, step: int, steps: int) -> float:
    """For steps from 1. Neither warm-up nor decay spends a step at zero."""
    if step <= settings.warmup:
        return settings.lr * step / settings.warmup
    if settings.schedule == "constant":
        return settings.lr
    progress = (step - 1 - settings.warmup) / (steps - settings.warmup)
    return settings.lr * (1 + math.cos(math.pi * progress)) / 2


def _create_optimizer(model: PreTrainedModel, settings: Optimizer) -> torch.optim.Optimizer:
    if settings.name == "muon":
        return sw.optim.muon_with_adamw(model, settings.lr, settings.weight_decay, verbose=True)
    return sw.optim.AdamW(model.parameters(), settings.lr, weight_decay=settings.weight_decay)


class Trainer:
    """Losses are means over all labelled tokens of a batch, however it is split. All collective."""

    def __init__(self, model: PreTrainedModel, recipe: Recipe, device: torch.device) -> None:
        self._model = model
        self._settings = recipe.train
        self._device = device
        self._optimizer = _create_optimizer(model, recipe.optimizer)

    def step(self, batch: torch.Tensor, lr: float) -> tuple[float, float]:
        """Returns the loss, and the norm of the gradient before clipping.

        If the norm is not finite, which all ranks see alike, nothing is updated.
        """
        self._model.train()
        labels = max(count_labels(batch), 1)
        total = torch.zeros((), device=self._device)
        # Reducing after every microbatch keeps the gradients sharded.
        for microbatch in self._share_of(batch):
            loss = self._summed_loss(microbatch) / labels
            loss.backward()
            total += loss.detach()
        norm = sw.clip_grad_norm_(self._model.parameters(), self._settings.clip or math.inf)
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        if norm.isfinite():
            self._optimizer.step()
        self._optimizer.zero_grad()
        dist.all_reduce(total)
        return total.item(), norm.item()

    @torch.no_grad()
    def evaluate(self, rows: torch.Tensor) -> float:
        self._model.eval()
        labels = count_labels(rows)
        total = torch.zeros((), device=self._device)
        for microbatch in self._share_of(rows):
            total += self._summed_loss(microbatch) / labels
        dist.all_reduce(total)
        return total.item()

    def _share_of(self, batch: torch.Tensor) -> Iterator[Microbatch]:
        size = self._settings.micro_batch
        return microbatches(batch, size, dist.get_rank(), dist.get_world_size(), self._device)

    def _summed_loss(self, microbatch: Microbatch) -> torch.Tensor:
        logits = self._model(input_ids=microbatch.inputs, use_cache=False).logits
        return F.cross_entropy(
            logits.flatten(0, 1).float(),
            microbatch.labels.flatten(),
            ignore_index=IGNORED,
            reduction="sum",
        )
