"""What `shardwise plan` prints, as a table or as JSON."""

import json
import math
from collections.abc import Iterator
from typing import Any

import torch

from shardwise._distributed.cores import threads_for
from shardwise._planner.search import Estimate
from shardwise._train import advice, overview
from shardwise._train.planning import LAYOUT, Planner
from shardwise._utils.sizes import format_size
from shardwise._utils.text import table

_FORWARD_SHARE = 1 / 3  # Of a step's time.


class PlanReport:
    """The first of the `estimates` is the chosen one, or the smallest if none fits."""

    def __init__(self, planner: Planner, estimates: list[Estimate]) -> None:
        self._planner, self._inputs, self._estimates = planner, planner.inputs, estimates
        self._steps = self._inputs.sampler.last_step(0, 0)
        clusters = list(dict.fromkeys(one.cluster for one in estimates))
        self._remedies = [] if estimates[0].fits else advice.remedies(planner, clusters)

    def as_json(self) -> str:
        candidates, best = list(map(self._entry_for, self._estimates)), self._estimates[0]
        report = {
            "fits": best.fits,
            "chosen": candidates[0],
            "candidates": candidates,
            "limit_bytes": int(best.cluster.memory),
            "missing_bytes": max(math.ceil(best.needed_bytes - best.cluster.memory), 0),
            "advice": self._remedies,
            "steps": self._steps,
            "checkpoint_bytes": round(self._checkpoint_bytes()),
            "disk_bytes": round(self._disk_bytes()),
            "notes": list(self._notes()),
        }
        return json.dumps(report, indent=2)

    def as_text(self) -> str:
        best, memory = self._estimates[0], ("weights", "gradients", "optimizer", "activations")
        header = ["layout", "micro_batch", "recompute", "peak", *memory, "the rest", "step", "run"]
        rows = [[*header, ""], *map(self._row_for, self._estimates)]
        lines = [
            *overview.of_model_and_data(self._inputs),
            f"machine {self._machine(best)}",
            *(f"note    {note}" for note in self._notes()),
            f"\n{table(rows)}\n",
            f"disk    {format_size(self._checkpoint_bytes())} a checkpoint, and up to "
            f"{format_size(self._disk_bytes())} with those that are kept and the export",
        ]
        if best.fits:
            lines.append(f"fits    in the first layout, whose peak comes in {best.phase}")
            lines.append(f"chosen  {' '.join(self._planner.overrides(best))}")
        else:
            lines.append(f"no fit  even in the first layout: {advice.shortfall(best)}")
            lines += (f"try     {remedy}" for remedy in self._remedies)
        return "\n".join(lines)

    def _entry_for(self, estimate: Estimate) -> dict[str, Any]:
        cluster, summary = estimate.cluster, self._inputs.corpus.summary
        tokens = self._inputs.recipe.train.global_batch * summary.tokens / summary.rows
        return {
            "overrides": list(self._planner.overrides(estimate)),
            "fits": estimate.fits,
            "ranks": cluster.ranks,
            "threads": None if cluster.is_accelerator else threads_for(cluster.ranks_per_host),
            "peak_bytes": estimate.peak_bytes,
            "memory": estimate.memory._asdict(),
            "peak_phase": estimate.phase,
            "step_seconds": estimate.step_seconds,
            "tokens_per_s": tokens / estimate.step_seconds,
            "run_seconds": self._run_seconds(estimate),
        }

    def _row_for(self, estimate: Estimate) -> list[str]:
        strategy, cluster = estimate.strategy, estimate.cluster
        ranks = f"{cluster.ranks} rank(s)"
        if not cluster.is_accelerator:
            ranks += f" of {threads_for(cluster.ranks_per_host)} thread(s)"
        degrees = ((name, getattr(strategy, name)) for name in LAYOUT[:-2])
        layout = [ranks, *(f"{name} {size}" for name, size in degrees if size > 1)]
        layout += [str(strategy.schedule)] * (strategy.pipeline != 1)
        layout += ["sequence"] * bool(strategy.sequence)
        layout += ["offload"] * (strategy.activation_budget is not None)
        return [
            ", ".join(layout),
            str(strategy.micro_batch),
            f"{strategy.recompute} of {len(self._inputs.description.text_blocks)}",
            *map(format_size, (estimate.peak_bytes, *estimate.memory)),
            *map(_duration, (estimate.step_seconds, self._run_seconds(estimate))),
            "" if estimate.fits else "does not fit",
        ]

    def _machine(self, estimate: Estimate) -> str:
        cluster, described = estimate.cluster, self._planner.hardware.described
        kind = described.name if described else self._planner.hardware.device.type
        holder = "device" if cluster.is_accelerator else "host"
        return f"{cluster.hosts} host(s), {kind}, with {format_size(cluster.memory)} a {holder}"

    def _notes(self) -> Iterator[str]:
        hardware = self._planner.hardware
        if hardware.is_accelerator or hardware.hosts > 1:
            yield (
                "these are estimates: the planner has been checked only on one host's CPUs, "
                "and not on such hardware"
            )
        else:
            yield "these are estimates, from the model's shapes and this machine's measured rates"
        if obstacle := self._planner.profile.obstacle:
            yield f"the model cannot be traced, so its activations are a rough guess ({obstacle})"

    def _run_seconds(self, estimate: Estimate) -> float:
        """Counts the steps and the evaluations, and neither loading nor the export."""
        train, held_out = self._inputs.recipe.train, self._inputs.eval_corpus
        evaluations = 1 + math.ceil(self._steps / (train.eval_every or self._steps))
        evaluated = evaluations * len(held_out) / train.global_batch if held_out else 0
        return (self._steps + _FORWARD_SHARE * evaluated) * estimate.step_seconds

    def _checkpoint_bytes(self) -> float:
        planner = self._planner
        weights = planner.profile.workload(planner.storing, []).weights
        has_base = planner.storing.base_dtype is not None
        return sum(
            one.stored_bytes * ((2 if one.short_side else 3) if one.is_trained else not has_base)
            for one in weights
        )

    def _disk_bytes(self) -> float:
        """A new checkpoint is whole before an old one goes, and the best one stays besides."""
        recipe = self._inputs.recipe
        saved = math.ceil(self._steps / (recipe.checkpoint.every or self._steps))
        kept = recipe.checkpoint.keep + 1 + (self._inputs.eval_corpus is not None)
        count = kept if recipe.export.which == "best" else min(saved, kept)
        dtype: torch.dtype = getattr(torch, recipe.export.dtype)
        exported: int = self._inputs.model.num_parameters() * dtype.itemsize
        return count * self._checkpoint_bytes() + exported


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.3g} s"
