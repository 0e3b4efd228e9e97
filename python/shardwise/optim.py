"""Optimizers that run in C++ on the local shards."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from shardwise import _C

__all__ = ["AdamW"]


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW` in one fused pass, for plain tensors and DTensors.

    Arguments and state dict are those of torch's. `foreach` and `fused` have no effect.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        if capturable or differentiable:
            raise ValueError(
                "shardwise.optim.AdamW is neither capturable nor differentiable; "
                "use torch.optim.AdamW for that"
            )
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient, and returns what `closure` does."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            parameters = [p for p in group["params"] if p.grad is not None]
            _C.adamw_step(
                parameters,
                [self.state[parameter] for parameter in parameters],
                lr=float(group["lr"]),
                beta1=float(group["betas"][0]),
                beta2=float(group["betas"][1]),
                eps=group["eps"],
                weight_decay=group["weight_decay"],
                amsgrad=group["amsgrad"],
                maximize=group["maximize"],
            )
        return loss
