"""What the optimizers have in common."""

import difflib
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import StateDict

Closure = Callable[[], Any] | None

# Keys that torch, its schedulers and common training loops put in a group.
_OTHERS_KEYS = {
    *("params", "param_names", "name", "group_name", "differentiable", "lr_scale"),
    *("initial_lr", "min_lr", "max_lr", "swa_lr", "base_momentum", "max_momentum"),
}


def evaluate(closure: Closure) -> Any:
    with torch.enable_grad():
        return None if closure is None else closure()


class Base(torch.optim.Optimizer):
    """Checks each group, and keeps the state of low-precision parameters in fp32."""

    _takes_other_keys = False

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            self._check(self.param_groups[-1])
        except Exception:
            self.param_groups.pop()
            raise

    def _check(self, group: dict[str, Any]) -> None:
        name = type(self).__name__
        for key in sorted(group.keys() - self.defaults.keys() - _OTHERS_KEYS):
            if nearest := difflib.get_close_matches(key, self.defaults, n=1, cutoff=0.85):
                raise ValueError(f"{name} has no setting {key!r}; did you mean {nearest[0]!r}?")
            if not self._takes_other_keys:
                raise ValueError(f"{name} has no setting {key!r}; it has {list(self.defaults)}")
        if len(set(group["params"])) < len(group["params"]):
            raise ValueError("a group lists a parameter twice; list a tied weight once")

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Loads as torch does, but without rounding the state to its parameter's dtype."""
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
