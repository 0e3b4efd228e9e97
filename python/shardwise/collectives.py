"""Differentiable collectives on plain tensors, on any backend.

Gradients, of any order, are those of the sum of all ranks' losses, so every rank must run the
backward. Inputs are left as they are. `group` is a process group, a mesh of one dimension, or None
for the world. `op` is "sum", "avg", "max" or "min".
"""

from shardwise import _C  # noqa: F401 - raises if the core cannot be loaded.
from shardwise._C import (
    all_gather,
    all_reduce,
    all_to_all,
    all_to_all_single,
    all_to_all_single_async,
    reduce_scatter,
)

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "all_to_all_single",
    "all_to_all_single_async",
    "reduce_scatter",
]
