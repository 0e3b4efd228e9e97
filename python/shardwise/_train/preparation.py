"""What a run settles before it has any weights. A launcher that forks does this once for all."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import yaml

from shardwise._distributed.agreement import all_gather_values, on_every_rank, rank
from shardwise._distributed.cores import count_cores
from shardwise._distributed.devices import fastest_dtype
from shardwise._train import choosing, overview, run_record
from shardwise._train.console import print_once
from shardwise._train.inputs import Inputs
from shardwise._train.recipe import Recipe
from shardwise.errors import InputError

Planning = Callable[[], choosing.Choice]


class Prepared(NamedTuple):
    inputs: Inputs
    start: run_record.RunStart
    plan: dict[str, Any]  # This goes into `plan.json`.


def prepare(
    recipe: Recipe,
    ranks: int,
    device: torch.device,
    call_planner: Callable[[Planning], choosing.Choice] | None = None,
) -> Prepared:
    """A run that cannot fit is refused here, before its weights are even downloaded.

    Args:
        call_planner: A process that will fork the ranks gives this, to plan in another.
    """
    inputs, start = open_inputs(recipe, device.type)
    planning = functools.partial(
        choosing.choose, inputs, start.chosen_for(ranks), ranks, device, call_planner is not None
    )
    choice = planning() if call_planner is None else call_planner(planning)
    with on_every_rank(InputError):
        inputs = inputs.laid_out(choice.values, ranks).with_weights()
    # Only the first rank has the base's checksum, and a replica may have to save without it.
    inputs = replace(inputs, base=all_gather_values(inputs.base if rank() == 0 else None)[0])
    print_once("\n".join([overview.summary(inputs, ranks, device.type), *choice.lines]))
    return Prepared(inputs, start._replace(chosen=choice.values, ranks=ranks), choice.record)


def open_inputs(recipe: Recipe, device_type: str) -> tuple[Inputs, run_record.RunStart]:
    recipe, start = run_record.with_run_defaults(recipe)
    with on_every_rank(InputError):
        inputs = Inputs.open(recipe, start.date, start.revisions, fastest_dtype(device_type))
    return inputs, start


def dry_run(recipe: Recipe, ranks: int, device_type: str) -> None:
    inputs, start = open_inputs(recipe, device_type)
    kept, device = start.chosen_for(ranks), torch.device(device_type)
    choice = choosing.choose(inputs, kept, ranks, device, is_forked=True, is_dry_run=True)
    inputs = inputs.laid_out(choice.values, ranks)
    print_once(yaml.safe_dump(inputs.recipe.model_dump(mode="json"), sort_keys=False))
    print_once("\n".join([overview.summary(inputs, ranks, device_type), *choice.lines]))
    print_once(overview.samples(inputs))


def rank_count_for(recipe: Recipe) -> int:
    """The CPU ranks that `parallel: auto` takes. A run that resumes keeps its own."""
    inputs, start = open_inputs(recipe, "cpu")
    if (
        start.ranks is not None
        and "parallel.shard" in start.chosen
        and start.ranks <= count_cores()
    ):
        return start.ranks
    return choosing.best_rank_count(inputs, torch.device("cpu"))
