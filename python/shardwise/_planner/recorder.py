"""Turns the operators of one forward and backward into a trace for each part of the model."""

import collections
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import torch

from shardwise._planner.shapes_only import ShapesOnly, Storage
from shardwise._planner.workload import Allocation, Kind, Operation, Pass, Scaling, Trace

Tensors = Sequence[torch.Tensor]

# For each product, where its left factor is among its tensors. The right one follows it.
_PRODUCTS = {
    **dict.fromkeys(["shardwise::product", "shardwise::frozen_product", "aten::mm"], 0),
    **dict.fromkeys(["aten::bmm", "aten::_grouped_mm"], 0),
    **dict.fromkeys(["shardwise::add_product_", "aten::addmm", "aten::baddbmm"], 1),
}
_OF_ACTIVATIONS = {"aten::bmm", "aten::baddbmm"}  # Attention that is written out uses these.
_CHEAP = {f"shardwise::{name}" for name in ("rms_norm", "layer_norm", "swiglu", "gelu")}
_FUSED_LOSS = "shardwise::linear_cross_entropy_with_gradients"
_BACKWARD_OF_ATTENTION = 2.5  # It makes five products, where forward makes two.


@dataclass
class _Record:
    """What one part has done."""

    storages: list[Storage] = field(default_factory=list)
    backward: int = 0
    operations: list[Operation] = field(default_factory=list)


@dataclass
class _Note:
    """What is known of a storage."""

    scaling: Scaling
    style: str | None = None  # A weight that tensor parallelism splits has "column" or "row".
    is_cheap: bool = False
    is_gradient: bool = False  # Whether it is a weight's, or on its way to being one.
    record: _Record | None = None  # A weight belongs to none.
    born: int = 0
    freed: int | None = None


class TooLongError(Exception):
    """A forward has more operators than the recorder was to take."""


class Recorder:
    """Listens to a `ShapesOnly`.

    Attributes:
        part: The one that is running.
        has_fused_loss: Whether the head has been computed together with the loss.
    """

    def __init__(self, mode: ShapesOnly, part: Hashable, most_operators: float) -> None:
        self._operators_left = most_operators
        self.part = part
        self.has_fused_loss = False
        self._mode = mode
        self._is_backward = False
        self._notes: dict[Storage, _Note] = {}
        self._records = collections.defaultdict[Hashable, _Record](_Record)

    def add_weight(self, weight: torch.Tensor, style: str | None = None) -> None:
        if storage := self._mode.storage_of(weight):
            self._notes[storage] = _Note(Scaling.FIXED, style)

    def begin_backward(self) -> None:
        self._sweep()
        self._is_backward = True
        for record in self._records.values():
            record.backward = len(record.storages)

    def __call__(self, name: str, inputs: Tensors, outputs: Tensors) -> None:
        self._operators_left -= 1
        if self._operators_left < 0 and not self._is_backward:
            raise TooLongError
        record = self._records[self.part]
        self._sweep()
        known = [note for one in inputs if (note := self._note_of(one))]
        weights = [note for note in known if note.scaling == Scaling.FIXED]
        of_result = self._result_of(name, inputs, known, weights)
        for note in known if name not in _PRODUCTS else ():
            note.is_cheap &= self._is_backward
        for output in outputs:
            if (storage := self._mode.storage_of(output)) and storage not in self._notes:
                note = self._notes[storage] = _Note(**vars(of_result))
                note.record, note.born = record, len(record.storages)
                record.storages.append(storage)
        if name == _FUSED_LOSS:
            self.has_fused_loss = True
            for gradient in outputs[2:]:
                if note := self._note_of(gradient):
                    note.scaling, note.is_gradient = Scaling.FIXED, True
        else:
            record.operations.append(self._operation(name, inputs, outputs, known, of_result))

    def trace_of(
        self, part: Hashable, length: int, gradients: Iterable[torch.Tensor], is_block: bool
    ) -> Trace:
        """The search accounts for the `gradients`, and outside of blocks for all work on them."""
        record, final = self._records[part], {*map(self._mode.storage_of, gradients)}
        allocations = []
        for storage in record.storages:
            note = self._notes[storage]
            is_left_out = storage in final or (note.is_gradient and not is_block)
            freed = len(record.storages) + 1 if note.freed is None else note.freed
            size = 0 if is_left_out else storage.bytes
            allocations.append(Allocation(size, note.born, freed, note.scaling, note.is_cheap))
        operations = [
            one
            for one in record.operations
            if is_block or one.in_pass != Pass.WEIGHT or one.kind != Kind.OTHER
        ]
        return Trace(length, allocations, record.backward, operations)

    def _note_of(self, tensor: torch.Tensor) -> _Note | None:
        storage = self._mode.storage_of(tensor)
        return None if storage is None else self._notes.get(storage)

    def _sweep(self) -> None:
        """Notes which storages have gone since the last operator. A saved one outlives forward."""
        for note in filter(None, map(self._notes.get, self._mode.take_freed())):
            if record := note.record:
                note.freed = max(len(record.storages), (record.backward + 1) * self._is_backward)

    def _result_of(
        self, name: str, inputs: Tensors, known: list[_Note], weights: list[_Note]
    ) -> _Note:
        """Follows which tensors grow with the tokens, and which tensor parallelism would split."""
        style = next(filter(None, (note.style for note in weights)), None)
        if weights and len(weights) == sum(one.dim() > 0 for one in inputs):
            is_gradient = any(note.is_gradient for note in weights)
            return _Note(Scaling.FIXED, style, is_gradient=is_gradient)
        # A product of two activations in backward sums over the tokens.
        sums_tokens = name in _PRODUCTS and name not in _OF_ACTIVATIONS and not weights
        if self._is_backward and (sums_tokens or name == "aten::embedding_dense_backward"):
            return _Note(Scaling.FIXED, is_gradient=True)
        if name in _PRODUCTS and style:
            is_split = (style == "row") == self._is_backward
        else:
            is_split = any(note.scaling == Scaling.SPLIT for note in known)
        return _Note(Scaling.SPLIT if is_split else Scaling.WHOLE, is_cheap=name in _CHEAP)

    def _operation(
        self, name: str, inputs: Tensors, outputs: Tensors, known: list[_Note], result: _Note
    ) -> Operation:
        sizes = {True: 0, False: 0}
        for tensor in {id(one): one for one in (*inputs, *outputs)}.values():
            if note := self._note_of(tensor):
                is_looked_up = name == "aten::embedding" and tensor is inputs[0]
                sizes[note.scaling == Scaling.FIXED] += 0 if is_looked_up else tensor.nbytes
        is_split = any(note.style or note.scaling == Scaling.SPLIT for note in known)
        scaling = Scaling.SPLIT if is_split else Scaling.WHOLE
        in_pass = Pass.WEIGHT if result.is_gradient else Pass(self._is_backward)
        kind, flops, keys = Kind.RANDOM if name == "aten::bernoulli_" else Kind.OTHER, 0.0, 0.0
        if name in _PRODUCTS:
            kind = Kind.FROZEN_PRODUCT if "frozen" in name else Kind.PRODUCT
            flops = 2 * inputs[_PRODUCTS[name]].numel() * outputs[0].shape[-1]
            if result.scaling == Scaling.FIXED and not sizes[False]:
                scaling = Scaling.FIXED
        elif "flash_attention" in name:
            kind, (flops, keys) = Kind.ATTENTION, _attention_work(name, inputs)
        return Operation(kind, in_pass, scaling, flops, sizes[False], sizes[True], keys)


def _attention_work(name: str, inputs: Tensors) -> tuple[float, float]:
    """Returns the operations, and the keys that a query sees if fewer would save any."""
    is_backward = "backward" in name
    query, key, value = inputs[is_backward:][:3]
    if name.startswith("shardwise::"):
        first, stop = [one for one in inputs if one.dtype == torch.int64][:2]
        keys = avoidable = float((stop - first).sum()) / stop.numel()
    else:  # ATen's kernel skips nothing under a mask, which is its fourth tensor.
        has_mask = len(inputs) > (6 if is_backward else 3)
        keys, avoidable = key.shape[2] / (1 if has_mask else 2), 1
    flops = 2 * query.shape[:3].numel() * keys * (query.shape[3] + value.shape[3])
    return flops * (_BACKWARD_OF_ATTENTION if is_backward else 1), avoidable
