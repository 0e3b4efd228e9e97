"""Profiles a model once, and from that makes the workload for any way of storing its weights."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from shardwise._models.description import Description
from shardwise._models.export.export import SHARD_BYTES
from shardwise._models.files.adapter_names import is_adapter, unwrapped_name
from shardwise._models.files.weight_files import MOST_RESIDENT_BYTES
from shardwise._models.pipeline_parts import Parts
from shardwise._nn.layers import base_of
from shardwise._nn.paths import is_within, parent_of
from shardwise._optim.muon import BUCKET_BYTES
from shardwise._parallelize.recomputation import can_recompute, can_recompute_by_block
from shardwise._parallelize.tensor_plan import derive_plan
from shardwise._planner.linear_traces import Layer, joined, trace_of_layers
from shardwise._planner.tracing import EPILOGUE, PROLOGUE, Tracer, Traces, first_of_each_kind
from shardwise._planner.workload import Buffers, Data, Head, Limits, Part, Trace, Weight, Workload
from shardwise._tensor_parallel.styles import RowwiseParallel
from shardwise._utils.input_errors import first_line

_BITS = {"int8": 8.5, "nf4": 4.5}
_PROBED_ROWS = 256  # The probe compares the logits of about this many positions at once.
# A row whose activations take less than this is not worth the time that tracing takes.
_NEGLIGIBLE_BYTES = 2 << 20
_INPUT_SHARE = 0.1  # This share of what a layer of a vision encoder saves is its input.


class Storing(NamedTuple):
    """How a run keeps the model's weights.

    Attributes:
        base_dtype: That of the frozen weights under adapters, if there are any.
        added_rank: If it is given, all weights are frozen and adapters of this rank are added.
    """

    has_muon: bool = False
    base_dtype: torch.dtype | None = None
    quantize: str | None = None
    added_rank: int | None = None


class PictureLoad(NamedTuple):
    share: float  # Of a row's tokens, the most that stand for pictures.
    patches_per_token: float


class Profile:
    """Takes a model on the meta device, with its adapters, and leaves it as it is.

    Attributes:
        obstacle: Why the model could not be traced, so that its description had to serve.
    """

    def __init__(
        self,
        model: nn.Module,
        found: Description,
        dtype: torch.dtype,
        data: Data,
        is_packed: bool,
        pictures: PictureLoad | None = None,
    ) -> None:
        self._model, self._found, self._dtype, self._data = model, found, dtype, data
        self._pictures = pictures
        self._firsts = first_of_each_kind(model, found.text_blocks)
        self._kinds = list(dict.fromkeys(self._firsts.values()))
        self._weights = self._weights_by_part()
        self._styles = dict(self._tensor_styles())
        table = model.get_submodule(found.token_embedding or "").parameters()
        self._classes = len(max(table, key=torch.numel))
        self.obstacle: str | None = None
        lengths = data.length, max(data.longest, data.longest_evaluated, data.length)
        traces = self._traces_at(sorted({*lengths}), is_packed)
        self._usual, self._longest = traces[0], traces[-1]

    def workload(self, storing: Storing, stage_costs: list[float]) -> Workload:
        found = self._found
        head = max(self._weights[EPILOGUE].values(), key=torch.numel, default=None)
        is_head_trained = head is not None and head.requires_grad and not storing.added_rank
        selects_logits = "logits_to_keep" in found.arguments
        probed = min(self._data.length, _PROBED_ROWS) if selects_logits else 2 * self._data.length
        probed *= 2 if self._usual.changes_logits else 1
        encoder_layers = sum(map(found.vision.has, found.blocks)) if found.vision else 0
        return Workload(
            self._part(PROLOGUE, storing),
            [self._part(kind, storing) for kind in self._kinds],
            [self._kinds.index(first) for first in self._firsts.values()],
            self._part(EPILOGUE, storing),
            Head(self._classes, self._usual.has_fused_loss, is_head_trained, probed),
            found.width,
            self._dtype.itemsize,
            self._data,
            self._limits(stage_costs),
            Buffers(MOST_RESIDENT_BYTES, BUCKET_BYTES, SHARD_BYTES),
            min(_INPUT_SHARE + 1 / encoder_layers, 1) if self._is_encoder_trained() else 1,
        )

    def _weights_by_part(self) -> dict[str, dict[str, torch.Tensor]]:
        """A weight outside the blocks belongs to the epilogue only if it is the head's."""
        parts: dict[str, dict[str, torch.Tensor]] = {PROLOGUE: {}, EPILOGUE: {}}
        for path in self._kinds:
            parts[path] = dict(self._model.get_submodule(path).named_parameters(path))
        if head := self._found.head:
            parts[EPILOGUE] = dict(self._model.get_submodule(head).named_parameters(head))
        blocks = map(self._model.get_submodule, self._firsts)
        inner = {weight for block in blocks for weight in block.parameters()}
        for name, weight in self._model.named_parameters():
            if weight not in inner and name not in parts[EPILOGUE]:
                parts[PROLOGUE][name] = weight
        return parts

    def _tensor_styles(self) -> Iterator[tuple[str, str]]:
        plan = derive_plan(self._found, 2, is_sequence_parallel=False)
        for weights in self._weights.values():
            for name, weight in weights.items():
                path, _, leaf = unwrapped_name(name).rpartition(".")
                if path in plan and weight.dim() > 1 and not is_adapter(name):
                    is_row = isinstance(plan[path], RowwiseParallel) or "down" in leaf
                    yield name, "row" if is_row else "column"

    def _traces_at(self, lengths: list[int], is_packed: bool) -> list[Traces]:
        described = [self._described_at(length) for length in lengths]
        saved = {part: one.allocations[0].bytes for part, one in described[-1].of_part.items()}
        in_blocks = sum(saved[first] for first in self._firsts.values())
        if self._kinds and in_blocks > _NEGLIGIBLE_BYTES:
            try:
                tracer = Tracer(self._model, self._found, self._firsts, self._styles, self._dtype)
                return [tracer.trace(length, is_packed) for length in lengths]
            except Exception as error:  # A model may need values, or a library's own kernel.
                self.obstacle = f"{type(error).__name__}: {first_line(error)}"
        return described

    def _described_at(self, length: int) -> Traces:
        traces = dict.fromkeys([PROLOGUE, EPILOGUE], trace_of_layers([], length, 0))
        for path in self._kinds:
            traces[path] = trace_of_layers(self._layers_in(path), length, self._dtype.itemsize)
        return Traces(traces, has_fused_loss=True)

    def _layers_in(self, block: str) -> Iterator[Layer]:
        for path, linear in self._found.linears.items():
            if is_within(path, block):
                yield Layer(linear.inputs, linear.outputs, self._is_trained(path))
        for path, experts in self._found.experts.items():
            for name, (count, *sides) in experts.stacks.items() if is_within(path, block) else ():
                chosen = self._found.experts_per_token or count
                yield Layer(sides[-1], sides[0], self._is_trained(path, name), True, chosen)

    def _with_pictures(self, trace: Trace) -> Trace:
        vision, pictures = self._found.vision, self._pictures
        if vision is None or pictures is None:
            return trace
        layers = []
        for path, linear in self._found.linears.items():
            if vision.has(path):
                is_encoder = vision.part_of(path) == "vision"
                has_backward = self._is_encoder_trained() or not is_encoder
                rows = pictures.share * (pictures.patches_per_token if is_encoder else 1)
                is_trained = self._is_trained(path)
                layers.append(Layer(linear.inputs, linear.outputs, is_trained, has_backward, rows))
        return joined(trace, trace_of_layers(layers, trace.length, self._dtype.itemsize))

    def _is_encoder_trained(self) -> bool:
        vision, weights = self._found.vision, self._weights[PROLOGUE]
        if vision is None or self._pictures is None or not any(map(vision.has, self._found.blocks)):
            return False
        return any(
            vision.part_of(name) == "vision" and weights[name].requires_grad for name in weights
        )

    def _is_trained(self, path: str, name: str = "weight") -> bool:
        return base_of(self._model.get_submodule(path)).get_parameter(name).requires_grad

    def _part(self, part: str, storing: Storing) -> Part:
        names = self._weights[part]
        weights = [one for name in names for one in self._stored(part, name, storing)]
        usual, longest = self._usual.of_part[part], self._longest.of_part[part]
        if part == PROLOGUE:
            usual, longest = self._with_pictures(usual), self._with_pictures(longest)
        sums = sum(self._styles.get(name) == "row" for name in names)
        has_experts = any(weight.is_expert for weight in weights)
        return Part(
            weights, usual, longest, sums, has_experts * (self._found.experts_per_token or 1)
        )

    def _stored(self, part: str, name: str, storing: Storing) -> Iterator[Weight]:
        """Yields the weight, and any adapter that `storing` adds to it."""
        found, tensor = self._found, self._weights[part][name]
        path, elements = parent_of(unwrapped_name(name)), tensor.numel()
        is_trained = tensor.requires_grad and not storing.added_rank
        is_exact = name in found.float32_weights
        stored: float = tensor.element_size()
        compute: float = stored if is_exact else self._dtype.itemsize
        if storing.base_dtype is not None and not (is_trained or is_exact):
            stored = min(stored, storing.base_dtype.itemsize)
            if storing.quantize and tensor.dim() == 2 and path in found.quantizable:
                stored = compute = _BITS[storing.quantize] / 8
        is_matrix = tensor.dim() > 1 and part in self._kinds
        short, long = sorted(tensor.shape[-2:]) if is_matrix else (0, 0)
        yield Weight(
            elements,
            elements * stored,
            elements * compute,
            is_trained,
            is_split=name in self._styles,
            is_expert=path in found.routed_experts and tensor.dim() == 3,
            is_tied=part == EPILOGUE and any(tensor is w for w in self._weights[PROLOGUE].values()),
            short_side=short * (storing.has_muon and is_trained),
            long_side=long,
        )
        if storing.added_rank and is_matrix:
            added = storing.added_rank * (short + long) * tensor.shape[:-2].numel()
            yield Weight(added, added * torch.float32.itemsize, added * self._dtype.itemsize, True)

    def _limits(self, stage_costs: list[float]) -> Limits:
        found, experts = self._found, self._found.routed_experts.values()
        counts = [shape[0] for one in experts for shape in one.stacks.values()]
        of_text = (path for path in found.attention if any(is_within(path, k) for k in self._kinds))
        return Limits(
            heads=math.gcd(*map(self._heads_of, of_text)) or 1,
            experts=1 if any(one.obstacle for one in experts) else min(counts, default=1),
            allows_ranks=not found.layer_drop,
            allows_context=found.context_obstacle is None,
            allows_recomputation=can_recompute(self._model) and bool(self._kinds),
            recomputes_by_block=can_recompute_by_block(self._model, found),
            stage_costs=stage_costs,
        )

    def _heads_of(self, attention: str) -> int:
        """The last layer of an attention module takes the values of all its heads."""
        heads, size, *_ = self._found.attention[attention]
        linears = self._found.linears
        widths = [linears[path].inputs for path in linears if is_within(path, attention)]
        return heads or (widths[-1] // size if widths and size else 1)


def stage_costs_of(model: nn.Module, found: Description, vision_share: float) -> list[float]:
    """There are none for a model that a pipeline cannot cut."""
    with contextlib.suppress(TypeError, ValueError):
        return Parts.of(model, found).costs(vision_share)
    return []
