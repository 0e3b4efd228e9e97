import itertools
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from shardwise._compat import load_state_dict_hooks
from shardwise._optim.base import Closure, evaluate


class _JointState(MutableMapping[torch.Tensor, Any]):
    """Each parameter's state, where its own optimizer keeps it."""

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self._states = {p: one.state for one in optimizers for p in parameters_of(one)}

    def __getitem__(self, parameter: torch.Tensor) -> Any:
        return self._states[parameter][parameter]

    def __setitem__(self, parameter: torch.Tensor, value: Any) -> None:
        self._states[parameter][parameter] = value

    def __delitem__(self, parameter: torch.Tensor) -> None:
        del self._states[parameter][parameter]

    def __contains__(self, parameter: Any) -> bool:
        return parameter in self._states.get(parameter, ())

    def get(self, parameter: torch.Tensor, default: Any = None) -> Any:
        return self[parameter] if parameter in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (parameter for parameter in self._states if parameter in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def parameters_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _check_disjoint(parameters: Iterable[torch.Tensor], taken: set[torch.Tensor]) -> None:
    for parameter in parameters:
        if parameter in taken:
            raise ValueError(
                f"a parameter of shape {tuple(parameter.shape)} is in two of the optimizers, so "
                "it would be updated twice; give it to one"
            )


def _named_like(group: dict[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """torch wants names in all groups or none, and `muon_with_adamw` has given some."""
    params = [group["params"]] if isinstance(group["params"], torch.Tensor) else group["params"]
    if "param_names" in optimizer.param_groups[0] and not isinstance(params, set):
        prefix = f"group{len(optimizer.param_groups)}"
        group["params"] = [
            one if isinstance(one, tuple) else (f"{prefix}.{i}", one)
            for i, one in enumerate(params)
        ]
    return group


class Chained(Optimizer):
    """Several optimizers, each with parameters of its own, as one.

    `param_groups` lists all their groups in order, and the state dict has the usual form.
    """

    optimizers: list[Optimizer]
    _chained = property(lambda self: self.optimizers)  # Checkpoints read this attribute.

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        optimizers = list(optimizers)
        if not optimizers:
            raise ValueError("Chained needs at least one optimizer")
        taken: set[torch.Tensor] = set()
        for one in optimizers:
            if not isinstance(one, Optimizer):
                raise TypeError(f"Chained takes optimizers, got a {type(one).__name__}")
            _check_disjoint(parameters_of(one), taken)
            taken.update(parameters_of(one))
        # Cyclic schedulers look for "momentum" or "betas" here, and then set it in every group.
        # `step` passes a momentum on to optimizers that call it beta.
        defaults = {
            key: value
            for one in reversed(optimizers)
            for key, value in one.defaults.items()
            if key == "momentum" or all(key in other.defaults for other in optimizers)
        }
        # Unlike __init__, this sets up the hooks and leaves the groups and the state alone.
        self.__setstate__({"optimizers": optimizers, "defaults": defaults})

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for one in self.optimizers for group in one.param_groups]

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        for one, own in self._by_optimizer(groups):
            one.param_groups = own

    @property  # type: ignore[override]
    def state(self) -> MutableMapping[torch.Tensor, Any]:
        return _JointState(self.optimizers)

    @state.setter
    def state(self, state: MutableMapping[torch.Tensor, Any]) -> None:
        entries = dict(state)
        for one in self.optimizers:
            one.state.clear()
        self.state.update(entries)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds it to the last optimizer. Call another's own method to add it there."""
        *others, last = self.optimizers
        last.add_param_group(_named_like(param_group, last))
        taken = {parameter for one in others for parameter in parameters_of(one)}
        try:
            _check_disjoint(last.param_groups[-1]["params"], taken)
        except ValueError:
            last.param_groups.pop()
            raise

    def step(self, closure: Closure = None) -> Any:
        """Calls `closure` once, and steps each optimizer in turn."""
        loss = evaluate(closure)
        for one in self.optimizers:
            for group in one.param_groups:
                if "betas" in group and "momentum" in group and "momentum" not in one.defaults:
                    group["betas"] = (group["momentum"], *group["betas"][1:])
            one.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for one in self.optimizers:
            one.zero_grad(set_to_none)

    def load_state_dict(self, state_dict: StateDict) -> None:
        state_dict = dict(state_dict)
        pre_hooks, post_hooks = load_state_dict_hooks(self)
        for hook in pre_hooks.values():
            state_dict = hook(self, state_dict) or state_dict
        for one, groups in self._by_optimizer(state_dict["param_groups"]):
            keys = {key for group in groups for key in group["params"]}
            state = {key: value for key, value in state_dict["state"].items() if key in keys}
            one.load_state_dict({"state": state, "param_groups": groups})
        for post_hook in post_hooks.values():
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizers": self.optimizers, "defaults": self.defaults}

    def _by_optimizer(
        self, groups: list[dict[str, Any]]
    ) -> list[tuple[Optimizer, list[dict[str, Any]]]]:
        """Pairs each optimizer with those of `groups` that stand for its own."""
        given, own = ([len(g["params"]) for g in some] for some in (groups, self.param_groups))
        if given != own:
            raise ValueError(
                f"got groups of {given} parameters, but these optimizers have groups of {own}"
            )
        rest = iter(groups)
        return [
            (one, list(itertools.islice(rest, len(one.param_groups)))) for one in self.optimizers
        ]
