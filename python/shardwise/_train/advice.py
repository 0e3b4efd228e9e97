"""Says what holds a run's memory, and what would make it fit."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardwise._distributed.cores import MOST_PLANNED_RANKS
from shardwise._planner.cluster import Cluster
from shardwise._planner.search import Estimate, Strategy, search
from shardwise._planner.workload import Workload
from shardwise._train.planning import KEYS, Planner
from shardwise._utils.sizes import format_size

_LORA_RANK = 8
_SHORTEST_ROW = 64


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
    }
    options = " and ".join(change for change, helps in changes.items() if helps)
    otherwise = f"; or else try {options}" if options else ""
    peak, limit = map(format_size, (estimate.peak_bytes, estimate.cluster.memory))
    return (
        f"It was planned to take {peak} of {limit}, in {estimate.phase}: {breakdown(estimate)}. If "
        "other programs hold some of that memory, end them, or give what is left as "
        f"--memory.limit=SIZE{otherwise}. The run then goes on from its last checkpoint. Shorter "
        "rows or LoRA save more, but need another --output"
    )


def remedies(planner: Planner, clusters: Sequence[Cluster]) -> list[str]:
    """Changes of which each makes the run fit, or else a sentence that says that there is none."""
    return list(_remedies(planner, clusters)) or [
        "more memory or a smaller model, since not even short rows and LoRA are enough"
    ]


def _remedies(planner: Planner, clusters: Sequence[Cluster]) -> Iterator[str]:
    inputs, storing = planner.inputs, planner.storing
    free = Strategy(pooled=inputs.recipe.parallel.pooled, may_offload=True)
    workload = planner.workload(free)
    # Each CPU rank takes memory of its own, and brings none.
    fewest = [] if planner.hardware.is_accelerator else [planner.cluster(1)]
    # A run cannot change its adapters or its rows.
    anew = " --output=ANOTHER_FOLDER" * (inputs.resumed is not None)

    def fitting(other: Workload, on: Sequence[Cluster] = (*clusters, *fewest)) -> Estimate | None:
        return next((one for one in search(other, on, free) if one.fits), None)

    def advice(change: str, estimate: Estimate) -> str:
        layout = " ".join(planner.overrides(estimate))
        return f"{change}, in {format_size(estimate.peak_bytes)}: {layout}"

    if found := fitting(workload, clusters) or fitting(workload, fewest):
        yield advice("other settings", found)
        return
    leanest, is_helped, adapters = storing, False, ""
    if storing.base_dtype is None and not inputs.source.is_random:
        leanest = storing._replace(base_dtype=planner.stored_dtype, added_rank=_LORA_RANK)
        adapters = f" --model.lora.rank={_LORA_RANK}"
        if found := fitting(planner.workload(free, leanest)):
            is_helped = True
            yield advice("LoRA", found) + adapters + anew
    if leanest.base_dtype is not None and leanest.quantize != "nf4":
        leanest, adapters = leanest._replace(quantize="nf4"), f"{adapters} --model.quantize=nf4"
        if found := fitting(planner.workload(free, leanest)):
            is_helped = True
            yield advice("LoRA on quantised weights", found) + adapters + anew
    attempts = [("shorter rows", workload, "")]
    if adapters and not is_helped:
        attempts.append(("shorter rows and nf4", planner.workload(free, leanest), adapters))
    for change, whole, more in attempts:
        # The mildest change that fits is looked for only if the most drastic one does.
        shortened = list(_with_shorter_rows(whole))
        if shortened and fitting(shortened[-1][0]):
            tried = ((fitting(shorter), options) for shorter, options in shortened)
            yield next(f"{advice(change, one)} {how}{more}{anew}" for one, how in tried if one)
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
    while (cluster := cluster._replace(hosts=2 * cluster.hosts)).ranks <= MOST_PLANNED_RANKS:
        yield cluster
