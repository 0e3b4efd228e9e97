"""Settles a recipe's `auto` keys before a run loads anything, and refuses one that cannot fit."""

import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from shardwise._distributed.agreement import all_gather_values, on_every_rank, rank
from shardwise._parallelize.recomputation import count_recomputed
from shardwise._planner.hardware import Hardware, memory_of
from shardwise._planner.search import Estimate, Strategy
from shardwise._train import advice, out_of_memory
from shardwise._train.inputs import Inputs
from shardwise._train.planning import KEYS, LAYOUT, Planner
from shardwise._utils.sizes import format_size
from shardwise.errors import InputError


class Choice(NamedTuple):
    """What the planner has settled for a run.

    Attributes:
        values: Those of the keys that the recipe has left open.
        record: What `plan.json` gets.
        lines: What the run prints.
    """

    values: dict[str, Any]
    record: dict[str, Any]
    lines: list[str]


def choose(
    inputs: Inputs,
    kept: dict[str, Any],
    ranks: int,
    device: torch.device,
    is_forked: bool,
    is_dry_run: bool = False,
) -> Choice:
    """Takes what a run that resumes has `kept`, as long as that fits. Collective.

    A dry run is not refused, since it may be meant for another machine.
    """
    local = math.gcd(ranks, int(os.environ.get("LOCAL_WORLD_SIZE", ranks)))
    memory = inputs.recipe.memory.limit or min(all_gather_values(memory_of(device)))
    hardware = Hardware(device, memory, ranks // local, may_fork=is_forked)
    choice = None
    with on_every_rank(InputError):
        if rank() == 0:
            choice = _choose(Planner(inputs, hardware), local, kept, is_dry_run)
    [first, *_] = all_gather_values(choice)
    assert first is not None
    return first


def best_rank_count(inputs: Inputs, device: torch.device) -> int:
    """For `parallel: auto`, if no one has said how many ranks to start."""
    hardware = Hardware(device, inputs.recipe.memory.limit or memory_of(device))
    return Planner(inputs, hardware).best_layouts(None, 1)[0].cluster.ranks


def _choose(planner: Planner, local: int, kept: dict[str, Any], is_dry_run: bool) -> Choice:
    is_layout_open = planner.inputs.recipe.parallel.auto
    given, cluster = planner.constraints(is_layout_open), planner.cluster(local)
    open_keys = {name: key for name, key in KEYS.items() if _is_open(name, given, is_layout_open)}
    estimate, lines = None, []
    if earlier := {name: kept[key] for name, key in open_keys.items() if key in kept}:
        resumed = (planner.best([cluster], one) for one in _keeping(planner, given, earlier))
        estimate = next((one for found in resumed for one in found if one.fits), None)
        if estimate is None:
            lines.append("note    the run's earlier plan cannot be kept, so it gets another")
    if estimate is None:
        [estimate] = (
            planner.best_layouts(local, 1) if is_layout_open else planner.best_as_given(local)
        )

    values = planner.values_of(estimate.strategy)
    lines.append(f"plan    {_described(values, planner)}; {_memory_in(estimate)}")
    if not estimate.fits:
        problem = advice.shortfall(estimate)
        if not is_dry_run:
            raise InputError(_refusal(problem, advice.remedies(planner, [cluster])))
        lines.append(f"warning the run would not fit on this machine: {problem}")
    record = {
        "ranks": cluster.ranks,
        "settings": values,
        "peak_bytes": estimate.peak_bytes,
        "memory": estimate.memory._asdict(),
        "limit_bytes": int(cluster.memory),
        out_of_memory.KEY: advice.after_running_out(estimate, values),
    }
    return Choice({key: values[key] for key in open_keys.values()}, record, lines)


def _is_open(name: str, given: Strategy, is_layout_open: bool) -> bool:
    if name == "activation_budget":
        return given.may_offload
    return getattr(given, name) is None and (is_layout_open or name not in LAYOUT)


def _keeping(planner: Planner, given: Strategy, earlier: dict[str, Any]) -> Iterator[Strategy]:
    """If memory has shrunk, more recomputation comes first, since that changes no bit."""
    same = given._replace(**earlier, may_offload=False)
    found = planner.inputs.description
    yield same._replace(recompute=same.recompute and count_recomputed(same.recompute, found))
    yield same._replace(recompute=given.recompute)


def _described(values: dict[str, Any], planner: Planner) -> str:
    recompute, budget = values[KEYS["recompute"]], values[KEYS["activation_budget"]]
    blocks = len(planner.inputs.description.text_blocks)
    count = "all" if recompute is True else recompute
    parts = [
        f"micro_batch {values[KEYS['micro_batch']]}",
        f"recompute {count} of {blocks} blocks" if recompute else "no recomputation",
    ]
    return ", ".join(parts + ([f"offload beyond {format_size(budget)}"] if budget else []))


def _memory_in(estimate: Estimate) -> str:
    return f"about {format_size(estimate.peak_bytes)} of {format_size(estimate.cluster.memory)}"


def _refusal(problem: str, remedies: list[str]) -> str:
    lead = f"the run does not fit: {problem}. It would with"
    ending = "If there is more memory than that, say so with --memory.limit=SIZE"
    return "\n".join([lead, *(f"  {remedy}" for remedy in remedies), ending])
