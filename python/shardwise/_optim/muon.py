import functools
from collections.abc import Callable, Sequence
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

BUCKET_BYTES = 32 << 20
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
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        ns_dtype: torch.dtype | None = None,
        replica_mesh: AnyMesh | None = None,
        bucket_bytes: int = BUCKET_BYTES,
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
        self._native.step(items_of(self), TorchDTensorConverter())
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
        options = _C.MuonOptions(group, fastest_dtype("cpu"))
        names = group.get("param_names") or [None] * len(group["params"])
        for name, parameter in zip(names, group["params"], strict=True):
            try:
                options.count_matrices(parameter.shape)
            except ValueError as error:
                raise ValueError(f"{name}: {error}" if name else str(error)) from None


def items_of(
    muon: Muon, is_due: Callable[[torch.Tensor], bool] = lambda p: p.grad is not None
) -> list[tuple[torch.Tensor, dict[str, Any] | None, _C.MuonOptions]]:
    """Each parameter with its options, and with its state if it is due for an update."""
    items = []
    for group in muon.param_groups:
        options_with = functools.cache(functools.partial(_C.MuonOptions, group))
        for p in group["params"]:
            state = muon.state[p] if is_due(p) else None
            items.append((p, state, options_with(fastest_dtype(p.device.type))))
    return items
