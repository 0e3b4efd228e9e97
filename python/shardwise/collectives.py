"""Differentiable collectives on plain tensors, on any backend.

Gradients, of any order, are those of the sum of all ranks' losses, so every rank must run the
backward. Inputs are left as they are. `group` is a process group, a mesh of one dimension, or None
for the world. `op` is "sum", "avg", "max" or "min".
"""

from collections.abc import Sequence

import torch

from shardwise import _C
from shardwise._distributed.groups import AnyGroup, native_group
from shardwise._dtensor.tensor import is_dtensor

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "all_to_all_single",
    "all_to_all_single_async",
    "reduce_scatter",
]

_Splits = Sequence[int] | torch.Tensor | None


def _plain(t: torch.Tensor) -> torch.Tensor:
    if not isinstance(t, torch.Tensor):
        raise TypeError(f"expected a tensor, got a {type(t).__name__}")
    if is_dtensor(t):
        raise TypeError("expected a plain tensor, got a DTensor; use to_local() or redistribute()")
    return t


def _named(op: str) -> str:
    if not isinstance(op, str):
        raise TypeError(f'op must be "sum", "avg", "max" or "min", got {op!r}')
    return op


def _counts(splits: _Splits) -> list[int]:
    return [] if splits is None else splits.tolist() if torch.is_tensor(splits) else list(splits)


def all_gather(t: torch.Tensor, dim: int = 0, group: AnyGroup = None) -> torch.Tensor:
    """The ranks' tensors, all of one shape, joined along `dim`."""
    return _C.all_gather(_plain(t), dim, native_group(group))


def reduce_scatter(
    t: torch.Tensor, dim: int = 0, group: AnyGroup = None, op: str = "sum"
) -> torch.Tensor:
    """This rank's even share, along `dim`, of the reduction over all ranks."""
    return _C.reduce_scatter(_plain(t), dim, native_group(group), _named(op))


def all_reduce(t: torch.Tensor, group: AnyGroup = None, op: str = "sum") -> torch.Tensor:
    """The reduction over all ranks. Ranks that tie for a max or min share its gradient."""
    return _C.all_reduce(_plain(t), native_group(group), _named(op))


def all_to_all(
    t: torch.Tensor, split_dim: int = 0, concat_dim: int = 0, group: AnyGroup = None
) -> torch.Tensor:
    """Sends each rank its even share along `split_dim`, and joins what comes along `concat_dim`."""
    return _C.all_to_all(_plain(t), split_dim, concat_dim, native_group(group))


def all_to_all_single(
    t: torch.Tensor,
    output_splits: _Splits = None,
    input_splits: _Splits = None,
    group: AnyGroup = None,
) -> torch.Tensor:
    """Sends rank r the next `input_splits[r]` rows, and gets `output_splits[r]` rows from it.

    None means even shares of the rows of `t`.
    """
    splits = _counts(output_splits), _counts(input_splits)
    return _C.all_to_all_single(_plain(t), *splits, native_group(group))


def all_to_all_single_async(
    t: torch.Tensor,
    output_splits: _Splits = None,
    input_splits: _Splits = None,
    group: AnyGroup = None,
) -> _C.AsyncAllToAll:
    """Starts `all_to_all_single`. `t` must not change until `.wait()` has returned the result."""
    splits = _counts(output_splits), _counts(input_splits)
    return _C.AsyncAllToAll(_plain(t), *splits, native_group(group))
