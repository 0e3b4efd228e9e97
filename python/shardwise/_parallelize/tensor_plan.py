"""Makes a plan for tensor parallelism. A wrong guess costs speed, and never changes a result."""

import enum
import re
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from shardwise import _C
from shardwise._dtensor.tensor import is_dtensor
from shardwise._modules.layers import (
    Linear,
    base_of,
    blocks_of,
    joined,
    linears_in,
    pretrained_models_in,
)
from shardwise._tensor_parallel.styles import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    ShardParameters,
)

# Shapes cannot tell these from a layer that ends a sublayer, if they are square.
_OPENING_NAME = re.compile(r"(^|_)(w?[qkv]|query|key|value|gate|up)(_|$)")
_ROUTER_NAME = re.compile(r"(^|_)(gate|router)$")
# Under Megatron's name for it, a fused weight has each head's query, key and value together.
_INTERLEAVED_NAME = "query_key_value"
# Grouped products take rows that are multiples of 16 bytes long.
_EXPERT_UNIT = 8


class _Role(enum.Enum):
    OPENS = enum.auto()  # Column-parallel: its outputs stay split until a layer closes.
    CLOSES = enum.auto()  # Row-parallel.
    ALONE = enum.auto()  # Column-parallel, with its outputs gathered.


class _Layer(NamedTuple):
    path: str
    linear: Linear
    role: _Role

    @property
    def parent(self) -> str:
        return self.path.rpartition(".")[0]


def derive_plan(
    model: nn.Module, ranks: int, is_sequence_parallel: bool
) -> dict[str, ParallelStyle]:
    """A style for each module's own path."""
    # The second dimension from the end has the positions, or the tokens of a flattened batch.
    between = _C.Shard(-2) if is_sequence_parallel else None
    declared = _declared_roles(model)
    blocks = blocks_of(model) or {"": model}
    plan: dict[str, ParallelStyle] = {}
    for path, block in blocks.items():
        layers = _layers_of(dict(linears_in(block, path)), declared)
        plan |= _styles_for(model, layers, ranks, between)
        widths = [layer.linear.inputs for layer in layers]
        plan |= _expert_styles(block, path, statistics.mode(widths or [0]))

    for path, module in model.named_modules():
        if isinstance(base_of(module), nn.Embedding) and not path.endswith("base_layer"):
            is_within = any(path.startswith(f"{block}.") for block in blocks)
            plan[path] = RowwiseParallel(output_layouts=None if is_within else between)
    outside = [(path, linear) for path, linear in linears_in(model) if path not in plan]
    for path, linear in outside:
        if linear.outputs >= 2 * ranks and not _is_router(path, linear):
            is_head = path == outside[-1][0] and linear.outputs > linear.inputs
            plan[path] = ColwiseParallel(output_layouts=None if is_head else _C.Replicate())
    return {path: plan[path] for path, _ in model.named_modules() if path in plan}


def generalised(path: str, count: int = 0) -> str:
    """With `*` for each index, or for the first `count`, as a model's own plan has it."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", path, count=count)


def _declared_roles(model: nn.Module) -> dict[str, _Role]:
    roles = {}
    for path, pretrained in pretrained_models_in(model).items():
        for pattern, style in (getattr(pretrained, "tp_plan", None) or {}).items():
            if "colwise" in style or "rowwise" in style:
                role = _Role.OPENS if "colwise" in style else _Role.CLOSES
                roles[generalised(joined(path, pattern))] = role
    return roles


def _is_router(path: str, linear: Linear) -> bool:
    return bool(_ROUTER_NAME.search(path.rpartition(".")[2])) and linear.outputs < linear.inputs


def _layers_of(linears: dict[str, Linear], declared: dict[str, _Role]) -> list[_Layer]:
    """Where the model declares nothing, layers open a sublayer until one returns to its width."""
    spoken_for = {pattern.rpartition(".")[0] for pattern in declared}
    layers = []
    width = None  # That of the open sublayer's input.
    for path, linear in linears.items():
        if _is_router(path, linear):
            continue
        parent, _, name = generalised(path).rpartition(".")
        if parent in spoken_for:
            role = declared.get(generalised(path), _Role.ALONE)
        elif width is None or (
            linear.inputs == width and (linear.outputs != width or _OPENING_NAME.search(name))
        ):
            role, width = _Role.OPENS, linear.inputs
        else:
            role, width = _Role.CLOSES, None
        layers.append(_Layer(path, linear, role))
    return layers


def _styles_for(
    model: nn.Module, layers: list[_Layer], ranks: int, between: _C.Shard | None
) -> Iterator[tuple[str, ParallelStyle]]:
    opening: list[_Layer] = []
    for layer in layers:
        if layer.role is _Role.ALONE:
            yield layer.path, ColwiseParallel(output_layouts=_C.Replicate())
        elif layer.role is _Role.OPENS:
            opening.append(layer)
        else:
            width = layer.linear.inputs
            heads = _heads_of(model.get_submodule(opening[0].parent), width) if opening else None
            groups, styles = _sublayer(opening, width, heads, ranks)
            yield from zip((one.path for one in opening), styles, strict=True)
            yield layer.path, RowwiseParallel(output_layouts=between, groups=groups)
            opening = []
    yield from ((layer.path, ColwiseParallel()) for layer in opening)


def _heads_of(module: nn.Module, width: int) -> int | None:
    """For an attention module whose heads' outputs have `width` features together."""

    def first(*names: str) -> int | None:
        values = (getattr(module, name, None) for name in names)
        return next((v for v in values if isinstance(v, int) and v > 0 and width % v == 0), None)

    size = first("v_head_dim", "head_dim", "head_size", "attention_head_size")
    return width // size if size else first("num_heads", "num_attention_heads", "n_heads", "n_head")


def _sublayer(
    opening: list[_Layer], width: int, heads: int | None, ranks: int
) -> tuple[int | None, list[ColwiseParallel]]:
    """The groups into which the closing layer's `width` inputs fall, and the opening styles."""
    outputs = [layer.linear.outputs for layer in opening]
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
        is_whole = len(parts) == 1 or opening[0].path.endswith(_INTERLEAVED_NAME)
        return ColwiseParallel(parts=1 if is_whole else tuple(parts), groups=groups)

    styles = [style(widths)] if is_fused else [style([w]) for w in widths]
    return groups if groups >= ranks else None, styles


def _expert_styles(block: nn.Module, path: str, hidden: int) -> Iterator[tuple[str, ParallelStyle]]:
    """Stacked experts are split along their inner width, as one MLP is."""
    for name, module in block.named_modules():
        stacks: dict[str, Any] = {
            key: weight
            for key, weight in module.named_parameters(recurse=False)
            if weight.dim() == 3 and hidden in weight.shape[1:] and not is_dtensor(weight)
        }
        if len(stacks) == 1 and not hasattr(module, "kernel_size"):
            yield (
                joined(path, name),
                ShardParameters({k: (1, [w.shape[1]], None) for k, w in stacks.items()}),
            )
        if len(stacks) < 2:
            continue
        # They are stacked as Linear's weights are, unless the first shows otherwise.
        *ups, down = stacks
        is_transposed = stacks[ups[0]].shape[2] != hidden or stacks[down].shape[1] != hidden
        inner = stacks[down].shape[1 if is_transposed else 2]
        groups = inner // _EXPERT_UNIT if inner % _EXPERT_UNIT == 0 else None
        splits = {}
        for key, weight in stacks.items():
            dim = 2 if (key == down) != is_transposed else 1
            if weight.shape[dim] % inner == 0:
                splits[key] = dim, (inner,) * (weight.shape[dim] // inner), groups
        yield joined(path, name), ShardParameters(splits)
