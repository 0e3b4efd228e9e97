"""How many cores this process may use, and how ranks share them."""

import contextlib
import math
import os
from collections.abc import Iterator

import torch

from shardwise import _C

MOST_RANKS = 256  # One command starts no more, but a dry run may plan for more.
MOST_PLANNED_RANKS = 2**16


def count_cores() -> int:
    """A container may see all of a host's cores, and have time on only a few."""
    visible, quota = len(os.sched_getaffinity(0)), _C.cpu_quota()
    return visible if quota is None else min(visible, math.ceil(quota))


def threads_for(ranks: int) -> int:
    """The threads of each of so many ranks on this host."""
    with contextlib.suppress(KeyError, ValueError):
        return max(int(os.environ["OMP_NUM_THREADS"]), 1)
    share = max(count_cores() // ranks, 1)
    return min(share, torch.get_num_threads()) if ranks == 1 else share


@contextlib.contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def share_cores(ranks: int) -> None:
    """Gives this process, which is one of so many ranks, its share of the threads."""
    os.environ.setdefault("RAYON_NUM_THREADS", str(max(count_cores() // ranks, 1)))
    threads = threads_for(ranks)
    if "OMP_NUM_THREADS" not in os.environ and (ranks > 1 or threads < torch.get_num_threads()):
        os.environ["OMP_NUM_THREADS"] = str(threads)
        torch.set_num_threads(threads)  # torch has read the variable already.
