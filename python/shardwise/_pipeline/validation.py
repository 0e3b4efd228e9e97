"""Before a step, the ranks compare their calls, so that none refuses one alone."""

import torch

from shardwise._checks.batches import check_batch, inputs_of
from shardwise._distributed.agreement import all_gather_values, on_every_rank
from shardwise._pipeline.batch import Batch, Shapes, microbatch_sizes
from shardwise._pipeline.pipeline import Pipeline


def validate_step(
    pipeline: Pipeline, batch: Batch, *, has_backward: bool, is_split_model: bool
) -> tuple[list[Shapes], list[int]]:
    """Each rank's shapes, and the microbatches' rows. Raises on all ranks or on none."""
    mode = "step" if has_backward else "eval"
    mode += " with gradients off" if has_backward and not torch.is_grad_enabled() else ""
    own = batch.shapes(), pipeline.describe_ties(), mode
    all_shapes, ties, modes = map(list, zip(*all_gather_values(own, pipeline.mesh), strict=True))
    companions = pipeline.companions()
    with on_every_rank(ValueError, companions):  # The pipeline's own ranks have the same facts.
        _check_modes(modes)
        _check_ties(ties)
        sizes = microbatch_sizes(all_shapes, pipeline.plan.microbatches)
        if is_split_model:
            _check_inputs(all_shapes, pipeline.plan.placement, has_backward)
    counts = {len(sizes)}
    for group in companions:
        counts = counts.union(*all_gather_values(counts, group))
    if len(counts) > 1:
        raise ValueError(
            f"ranks that share a stage's weights have {min(counts)} and {max(counts)} "
            f"microbatches; give each {max(counts)} or more rows, if need be with no labels"
        )
    return all_shapes, sizes


def check_same_batch(pipeline: Pipeline, batch: Batch, is_split_model: bool) -> None:
    """Keeps one batch's inputs from being trained towards another's labels. Collective.

    Of a user's own stages, each may get other keywords, and those in between read nothing else.
    """
    mesh, placement = pipeline.mesh, pipeline.plan.placement
    inputs = {}
    if is_split_model or mesh.get_local_rank() in (placement[0], placement[-1]):
        keywords = batch.kwargs if is_split_model else {}
        inputs = inputs_of(batch.args, keywords | {"target": batch.target})
    check_batch(inputs, mesh, "a pipeline", pipeline.companions())


def _check_modes(modes: list[str]) -> None:
    if "step with gradients off" in modes:
        raise ValueError("step needs gradients, but they are switched off; call eval instead")
    if len(set(modes)) > 1:
        raise ValueError(f"the ranks of a pipeline must make the same call, but these are {modes}")


def _check_ties(ties: list[dict[str, str]]) -> None:
    seen: dict[str, str] = {}
    for key, description in (entry for of_rank in ties for entry in of_rank.items()):
        if seen.setdefault(key, description) != description or "PyTorch's" in description:
            raise ValueError(
                f"the tied weight {key} is {seen[key]} in one stage and {description} in another; "
                "shard it alike in both, with shardwise's own functions"
            )


def _check_inputs(all_shapes: list[Shapes], placement: list[int], needs_target: bool) -> None:
    first = all_shapes[placement[0]]
    for shapes in all_shapes:
        if odd := [name for name in shapes if name != "target" and shapes[name] != first.get(name)]:
            raise ValueError(
                f"{odd[0]} has shapes {shapes[odd[0]]} in one stage, but {first.get(odd[0])} in "
                "the first; pass a split model the same inputs on all ranks, or only on the first"
            )
    if needs_target and "target" not in all_shapes[placement[-1]]:
        raise ValueError("the last stage has no labels; pass target= or labels= on its rank")
