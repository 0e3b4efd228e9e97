"""Checking an op's rule in one process, with a thread for each simulated rank."""

import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from shardwise import _C
from shardwise._compat import HashStore, pytree
from shardwise._dtensor.tensor import DTensor
from shardwise.errors import RankFailedError


def check_rule(op: Callable[..., Any], *args: Any, ranks: int = 3, **kwargs: Any) -> int:
    """Runs `op` on shards of its CPU tensor arguments, under every placement of each.

    Raises an AssertionError that names the placements if a result, or an argument afterwards,
    differs from that of the whole op. Returns the number of combinations tried. It needs no process
    group. Sizes that `ranks` does not divide find the most.
    """
    if ranks < 2:
        raise ValueError(f"a rule is checked on at least 2 ranks, got {ranks}")
    values, structure = pytree.tree_flatten((args, kwargs))
    tensors = [value.detach() for value in values if isinstance(value, torch.Tensor)]
    combinations = _C.placement_trials(tensors, random.Random(0).randrange)

    def outcome(inputs: list[Any]) -> list[Any]:
        remaining = iter(inputs)
        own = [next(remaining) if isinstance(value, torch.Tensor) else value for value in values]
        own_args, own_kwargs = pytree.tree_unflatten(own, structure)
        leaves = pytree.tree_leaves((op(*own_args, **own_kwargs), inputs))
        return [leaf.full_tensor() if isinstance(leaf, DTensor) else leaf for leaf in leaves]

    expected = outcome([tensor.clone() for tensor in tensors])
    store = HashStore()

    def run_rank(rank: int) -> None:
        mesh = _C.join_threads(store, rank, ranks)
        try:
            for placements in combinations:
                try:
                    pairs = zip(tensors, placements, strict=True)
                    actual = outcome([_C.distribute_unevenly(t, mesh, p) for t, p in pairs])
                    torch.testing.assert_close(actual, expected, equal_nan=True)
                except RankFailedError:
                    return  # The rank that left says why.
                except Exception as error:
                    raise AssertionError(f"{op} under {placements}: {error}") from error
        finally:
            mesh.group(0).shutdown()

    with ThreadPoolExecutor(ranks) as threads:
        list(threads.map(run_rank, range(ranks)))
    return len(combinations)
