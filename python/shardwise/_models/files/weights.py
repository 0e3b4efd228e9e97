"""Fills a sharded model from its files. Each rank reads only its own part."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping

import torch
from torch import nn
from transformers import PreTrainedModel

from shardwise import _C
from shardwise._compat import INITIALISER, buffer_table, optional_weights, parameter_table
from shardwise._dtensor.tensor import DTensor
from shardwise._models.files.adapter_names import is_adapter, unwrapped_name
from shardwise._models.files.stored_names import StoredNames
from shardwise._models.files.weight_files import StoredTensor
from shardwise._nn.changes import Patch
from shardwise._nn.layers import base_of
from shardwise._utils.text import listed
from shardwise.errors import InputError

_CHUNK_ELEMENTS = 1 << 22


class StoredWeights:
    """The tensors of a model's files, as weights of `model`."""

    def __init__(self, model: PreTrainedModel, tensors: Mapping[str, StoredTensor]) -> None:
        self._model = model
        self._tensors = tensors
        self.names = StoredNames(model, tensors)

    def get(self, name: str) -> StoredTensor | None:
        """Returns the stored tensor of a weight, or None if it is missing or needs converting."""
        keys = self.names.plain.get(name)
        return None if keys is None else self._tensors[keys[0]]

    def broken_ties(self) -> dict[str, str]:
        """Finds the weights that the model ties, though the files have different values."""
        own = {unwrapped_name(k): v for k, v in self._model.state_dict(keep_vars=True).items()}
        return {
            target: source
            for target, source in self._model.all_tied_weights_keys.items()
            if target in own and own[target] is own.get(source)
            if (first := self.get(target)) and (second := self.get(source))
            if not are_equal(first, second)
        }

    @torch.no_grad()
    def load(self, overrides: Mapping[str, StoredTensor] | None = None) -> None:
        """Fills the model. Adapters are left as they are, unless `overrides` has their keys."""
        state = self._model.state_dict(keep_vars=True)
        targets = {unwrapped_name(key): state[key] for key in state if not is_adapter(key)}
        filled = set()  # This has ids and not names, so that a tied weight is filled once.

        def fill(name: str, target: torch.Tensor | None, tensor: StoredTensor) -> None:
            if target is not None and id(target) not in filled:
                _fill(name, target, tensor)
                filled.add(id(target))

        for key, tensor in (overrides or {}).items():
            fill(key, state.get(key), tensor)
        for name, keys in self.names.plain.items():
            fill(name, targets.get(name), self._tensors[keys[0]])
        for conversion in self.names.conversions:
            if conversion.name in targets:  # Each is read whole, one at a time.
                for name, whole in conversion.apply(self._tensors).items():
                    fill(name, targets.get(name), StoredTensor.of(whole))

        optional = optional_weights(self._model)
        for name, target in targets.items():
            if id(target) not in filled and any(re.search(one, name) for one in optional):
                fill(name, target, StoredTensor.of(_initial_value(self._model, name)))
        if missing := [name for name, target in targets.items() if id(target) not in filled]:
            raise InputError(
                f"the model's files lack the weights {listed(missing, 3)}; "
                "they must be those of the whole model, head included"
            )
        if broken := [name for name, buffer in self._model.named_buffers() if buffer.isnan().any()]:
            raise InputError(
                f"neither the model's files nor its initialiser fill {listed(broken, 3)}"
            )


def chunks_of(tensor: StoredTensor) -> Iterator[torch.Tensor]:
    """Reads `tensor` a few rows at a time, in fp32."""
    if not tensor.shape:
        yield tensor.read(...).float()
        return
    rows = max(_CHUNK_ELEMENTS // max(math.prod(tensor.shape[1:]), 1), 1)
    for start in range(0, tensor.shape[0], rows):
        yield tensor.read(slice(start, min(start + rows, tensor.shape[0]))).float()


def are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    return first.shape == second.shape and all(
        map(torch.equal, chunks_of(first), chunks_of(second))
    )


def _initial_value(model: PreTrainedModel, name: str) -> torch.Tensor:
    """Runs the model's initialiser for a weight that files may lack, such as a table of sines."""
    path, _, leaf = name.rpartition(".")
    layer = base_of(model.get_submodule(path))
    with Patch() as patch:
        for table in (parameter_table, buffer_table):
            for key, one in table(layer).items():
                if one is not None:
                    patch.set(
                        layer, key, torch.zeros(one.shape, dtype=one.dtype, device="cpu"), table
                    )
        getattr(model, INITIALISER)(layer)
        value: torch.Tensor = getattr(layer, leaf)
    return value


def _fill(name: str, target: torch.Tensor, tensor: StoredTensor) -> None:
    if tensor.shape != tuple(target.shape):
        raise InputError(
            f"the stored weight {name} has shape {tensor.shape}, but config.json makes it "
            f"{tuple(target.shape)}; the files do not belong together"
        )

    def read(index: object) -> torch.Tensor:
        part = tensor.read(index)
        if isinstance(target, nn.Parameter) and part.element_size() == 1 < target.element_size():
            raise InputError(
                f"the weight {name} is stored as {part.dtype}, so the model is quantised and "
                "cannot be trained; use its original"
            )
        return part

    if not isinstance(target, DTensor):
        target.copy_(read(...))
        return
    shard = target.to_local()
    region = _C.region_of(target, target.device_mesh.get_rank())
    for pieces in itertools.product(*map(_pieces, region)):
        in_file, in_shard = zip(*pieces, strict=True) if pieces else (..., ...)
        shard[in_shard].copy_(read(in_file))


def _pieces(ranges: list[tuple[int, int]]) -> Iterator[tuple[slice, slice]]:
    """Each range of indices that a rank holds, and where that lies in its shard."""
    held = 0
    for start, stop in ranges:
        yield slice(start, stop), slice(held, held + stop - start)
        held += stop - start
