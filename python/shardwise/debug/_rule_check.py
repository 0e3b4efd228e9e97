"""Checking an op's rule in one process, with a thread for each simulated rank."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardwise import _C
from shardwise._compat import HashStore, pytree, use_backend
from shardwise._dtensor.tensor import DTensor, Placement
from shardwise.errors import RankFailedError

_MOST_COMBINATIONS = 150
_TIMEOUT = timedelta(seconds=60)


def _placements_for(tensor: torch.Tensor) -> list[Placement]:
    dims = range(tensor.ndim)
    reductions = ["sum", "max", "min"] if tensor.is_floating_point() else []
    return [
        _C.Replicate(),
        *(_C.Shard(dim) for dim in dims),
        *(_C.StridedShard(dim, 2) for dim in dims),
        *map(_C.Partial, reductions),
    ]


def _combinations(choices: list[list[Placement]]) -> Iterator[Sequence[Placement]]:
    """All of them, or else each placement alone, each wherever it fits, and a seeded sample."""
    if math.prod(map(len, choices)) <= _MOST_COMBINATIONS:
        yield from itertools.product(*choices)
        return
    for index, own in enumerate(choices):
        for placement in own:
            yield [placement if i == index else _C.Replicate() for i in range(len(choices))]
    for placement in dict.fromkeys(itertools.chain(*choices)):
        yield [placement if placement in own else _C.Replicate() for own in choices]
    generator = random.Random(0)
    for _ in range(_MOST_COMBINATIONS // 2):
        yield [generator.choice(own) for own in choices]


def _spread(tensor: torch.Tensor, mesh: _C.DeviceMesh, placement: Placement) -> DTensor:
    """As `distribute_tensor`, but with partial values that differ, and still combine exactly."""
    if not isinstance(placement, _C.Partial):
        return _C.distribute_tensor(tensor, mesh, [placement], None)
    (rank,), (size,) = mesh.coordinate, mesh.shape
    if placement.reduce_op in ("max", "min"):
        is_mine = torch.arange(tensor.numel()).view(tensor.shape) % size == rank
        local = torch.where(is_mine, tensor, tensor + (1 if placement.reduce_op == "min" else -1))
    else:
        local = torch.where(tensor.isfinite(), tensor * {0: 2, 1: -1}.get(rank, 0), tensor)
    return _C.from_local(local.contiguous(), mesh, [placement], tensor.shape)


def _join_threads(store: Any, rank: int, size: int) -> dist.ProcessGroup:
    backend = _C.create_backend(store, rank, list(range(size)), _TIMEOUT, None, None)
    group = dist.ProcessGroup(store, rank, size)
    use_backend(group, backend)
    return group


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
    combinations = list(_combinations([_placements_for(tensor) for tensor in tensors]))

    def outcome(inputs: list[Any]) -> list[Any]:
        remaining = iter(inputs)
        own = [next(remaining) if isinstance(value, torch.Tensor) else value for value in values]
        own_args, own_kwargs = pytree.tree_unflatten(own, structure)
        leaves = pytree.tree_leaves((op(*own_args, **own_kwargs), inputs))
        return [leaf.full_tensor() if isinstance(leaf, DTensor) else leaf for leaf in leaves]

    expected = outcome([tensor.clone() for tensor in tensors])
    store = HashStore()

    def run_rank(rank: int) -> None:
        group = _join_threads(store, rank, ranks)
        mesh = _C.DeviceMesh(torch.device("cpu"), [group], list(range(ranks)), [])
        try:
            for placements in combinations:
                try:
                    actual = outcome(list(map(_spread, tensors, [mesh] * len(tensors), placements)))
                    torch.testing.assert_close(actual, expected, equal_nan=True)
                except RankFailedError:
                    return  # The rank that left says why.
                except Exception as error:
                    raise AssertionError(f"{op} under {list(placements)}: {error}") from error
        finally:
            group.shutdown()

    with ThreadPoolExecutor(ranks) as threads:
        list(threads.map(run_rank, range(ranks)))
    return len(combinations)
