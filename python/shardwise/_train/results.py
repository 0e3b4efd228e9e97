"""Chooses the checkpoint that a run exports, and exports it unless that is done already."""

import torch
import torch.distributed as dist

from shardwise._distributed.agreement import all_gather_values
from shardwise._models.export import export
from shardwise._train import card, output
from shardwise._train.console import print_once
from shardwise._train.inputs import Inputs
from shardwise._train.progress import Progress


def export_model(inputs: Inputs, progress: Progress, best: tuple[int, float] | None) -> None:
    """`best` is the step and the loss of the best checkpoint. Collective."""
    recipe, is_first = inputs.recipe, dist.get_rank() == 0
    folder, step = recipe.output, _step_to_export(inputs, progress, best)
    model, plan = folder / output.MODEL, output.ExportPlan(step, progress.step, recipe.export.dtype)
    if all_gather_values(is_first and output.is_exported(folder, plan))[0]:
        print_once(f"done    all {progress.step} steps, and {model} has the result")
        return
    options = export.Options(
        dtype=getattr(torch, plan.dtype),
        base=inputs.base["name"] if inputs.base else None,
        trusts_code=recipe.model.trust_remote_code,
        card=card.of_run(inputs, progress, step) if is_first else None,
    )
    checkpoint, previous = output.checkpoint_of(folder, step), output.exported_files(folder)
    written = export.export(checkpoint, model, folder / output.ADAPTER, options, previous)
    if is_first:
        output.note_export(folder, plan, written)
    print_once(f"saved   {model}")


def _step_to_export(inputs: Inputs, progress: Progress, best: tuple[int, float] | None) -> int:
    if inputs.recipe.export.which == "last":
        return progress.step
    if best is None:
        print_once("note    no checkpoint has an evaluation loss, so the last is exported")
        return progress.step
    step, loss = best
    print_once(f"best    step {step}, with an evaluation loss of {loss:.4f}")
    losses = output.eval_losses_in(inputs.recipe.output, progress.eval_data_since)
    if (lowest := min(losses.values(), default=loss)) < loss:
        print_once(f"note    {lowest:.4f} was lower, but came before export.which was best")
    if progress.baseline is not None and progress.baseline < loss:
        print_once(f"note    the model had {progress.baseline:.4f} before training, which is lower")
    return step
