"""What a model calls in place of the modules of other stages.

A stub returns placeholders that are NaN, so that it shows if a stage uses one.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from shardwise._compat import pytree
from shardwise._nn.changes import Patch
from shardwise._nn.lazy import LazyTensor
from shardwise._nn.missing import Proxy
from shardwise._utils.containers import tensors_in
from shardwise.errors import Error


class Stub(Proxy):
    def __init__(self, module: nn.Module, behaviour: Callable[..., Any]) -> None:
        super().__init__(module)
        self.hidden = module  # transformers installs its hooks during a forward.
        self._behaviour = behaviour

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._behaviour(*args, **kwargs)


def placeholders_like(value: Any, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    def placeholder(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return torch.zeros(tensor.shape, dtype=tensor.dtype, device=device)
        return torch.full(tensor.shape, torch.nan, dtype=dtype or tensor.dtype, device=device)

    return pytree.tree_map_only(torch.Tensor, placeholder, value)


@torch.no_grad()
def shapes_from(on_meta: nn.Module, args: Any, kwargs: Any) -> Any:
    """What a module on the meta device returns for real arguments."""
    meta = torch.device("meta")
    args, kwargs = placeholders_like((args, kwargs), meta, next(on_meta.parameters()).dtype)
    with meta:
        return on_meta(*args, **kwargs)


@torch.no_grad()
def has_nan(value: object) -> bool:
    """It passes over lazy tensors, since a look at one would compute it."""
    tensors = (tensor for tensor in tensors_in(value) if not isinstance(tensor, LazyTensor))
    return any(tensor.is_floating_point() and tensor.isnan().any() for tensor in tensors)


def refuse_placeholders(patch: Patch, modules: Mapping[str, nn.Module], given: object) -> None:
    """Raises if one of `modules` gets a NaN that neither `given` nor one of them has brought."""
    is_explained = has_nan(given)

    def before(path: str, _module: object, *arguments: object) -> None:
        if not is_explained and has_nan(arguments):
            raise Error(
                f"{path} needs more from another stage than what the block before it returns, so "
                "split cannot cut this model; make a Stage of each part yourself"
            )

    def after(_module: object, _args: object, output: object) -> None:
        nonlocal is_explained
        is_explained = is_explained or has_nan(output)

    for path, module in modules.items():
        patch.pre_hook(module, functools.partial(before, path), with_kwargs=True)
        patch.hook(module, after)
