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
from torch.multiprocessing.spawn import spawn

import shardwise as sw

RANKS = 2
SIDE = 8
CALLS = 2000
ROUNDS = 41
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
    print(
        f"{'µs a call':10}{'plain':>7}{'ours':>7}{'PyTorch':>9}{'ours adds':>11}{'of theirs':>11}"
    )
    is_met = True
    for name, statement in STATEMENTS.items():
        timers = [timeit.Timer(statement, globals=names) for names in namespaces]
        rounds = [[timer.timeit(CALLS) / CALLS * 1e6 for timer in timers] for _ in range(ROUNDS)]
        plain, ours, pytorchs = map(statistics.median, zip(*rounds, strict=True))
        added = statistics.median(mine - base for base, mine, _ in rounds)
        share = statistics.median((mine - base) / (other - base) for base, mine, other in rounds)
        is_fast = added <= MOST_MICROSECONDS and share <= MOST_OF_PYTORCHS
        is_met &= is_fast
        print(
            f"{name:10}{plain:7.2f}{ours:7.2f}{pytorchs:9.2f}{added:11.2f}{share:11.2f}"
            f"  {'met' if is_fast else 'MISSED'}"
        )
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
    spawn(run, (free_port,), RANKS)
