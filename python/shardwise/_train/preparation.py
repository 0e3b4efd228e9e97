"""What a run settles before it has any weights. A launcher that forks does this once for all.

Ranks that take over from others then read none of the user's files, which may have changed or gone.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import yaml

from shardwise._distributed.agreement import all_gather_values, on_every_rank, rank
from shardwise._distributed.cores import count_cores
from shardwise._distributed.devices import fastest_dtype
from shardwise._models.export import export, passthrough
from shardwise._models.loading.base import narrow
from shardwise._parallelize.layout import replicas_of
from shardwise._train import choosing, output, overview, run_record
from shardwise._train.console import print_once
from shardwise._train.inputs import Inputs
from shardwise._train.recipe import Recipe
from shardwise.errors import InputError

_MOST_RESCUERS = 8  # The first rank of each holds the files for the export.

Planning = Callable[[], choosing.Choice]


class Prepared(NamedTuple):
    inputs: Inputs
    identity: run_record.Identity
    plan: dict[str, Any]  # This goes into `plan.json`.
    replicas: list[list[int]]  # Those that may save for a lost rank.
    tokenizer_files: export.Tensors  # Only a rank that may be the first to save has them.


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

    replicas, tokenizer_files = replicas_of(inputs.recipe.parallel, ranks), {}
    replicas = replicas[:: 1 + (len(replicas) - 1) // _MOST_RESCUERS] if replicas else []
    with on_every_rank(InputError):
        if inputs.base is not None:
            narrow(
                inputs.model, inputs.source, inputs.base["weights"], inputs.recipe.model.quantize
            )
        if rank() in (0, *(first for first, *_ in replicas)):
            _keep_passthrough(inputs)
            tokenizer_files = _tokenizer_files(inputs)
    identity = run_record.identity_of(inputs, start._replace(chosen=choice.values, ranks=ranks))
    return Prepared(inputs, identity, choice.record, replicas, tokenizer_files)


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


def _keep_passthrough(inputs: Inputs) -> None:
    folder, origins = inputs.recipe.output, itertools.chain(*inputs.origins)
    data = [path for origin in origins for path in (origin.path, *origin.files)]
    resumed = reader.folder if (reader := output.newest_manifest(folder)) else None
    for note in passthrough.attach(inputs.model, inputs.source, folder, data, resumed):
        print_once(f"note    {note}")


def _tokenizer_files(inputs: Inputs) -> export.Tensors:
    """With them come those of the processor, where it may differ from the base model's."""
    if inputs.pictures is not None:
        processor = inputs.pictures.processor.own
        return export.files_of(processor, processor.image_processor)
    of_adapter = inputs.source.processor_files_of_adapter().items()
    return export.files_of(inputs.source.tokenizer) | {
        k: passthrough.tensor_of(v) for k, v in of_adapter
    }
