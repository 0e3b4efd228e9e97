"""What the optimizers have in common."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import StateDict

Closure = Callable[[], Any] | None


def evaluate(closure: Closure) -> Any:
    with torch.enable_grad():
        return None if closure is None else closure()


class WideState(torch.optim.Optimizer):
    """An optimizer whose state for low-precision parameters is fp32."""

    def load_state_dict(self, state_dict: StateDict) -> None:
        """As torch's, which would round the state to its parameter's dtype."""
        hooked: list[StateDict] = []
        with (
            self.register_load_state_dict_pre_hook(lambda _, saved: hooked.append(saved)),
            self.register_load_state_dict_post_hook(lambda _: self._widen(*hooked), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _widen(self, saved: StateDict) -> None:
        for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=True):
            for parameter, key in zip(group["params"], saved_group["params"], strict=True):
                if not parameter.is_floating_point() or parameter.itemsize >= 4:
                    continue
                for name, value in saved["state"].get(key, {}).items():
                    if name != "step" and isinstance(value, torch.Tensor):
                        self.state[parameter][name] = value.to(parameter.device, torch.float32)
