"""Says what holds a run's memory, and what would make it fit."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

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
    return _Advisor(planner, clusters).remedies() or [
        "more memory or a smaller model, since not even short rows and LoRA are enough"
    ]


class _Change(NamedTuple):
    name: str
    workload: Workload
    options: tuple[str, ...] = ()


class _Advisor:
    """Plans the run again after each change, with all keys of its strategy open."""

    def __init__(self, planner: Planner, clusters: Sequence[Cluster]) -> None:
        self._planner, self._clusters = planner, clusters
        self._free = Strategy(pooled=planner.inputs.recipe.parallel.pooled, may_offload=True)
        self._workload = planner.workload(self._free)
        # Each CPU rank takes memory of its own, and brings none.
        self._fewest = [] if planner.hardware.is_accelerator else [planner.cluster(1)]

    def remedies(self) -> list[str]:
        settings = _Change("other settings", self._workload)
        if advice := self._try(settings, self._clusters) or self._try(settings, self._fewest):
            return [advice]
        leaner = list(self._leaner_weights())
        of_weights = list(filter(None, map(self._try, leaner)))
        of_rows = self._shorter_rows(_Change("shorter rows", self._workload))
        if leaner and not (of_weights or of_rows):
            of_rows = self._shorter_rows(leaner[-1]._replace(name="shorter rows and nf4"))
        return [*of_weights, *filter(None, [of_rows, self._more_ranks()])]

    def _leaner_weights(self) -> Iterator[_Change]:
        planner, storing = self._planner, self._planner.storing
        options: tuple[str, ...] = ()
        if storing.base_dtype is None and not planner.inputs.source.is_random:
            storing = storing._replace(base_dtype=planner.stored_dtype, added_rank=_LORA_RANK)
            options = (f"--model.lora.rank={_LORA_RANK}",)
            yield _Change("LoRA", planner.workload(self._free, storing), options)
        if storing.base_dtype is not None and storing.quantize != "nf4":
            workload = planner.workload(self._free, storing._replace(quantize="nf4"))
            yield _Change("LoRA on quantised weights", workload, (*options, "--model.quantize=nf4"))

    def _shorter_rows(self, change: _Change) -> str | None:
        """The mildest cut that fits is looked for only if the most drastic one does."""
        cuts = list(_with_shorter_rows(change))
        is_enough = bool(cuts) and self._try(cuts[-1]) is not None
        return next(filter(None, map(self._try, cuts))) if is_enough else None

    def _more_ranks(self) -> str | None:
        devices = self._planner.hardware.rank_counts()[-1]
        for larger in _with_more_ranks(self._clusters[0], devices):
            name = f"more ranks, on {larger.hosts} host(s) of {larger.ranks_per_host} rank(s)"
            if advice := self._try(_Change(name, self._workload), [larger]):
                return advice
        return None

    def _try(self, change: _Change, clusters: Sequence[Cluster] | None = None) -> str | None:
        """Returns the advice, if the run then fits."""
        clusters = [*self._clusters, *self._fewest] if clusters is None else clusters
        found = search(change.workload, clusters, self._free)
        if not found or not found[0].fits:
            return None
        options = [*self._planner.overrides(found[0]), *change.options]
        # A run cannot change its adapters or its rows.
        if change.options and self._planner.inputs.resumed is not None:
            options.append("--output=ANOTHER_FOLDER")
        return f"{change.name}, in {format_size(found[0].peak_bytes)}: {' '.join(options)}"


def _with_shorter_rows(change: _Change) -> Iterator[_Change]:
    data = change.workload.data
    most = 1 << (max(data.longest, data.longest_evaluated) - 1).bit_length()
    while (most := most // 2) >= _SHORTEST_ROW:
        shorter = data._replace(
            length=min(data.length, most),
            longest=min(data.longest, most),
            longest_evaluated=min(data.longest_evaluated, most),
            long_length=min(data.long_length, most),
        )
        lengths = f"--data.seq_len={shorter.length}", f"--data.max_len={most}"
        options = *lengths, "--data.overlong=truncate", *change.options
        yield _Change(change.name, change.workload._replace(data=shorter), options)


def _with_more_ranks(cluster: Cluster, devices: int) -> Iterator[Cluster]:
    """A host's idle accelerators come first. More ranks on its CPUs would bring no memory."""
    if cluster.is_accelerator and cluster.ranks_per_host < devices:
        yield (cluster := cluster._replace(ranks_per_host=devices))
    while (cluster := cluster._replace(hosts=2 * cluster.hosts)).ranks <= MOST_PLANNED_RANKS:
        yield cluster
