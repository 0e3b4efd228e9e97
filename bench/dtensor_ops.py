"""Times small ops on DTensors beside plain tensors and PyTorch's DTensor, and watches the memory.

Exits with 1 if a target is missed. docs/performance.md has the method.
"""

import os
import socket
import statistics
import timeit
from typing import Any

import psutil
import torch
import torch.distributed as dist
import torch.distributed.tensor as theirs
from torch.distributed.device_mesh import init_device_mesh
from torch.multiprocessing.spawn import ProcessExitedException, spawn

import shardwise as sw

RANKS = 2
SIDE = 8
CALLS = 500
ROUNDS = 401
STATEMENTS = {
    "add": "torch.add(x, x)",
    "mm": "torch.mm(x, weight)",
    "view": "x.view(-1)",
    "silu": "silu(x)",
    "sum": "x.sum()",
}
MOST_MICROSECONDS = 2.0
MOST_OF_PYTORCHS = 0.25
MEMORY_OPS = 100_000
MOST_GROWTH_MIB = 1.0


def contenders(mesh: Any) -> list[dict[str, Any]]:
    """The names in the statements: for a plain shard, for ours and for PyTorch's DTensor."""
    shard, weight = torch.randn(SIDE, SIDE), torch.randn(SIDE, SIDE)

    def spread(kind: Any) -> tuple[torch.Tensor, torch.Tensor]:
        make = kind.DTensor.from_local
        return make(shard, mesh, [kind.Shard(0)]), make(weight, mesh, [kind.Replicate()])

    common = {"torch": torch, "silu": torch.nn.functional.silu}
    return [
        common | {"x": x, "weight": w} for x, w in [(shard, weight), spread(sw), spread(theirs)]
    ]


def time_ops(namespaces: list[dict[str, Any]]) -> bool:
    heads = ["plain", "ours", "PyTorch", "ours adds", "of theirs", "median adds"]
    print("µs a call" + "".join(f"{head:>12}" for head in heads))
    timers = {
        name: [timeit.Timer(statement, globals=names) for names in namespaces]
        for name, statement in STATEMENTS.items()
    }
    # The ops take turns too, since a shared machine can run at half speed for seconds on end.
    rounds = [
        {
            name: [timer.timeit(CALLS) / CALLS * 1e6 for timer in three]
            for name, three in timers.items()
        }
        for _ in range(ROUNDS)
    ]
    is_met = True
    for name in STATEMENTS:
        times = [one[name] for one in rounds]
        plain, ours, pytorchs = (
            statistics.quantiles(one, n=10)[0] for one in zip(*times, strict=True)
        )
        added, share = ours - plain, (ours - plain) / (pytorchs - plain)
        typical = statistics.median(mine - base for base, mine, _ in times)
        is_fast = added <= MOST_MICROSECONDS and share <= MOST_OF_PYTORCHS
        is_met &= is_fast
        figures = "".join(f"{one:12.2f}" for one in (plain, ours, pytorchs, added, share, typical))
        print(f"{name:9}{figures}  {'met' if is_fast else 'MISSED'}")
    return is_met


def watch_memory(mesh: Any) -> bool:
    """No shape or scalar comes twice, so whatever is cached by them must be dropped again."""
    base = sw.ones(1500, 128, device_mesh=mesh, placements=[sw.Shard(0)])
    peaks = [0, 0]
    for turn in range(2 * MEMORY_OPS // 4):
        (base[: 1 + turn % 1499, : 1 + turn // 1499] * (turn + 0.5)).sum(1)
        if turn % 100 == 0:
            half = turn * 4 // MEMORY_OPS
            peaks[half] = max(peaks[half], psutil.Process().memory_info().rss)
    growth = (peaks[1] - peaks[0]) / 2**20
    print(
        f"\nPeak memory grew by {growth:.2f} MiB over {MEMORY_OPS:,} ops"
        f"  {'met' if growth <= MOST_GROWTH_MIB else 'MISSED'}"
    )
    return growth <= MOST_GROWTH_MIB


def run(rank: int, port: int) -> None:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    dist.init_process_group("shardwise", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    namespaces = contenders(mesh)
    # None of the ops communicates, so one rank has the machine to itself.
    is_met = rank > 0 or all([time_ops(namespaces), watch_memory(mesh)])
    dist.barrier()
    dist.destroy_process_group()
    raise SystemExit(int(not is_met))


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free_port = probe.getsockname()[1]
    try:
        spawn(run, (free_port,), RANKS)
    except ProcessExitedException:
        raise SystemExit(1) from None
