"""Says what holds a run's memory, and what would make it fit."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardwise._planner.cluster import Cluster
from shardwise._planner.search import Estimate, Strategy, search
from shardwise._planner.workload import Workload
from shardwise._train.planning import KEYS, Planner
from shardwise._utils.sizes import format_size

_LORA_RANK = 8
_SHORTEST_ROW = 64
_MOST_RANKS = 2**16


def breakdown(estimate: Estimate) -> str:
    names = "weights", "gradients", "optimizer", "activations", "the rest"
    sizes = zip(names, map(format_size, estimate.memory), strict=True)
    return ", ".join(map(" ".join, sizes))


def shortfall(least: Estimate) -> str:
    cluster, needed = least.cluster, least.needed_bytes
    holder = "device" if cluster.is_accelerator else "host"
    return (
        f"it needs {format_size(needed)} on a {holder} that has {format_size(cluster.memory)}, "
        f"which is {format_size(needed - cluster.memory)} too much. The peak comes in "
        f"{least.phase}: {breakdown(least)}, and a margin for the estimate"
    )


def after_running_out(estimate: Estimate, values: Mapping[str, Any]) -> str:
    """For a run that has these `values`, and has run out of memory although it was to fit."""
    changes = {
        "--train.micro_batch=1": values[KEYS["micro_batch"]] > 1,
        "--memory.recompute=true": values[KEYS["recompute"]] is not True,
        "a lower data.max_len": estimate.phase == "the longest row",
    }
    options = [change for change, helps in changes.items() if helps] or ["shorter rows, or LoRA"]
    peak, limit = map(format_size, (estimate.peak_bytes, estimate.cluster.memory))
    return (
        f"It was planned to take {peak} of {limit}, in {estimate.phase}: {breakdown(estimate)}. If "
        "other programs hold some of that memory, end them, or give what is left as "
        f"--memory.limit=SIZE. Otherwise try {' and '.join(options)}. The same command then goes "
        "on from the last checkpoint"
    )


def remedies(planner: Planner, clusters: Sequence[Cluster], given: Strategy) -> Iterator[str]:
    """Yields changes of which each alone makes the run fit, where it does not under `given`."""
    free = Strategy(pooled=given.pooled, may_offload=True)
    workload, storing = planner.workload(free), planner.storing

    def fitting(other: Workload, on: Sequence[Cluster] = clusters) -> Estimate | None:
        return next((one for one in search(other, on, free) if one.fits), None)

    def advice(change: str, estimate: Estimate) -> str:
        layout = " ".join(planner.overrides(estimate))
        return f"{change}, in {format_size(estimate.peak_bytes)}: {layout}"

    if found := fitting(workload):
        yield advice("other settings", found)
        return
    inputs = planner.inputs
    if storing.base_dtype is None and not inputs.source.is_random:
        storing = storing._replace(base_dtype=planner.stored_dtype, added_rank=_LORA_RANK)
        if found := fitting(planner.workload(free, storing)):
            yield f"{advice('LoRA', found)} --model.lora.rank={_LORA_RANK}"
    if storing.base_dtype is not None and storing.quantize != "nf4":
        adapters = f" --model.lora.rank={_LORA_RANK}" * bool(storing.added_rank)
        if found := fitting(planner.workload(free, storing._replace(quantize="nf4"))):
            yield f"{advice('LoRA on quantised weights', found)}{adapters} --model.quantize=nf4"
    # The mildest change that fits is looked for only if the most drastic one does.
    shortened = list(_with_shorter_rows(workload))
    for shorter, options in shortened if shortened and fitting(shortened[-1][0]) else ():
        if found := fitting(shorter):
            yield f"{advice('shorter rows', found)} {options}"
            break
    for larger in _with_more_ranks(clusters[0], planner.hardware.rank_counts()[-1]):
        if found := fitting(workload, [larger]):
            hosts = f"{larger.hosts} host(s) of {larger.ranks_per_host} rank(s)"
            yield advice(f"more ranks, on {hosts}", found)
            break


def _with_shorter_rows(workload: Workload) -> Iterator[tuple[Workload, str]]:
    data = workload.data
    most = 1 << (max(data.longest, data.longest_evaluated) - 1).bit_length()
    while (most := most // 2) >= _SHORTEST_ROW:
        shorter = data._replace(
            length=min(data.length, most),
            longest=min(data.longest, most),
            longest_evaluated=min(data.longest_evaluated, most),
            long_length=min(data.long_length, most),
        )
        options = f"--data.seq_len={shorter.length} --data.max_len={most} --data.overlong=truncate"
        yield workload._replace(data=shorter), options


def _with_more_ranks(cluster: Cluster, devices: int) -> Iterator[Cluster]:
    """A host's idle accelerators come first. More ranks on its CPUs would bring no memory."""
    if cluster.is_accelerator and cluster.ranks_per_host < devices:
        yield (cluster := cluster._replace(ranks_per_host=devices))
    while (cluster := cluster._replace(hosts=2 * cluster.hosts)).ranks <= _MOST_RANKS:
        yield cluster
