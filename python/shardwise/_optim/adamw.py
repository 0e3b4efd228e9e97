from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from shardwise import _C
from shardwise._dtensor.interop import TorchDTensorConverter
from shardwise._optim.base import Base, Closure, evaluate


class AdamW(Base, torch.optim.AdamW):
    """`torch.optim.AdamW` in one fused pass, for plain tensors and either kind of DTensor.

    Arguments and state dict are those of torch's. `foreach` and `fused` have no effect.
    Low-precision parameters get fp32 moments, and an fp32 `master` copy.
    """

    _takes_other_keys = True  # Like torch's, it takes unknown keys, unless they look misspelt.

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

    def step(self, closure: Closure = None) -> Any:
        """Updates every parameter that has a gradient, and returns what `closure` does."""
        loss = evaluate(closure)
        convert = TorchDTensorConverter()
        for group in self.param_groups:
            items = [(p, self.state[p]) for p in group["params"] if p.grad is not None]
            _C.adamw_step(items, convert, group)
        return loss
