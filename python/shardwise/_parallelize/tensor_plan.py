"""Makes a plan for tensor parallelism. A wrong guess costs speed, and never changes a result."""

import statistics
from collections.abc import Iterator

from shardwise import _C
from shardwise._models.description import Attention, Description, Experts, Linear
from shardwise._models.families import INPUT_PROJECTION, INTERLEAVED_QKV
from shardwise._nn.layers import is_within
from shardwise._tensor_parallel.styles import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    ShardParameters,
)

# Grouped products take rows that are multiples of 16 bytes long.
_EXPERT_UNIT = 8

Linears = dict[str, Linear]


def derive_plan(
    model: Description, ranks: int, is_sequence_parallel: bool
) -> dict[str, ParallelStyle]:
    """A style for each module's own path."""
    # The second dimension from the end has the positions, or the tokens of a flattened batch.
    between = _C.Shard(-2) if is_sequence_parallel else None
    blocks = model.blocks or [""]
    plan: dict[str, ParallelStyle] = {}
    for block in blocks:
        inner = {
            p: one for p, one in model.linears.items() if is_within(p, block) and not one.is_router
        }
        plan |= _styles_for(_with_splits(inner), model.attention, ranks, between)
        hidden = statistics.mode([linear.inputs for linear in inner.values()] or [0])
        for path, experts in model.experts.items():
            if is_within(path, block) and (style := _style_for_experts(experts, hidden)):
                plan[path] = style

    for path in model.embeddings:
        if model.classes[path] != "EmbeddingBag":
            is_inner = any(is_within(path, block) for block in model.blocks)
            plan[path] = RowwiseParallel(output_layouts=None if is_inner else between)
    outside = [(path, linear) for path, linear in model.linears.items() if path not in plan]
    for path, linear in outside:
        if linear.outputs >= 2 * ranks and not linear.is_router:
            is_head = path == outside[-1][0] and linear.outputs > linear.inputs
            plan[path] = ColwiseParallel(output_layouts=None if is_head else _C.Replicate())
    return {path: plan[path] for path in model.classes if path in plan}


def _with_splits(linears: Linears) -> Iterator[tuple[str, Linear]]:
    """Where the model has no plan, layers are column-parallel until one returns to their width."""
    width = None  # That of the present sublayer's input.
    for path, linear in linears.items():
        is_named_so = INPUT_PROJECTION.search(path.rpartition(".")[2])
        if linear.split is not None:
            yield path, linear
        elif width is None or (linear.inputs == width and (linear.outputs != width or is_named_so)):
            width = linear.inputs
            yield path, linear._replace(split="column")
        else:
            width = None
            yield path, linear._replace(split="row")


def _styles_for(
    linears: Iterator[tuple[str, Linear]],
    attention: dict[str, Attention],
    ranks: int,
    between: _C.Shard | None,
) -> Iterator[tuple[str, ParallelStyle]]:
    columns: Linears = {}  # Their outputs stay split until a row-parallel layer takes them.
    for path, linear in linears:
        if linear.split == "gathered":
            yield path, ColwiseParallel(output_layouts=_C.Replicate())
        elif linear.split == "column":
            columns[path] = linear
        else:
            owner = attention.get(next(iter(columns)).rpartition(".")[0]) if columns else None
            groups, styles = _sublayer(
                columns, linear.inputs, _heads_of(owner, linear.inputs), ranks
            )
            yield from zip(columns, styles, strict=True)
            yield path, RowwiseParallel(output_layouts=between, groups=groups)
            columns = {}
    yield from ((path, ColwiseParallel()) for path in columns)


def _heads_of(attention: Attention | None, width: int) -> int | None:
    """For attention whose heads' outputs have `width` features together."""
    heads, size, _ = attention or (None, None, None)
    if size and width % size == 0:
        return width // size
    return heads if heads and width % heads == 0 else None


def _sublayer(
    columns: Linears, width: int, heads: int | None, ranks: int
) -> tuple[int | None, list[ColwiseParallel]]:
    """The groups into which a row-parallel layer's `width` inputs fall, and the columns' styles."""
    outputs = [linear.outputs for linear in columns.values()]
    if heads is None:
        return None, [ColwiseParallel(parts=2 if outputs == [2 * width] else 1) for _ in outputs]

    size = width // heads
    is_fused = len(outputs) == 1 and outputs[0] > width and (outputs[0] - width) % (2 * size) == 0
    widths = [width, *2 * [(outputs[0] - width) // 2]] if is_fused else outputs
    shared = min([heads, *(w // size for w in widths if w % size == 0 and width % w == 0)])
    # Query heads stay with their key head if that is even, or if one weight has both.
    groups = shared if shared % ranks == 0 or (is_fused and shared >= ranks) else heads

    def style(parts: list[int]) -> ColwiseParallel:
        if groups < ranks or any(part % groups or part // groups < size for part in parts):
            return ColwiseParallel(output_layouts=_C.Replicate())
        is_whole = len(parts) == 1 or next(iter(columns)).endswith(INTERLEAVED_QKV)
        return ColwiseParallel(parts=1 if is_whole else tuple(parts), groups=groups)

    styles = [style(widths)] if is_fused else [style([w]) for w in widths]
    return groups if groups >= ranks else None, styles


def _style_for_experts(experts: Experts, hidden: int) -> ParallelStyle | None:
    """Stacked experts are split along their inner width, as one MLP is."""
    stacks = {name: shape for name, shape in experts.stacks.items() if hidden in shape[1:]}
    if len(stacks) < 2:
        splits = {name: (1, [shape[1]], None) for name, shape in stacks.items()}
        return ShardParameters(splits) if splits else None
    # They are stacked as Linear's weights are, unless the first shows otherwise.
    first, *_, down = stacks
    is_transposed = stacks[first][2] != hidden or stacks[down][1] != hidden
    inner = stacks[down][1 if is_transposed else 2]
    groups = inner // _EXPERT_UNIT if inner % _EXPERT_UNIT == 0 else None
    dims = {name: 2 if (name == down) != is_transposed else 1 for name in stacks}
    sizes = {name: stacks[name][dim] for name, dim in dims.items()}
    return ShardParameters(
        {
            k: (dims[k], (inner,) * (size // inner), groups)
            for k, size in sizes.items()
            if size % inner == 0
        }
    )
