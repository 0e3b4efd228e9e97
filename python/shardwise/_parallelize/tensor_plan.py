"""Makes a plan for tensor parallelism. A wrong guess costs speed, and never changes a result."""

import statistics
from collections.abc import Iterator

from shardwise import _C
from shardwise._models.description import Description, Linear
from shardwise._models.families import INPUT_PROJECTION, INTERLEAVED_QKV
from shardwise._nn.paths import is_within
from shardwise._nn.saving import PROMPT_ENCODER
from shardwise._tensor_parallel.styles import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    ShardParameters,
)


def derive_plan(
    model: Description, ranks: int, is_sequence_parallel: bool
) -> dict[str, ParallelStyle]:
    """Returns the styles by the exact paths of their modules, with no wildcards."""
    # The second dimension from the end has the positions, or the tokens of a flattened batch.
    between = _C.Shard(-2) if is_sequence_parallel else None
    plan: dict[str, ParallelStyle] = {}
    splittable = {path: linear for path, linear in model.linears.items() if not linear.is_router}
    for block in model.blocks or [""]:
        inner = {path: linear for path, linear in splittable.items() if is_within(path, block)}
        plan |= _styles_for(inner, model, ranks, between)
        hidden = statistics.mode([linear.inputs for linear in inner.values()] or [0])
        for path, experts in model.experts.items():
            if is_within(path, block) and (splits := _C.split_experts(experts.stacks, hidden)):
                plan[path] = ShardParameters(splits)

    for path in model.embeddings:
        if model.classes[path] != "EmbeddingBag":
            is_inner = any(is_within(path, block) for block in model.blocks)
            plan[path] = RowwiseParallel(output_layouts=None if is_inner else between)
    outside = [(path, linear) for path, linear in model.linears.items() if path not in plan]
    for path, linear in outside:
        if linear.outputs >= 2 * ranks and not linear.is_router:
            is_head = path == outside[-1][0] and linear.outputs > linear.inputs
            plan[path] = ColwiseParallel(output_layouts=None if is_head else _C.Replicate())
    paths = (path for path in model.classes if not is_within(path, PROMPT_ENCODER))
    return {path: plan[path] for path in paths if path in plan}


def _styles_for(
    linears: dict[str, Linear], model: Description, ranks: int, between: _C.Shard | None
) -> Iterator[tuple[str, ParallelStyle]]:
    """Styles one block's linear layers. The outputs of its sublayers are placed as `between`."""
    layers = []
    for path, linear in linears.items():
        owner, _, name = path.rpartition(".")
        is_input, is_interleaved = bool(INPUT_PROJECTION.search(name)), INTERLEAVED_QKV in name
        layers.append((linear, model.attention.get(owner), is_input, is_interleaved))
    for path, (kind, parts, groups) in zip(linears, _C.split_linears(layers, ranks), strict=True):
        if kind == "row":
            yield path, RowwiseParallel(output_layouts=between, groups=groups)
        else:
            layout = _C.Replicate() if kind == "gathered" else None
            yield path, ColwiseParallel(output_layouts=layout, parts=parts, groups=groups)
