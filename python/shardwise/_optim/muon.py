import functools
import numbers
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch.optim.optimizer import ParamsT

from shardwise import _C
from shardwise._distributed.devices import fastest_dtype
from shardwise._distributed.groups import group_of_mesh
from shardwise._distributed.mesh import AnyMesh, native_mesh
from shardwise._dtensor.interop import TorchDTensorConverter
from shardwise._optim.base import Base, Closure, evaluate

Triple: TypeAlias = Sequence[float]
Coefficients: TypeAlias = Triple | Sequence[Triple] | Literal["polar_express"]

_STEPS = 5
_MATRIX_SETTINGS = {"flatten": None, "split": 1, "split_dim": 0}


class Muon(Base):
    """`torch.optim.Muon`, with each matrix orthogonalised by one rank. `step` is collective.

    Leading dimensions are a batch of matrices, and a parameter of four or more is a convolution's
    kernel, which is flattened. A parameter group can say otherwise:

    - `flatten`: whether its parameters are kernels.
    - `split`: how many equal parts a fused weight has, or a list of their sizes or proportions.
    - `split_dim`: 0 if the parts are blocks of rows, 1 if of columns.

    Args:
        ns_coefficients: One (a, b, c) for every step, a list with one for each step, or
            "polar_express".
        ns_dtype: What the iteration computes in. By default bf16 where the device multiplies it in
            hardware, and fp32 elsewhere.
        replica_mesh: Ranks that all have the same plain parameters, as under DDP, and can share
            the work on them.
        bucket_bytes: How much a rank orthogonalises between two exchanges.

    The other arguments are those of `torch.optim.Muon`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = _STEPS,
        adjust_lr_fn: str | None = None,
        *,
        ns_dtype: torch.dtype | None = None,
        replica_mesh: AnyMesh | None = None,
        bucket_bytes: int = 32 << 20,
    ) -> None:
        self._settings = (int(bucket_bytes), replica_mesh)
        self._native = self._create_native()
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "ns_dtype": ns_dtype,
        }
        super().__init__(params, defaults | _MATRIX_SETTINGS)

    def step(self, closure: Closure = None) -> Any:
        """Updates every parameter that has a gradient, and returns what `closure` does."""
        loss = evaluate(closure)
        items = []
        for group in self.param_groups:
            options_on = functools.cache(functools.partial(_options, group))
            items += [
                (p, None if p.grad is None else self.state[p], options_on(p.device.type))
                for p in group["params"]
            ]
        self._native.step(items, TorchDTensorConverter())
        return loss

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_settings": self._settings}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # torch.optim.Muon's state dict lacks the keys that are ours alone.
        for saved, own in zip(
            state["param_groups"], vars(self).get("param_groups", ()), strict=False
        ):
            saved |= {key: own[key] for key in ("ns_dtype", *_MATRIX_SETTINGS) if key not in saved}
            if missing := sorted(self.defaults.keys() - saved.keys() - {"differentiable"}):
                raise ValueError(f"this is not a state dict of Muon: its groups lack {missing}")
        super().__setstate__(state)
        if "_native" not in vars(self):
            self._native = self._create_native()

    def _create_native(self) -> _C.Muon:
        bucket_bytes, mesh = self._settings
        return _C.Muon(bucket_bytes, None if mesh is None else native_mesh(mesh), group_of_mesh)

    def _check(self, group: dict[str, Any]) -> None:
        super()._check(group)
        options = _options(group, "cpu")
        names = group.get("param_names") or [None] * len(group["params"])
        for name, parameter in zip(names, group["params"], strict=True):
            try:
                options.count_matrices(parameter.shape)
            except ValueError as error:
                raise ValueError(f"{name}: {error}" if name else str(error)) from None


def _options(group: dict[str, Any], device_type: str) -> _C.MuonOptions:
    amounts = {key: float(group[key]) for key in ("lr", "weight_decay", "momentum", "eps")}
    for key, amount in amounts.items():
        if not amount >= 0:
            raise ValueError(f"{key} must not be negative, got {amount}")
    scalings = _C.MuonScaling.__members__
    scaling = "original" if group["adjust_lr_fn"] is None else group["adjust_lr_fn"]
    if scaling not in scalings:
        raise ValueError(f"adjust_lr_fn must be None or one of {list(scalings)}, got {scaling!r}")
    dtype = fastest_dtype(device_type) if group["ns_dtype"] is None else group["ns_dtype"]
    # fp16 cannot hold small gradients, nor the default eps.
    if dtype not in (torch.bfloat16, torch.float32, torch.float64):
        raise ValueError(f"ns_dtype must be torch.bfloat16, float32 or float64, got {dtype!r}")
    if group["split_dim"] not in (0, 1, -1, -2):
        raise ValueError(f"split_dim must be 0 for rows or 1 for columns, got {group['split_dim']}")
    if group["flatten"] not in (None, True, False):
        raise ValueError(f"flatten must be True, False or None, got {group['flatten']!r}")
    return _C.MuonOptions(
        **amounts,
        nesterov=bool(group["nesterov"]),
        scaling=scalings[scaling],
        steps=_steps(group["ns_coefficients"], group["ns_steps"]),
        ns_dtype=dtype,
        is_kernel=group["flatten"],
        parts=_parts(group["split"]),
        splits_columns=group["split_dim"] in (1, -1),
    )


def _parts(split: object) -> list[int]:
    parts = [1] * split if isinstance(split, int) else split
    if not (isinstance(parts, Sequence) and parts and all(isinstance(p, int) for p in parts)):
        raise ValueError(f"split must be a number of parts or a list of sizes, got {split!r}")
    return list(parts)


def _is_triple(value: object) -> bool:
    is_three = isinstance(value, Sequence) and len(value) == 3
    return is_three and all(isinstance(one, numbers.Real) for one in value)  # type: ignore[attr-defined]


def _steps(coefficients: Any, count: int) -> Sequence[Triple]:
    if not isinstance(count, int) or not 0 <= count < 100:
        raise ValueError(f"ns_steps must be a whole number below 100, got {count!r}")
    if coefficients == "polar_express":
        return _C.polar_express(count)
    if _is_triple(coefficients):
        return [coefficients] * count
    if not (
        isinstance(coefficients, Sequence) and coefficients and all(map(_is_triple, coefficients))
    ):
        raise ValueError(
            "ns_coefficients must be (a, b, c), a list with one of those for each step, or "
            f"'polar_express'; got {coefficients!r}"
        )
    if count not in (_STEPS, len(coefficients)):
        raise ValueError(
            f"ns_coefficients lists {len(coefficients)} steps, but ns_steps is {count}; leave "
            "ns_steps out"
        )
    return coefficients
