"""Times collectives on 2 ranks: from C++ beside Open MPI, and from Python beside Gloo.

Exits with 1 if a target is missed. docs/performance.md has the method.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import shardwise as sw

RANKS = 2
KIB, MIB = 2**10, 2**20
SIZES = [KIB << doublings for doublings in range(17)]
ROUNDS = 9
BATCH_SECONDS = 0.02
COLLECTIVES = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all"]

# The seconds of each round, by collective, size and contender.
Timings = dict[tuple[str, int], dict[str, list[float]]]


@dataclass(frozen=True)
class Comparison:
    ours: str
    peer: str
    title: str
    limit: Callable[[str, int], float | None]  # The most that ours may take of the peer's time.


COMPARISONS = [
    Comparison("ours", "mpi", "C++", lambda _, size: 1.0 if size >= 64 * KIB else 1.5),
    Comparison(
        "symmetric",
        "mpi",
        "C++, symmetric",
        lambda name, size: 1 / 3 if "reduce" in name and size >= 16 * MIB else None,
    ),
    Comparison("python", "gloo", "Python", lambda _, size: 1 / 25 if size == KIB else None),
]
PEERS = {"mpi": "Open MPI", "gloo": "Gloo"}


def call_of(name: str, size: int, group: dist.ProcessGroup) -> Callable[[], object]:
    """`size` is the bytes of the larger side. Zeros stay finite however often they are summed."""
    whole, other = torch.zeros(size // 4), torch.zeros(size // 4)
    part = other[: size // 4 // RANKS]
    calls: dict[str, Callable[[], object]] = {
        "all_reduce": lambda: dist.all_reduce(whole, group=group),
        "all_gather": lambda: dist.all_gather_single(whole, part, group),
        "reduce_scatter": lambda: dist.reduce_scatter_single(part, whole, group=group),
        "all_to_all": lambda: dist.all_to_all_single(other, whole, group=group),
    }
    return calls[name]


def seconds_a_call(call: Callable[[], object], calls: int) -> float:
    """The slower rank's mean."""
    call()
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return max(sw.lifecycle.exchange((time.perf_counter() - start) / calls))


def run_python_rank() -> None:
    """Prints a line of JSON for each collective and size, as the C++ program does."""
    dist.init_process_group("shardwise")
    groups: dict[str, Any] = {"python": dist.new_group(), "gloo": dist.new_group(backend="gloo")}
    for name in COLLECTIVES:
        for size in SIZES:
            calls = {key: call_of(name, size, group) for key, group in groups.items()}
            counts = {
                key: max(1, int(BATCH_SECONDS / seconds_a_call(call, 3)))
                for key, call in calls.items()
            }
            seconds: dict[str, list[float]] = {key: [] for key in calls}
            for turn in range(ROUNDS):
                for key in sorted(calls, reverse=turn % 2 == 1):
                    seconds[key].append(seconds_a_call(calls[key], counts[key]))
            if dist.get_rank() == 0:
                print(json.dumps({"collective": name, "bytes": size, **seconds}))
    dist.destroy_process_group()


def measure(program: Path) -> Timings:
    tools = Path(sys.executable).parent
    commands: list[list[str | Path]] = [
        [tools / "mpiexec", "--allow-run-as-root", "-n", str(RANKS), program],
        [tools / "torchrun", "--standalone", f"--nproc-per-node={RANKS}", __file__],
    ]
    timings: Timings = {}
    for command in commands:
        output = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"})
        for row in map(json.loads, output.splitlines()):
            timings.setdefault((row.pop("collective"), row.pop("bytes")), {}).update(row)
    return timings


def size_name(size: int) -> str:
    return f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB"


def report(timings: Timings) -> bool:
    """Returns whether every target is met."""
    missed = []
    heads = "".join(f"{PEERS[c.peer]:>11}{c.title:>16}{'ratio':>7}" for c in COMPARISONS)
    print(f"{'Microseconds a call, median':27}{heads}")
    for (name, size), seconds in timings.items():
        line = f"{name:18}{size_name(size):>9}"
        for comparison in COMPARISONS:
            ours, peer = seconds[comparison.ours], seconds[comparison.peer]
            ratio = statistics.median(a / b for a, b in zip(ours, peer, strict=True))
            line += f"{1e6 * statistics.median(peer):11.1f}"
            line += f"{1e6 * statistics.median(ours):16.1f}{ratio:7.3f}"
            limit = comparison.limit(name, size)
            if limit is not None and ratio > limit:
                missed.append(f"{name} of {size_name(size)}, {comparison.title}: over {limit:.2f}")
        print(line)
    print("\n".join(f"MISSED {target}" for target in missed) or "Every target is met.")
    return not missed


def plot(timings: Timings, path: Path) -> None:
    from matplotlib.figure import Figure

    styles = {
        "gloo": ("Gloo, from Python", "#999999", "--"),
        "python": ("Shardwise, from Python", "#0072b2", "--"),
        "mpi": ("Open MPI", "#d55e00", "-"),
        "ours": ("Shardwise, from C++", "#0072b2", "-"),
        "symmetric": ("Shardwise, symmetric tensors", "#009e73", "-"),
    }
    figure = Figure(figsize=(12, 4), layout="constrained")
    panels = figure.subplots(1, len(COLLECTIVES), sharey=True)
    for panel, name in zip(panels, COLLECTIVES, strict=True):
        for key, (label, color, line) in styles.items():
            medians = [1e6 * statistics.median(timings[name, size][key]) for size in SIZES]
            panel.loglog(SIZES, medians, line, color=color, label=label)
        panel.set_title(name)
        panel.set_xticks(SIZES[::4], map(size_name, SIZES[::4]), fontsize=8)
        panel.minorticks_off()
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("microseconds a call, on 2 ranks")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=90)


def main() -> int:
    if "RANK" in os.environ:
        run_python_rank()
        return 0
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="collectives.cpp, compiled")
    parser.add_argument("--plot", type=Path, default=Path("build/collectives.png"))
    arguments = parser.parse_args()
    timings = measure(arguments.program)
    plot(timings, arguments.plot)
    return 0 if report(timings) else 1


if __name__ == "__main__":
    sys.exit(main())
