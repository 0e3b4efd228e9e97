"""Fills a sharded model from its files. Each rank reads only its own part."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import nn
from transformers import PreTrainedModel

from shardwise import _C
from shardwise._compat import INITIALISER, buffer_table, optional_weights, parameter_table
from shardwise._dtensor.tensor import DTensor
from shardwise._models.files.adapter_names import unwrapped_name
from shardwise._models.files.stored_names import StoredNames
from shardwise._models.files.stored_tensor import StoredTensor
from shardwise._nn import quantized
from shardwise._nn.changes import Patch
from shardwise._nn.layers import base_of
from shardwise._utils.text import listed
from shardwise.errors import InputError


class StoredWeights:
    """The tensors of a model's files, as weights of `model`."""

    def __init__(
        self,
        model: PreTrainedModel,
        tensors: Mapping[str, StoredTensor],
        with_adapters: bool = False,
    ) -> None:
        self._model = model
        self._tensors = tensors
        self.names = names = StoredNames(model, tensors, with_adapters)
        # A conversion may make several weights, which are then asked for one after another. The
        # function must not hold `self`, or the files would stay mapped until a garbage collection.
        self._converted = functools.lru_cache(1)(
            lambda index: names.conversions[index].apply(tensors)
        )

    @functools.cached_property
    def _conversion_of(self) -> dict[str, int]:
        """The index of the conversion that makes each weight which is not stored as it is."""
        on_meta = {
            key: StoredTensor.of(torch.empty(one.shape, device="meta"))
            for key, one in self._tensors.items()
        }
        return {
            name: index
            for index, conversion in enumerate(self.names.conversions)
            for name in conversion.apply(on_meta)
        }

    def has(self, name: str) -> bool:
        return name in self.names.plain or name in self._conversion_of

    def first_part_of(self, name: str) -> StoredTensor:
        """The stored tensor of a weight, or the first of those that it is made from."""
        if (tensor := self.get(name)) is not None:
            return tensor
        keys = self.names.conversions[self._conversion_of[name]].keys
        return self._tensors[next(iter(keys.values()))[0]]

    def values_of(self, name: str) -> StoredTensor:
        """A weight that needs converting is read whole."""
        return self.get(name) or StoredTensor.of(self._converted(self._conversion_of[name])[name])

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
    def load(
        self,
        overrides: Mapping[str, StoredTensor] | None = None,
        advance: Callable[[int], object] = int,
    ) -> None:
        """Fills the model. Adapters stay as they are, unless the files or `overrides` have them.

        `advance` is called with the number of elements of each tensor that has been filled.
        """
        state = self._model.state_dict(keep_vars=True)
        targets = {name: state[key] for key, name in self.names.of_key.items() if key in state}
        filled = set()  # This has ids and not names, so that a tied weight is filled once.

        layers = _quantized_layers(self._model)

        def fill(name: str, target: torch.Tensor | None, tensor: StoredTensor) -> None:
            if target is not None and id(target) not in filled:
                _fill(name, target, tensor, layers.get(id(target)))
                filled.add(id(target))
                advance(target.numel())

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

    @torch.no_grad()
    def load_only(self, names: Mapping[str, str]) -> None:
        """Fills those of the model's keys that `names` has, each with the weight so named."""
        state, layers = self._model.state_dict(keep_vars=True), _quantized_layers(self._model)
        targets = {
            id(state[key]): (name, state[key]) for key, name in names.items() if key in state
        }
        for name, target in targets.values():
            _fill(name, target, self.values_of(name), layers.get(id(target)))


def _quantized_layers(model: nn.Module) -> dict[int, nn.Module]:
    """By the ids of their weights."""
    return {id(layer.weight): layer for layer in model.modules() if quantized.format_of(layer)}


def are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    pairs = zip(first.chunks(), second.chunks(), strict=True)
    return first.shape == second.shape and all(torch.equal(a.float(), b.float()) for a, b in pairs)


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


def _fill(name: str, target: torch.Tensor, tensor: StoredTensor, layer: nn.Module | None) -> None:
    """Given the quantised `layer` whose weight `target` is, this quantises the values."""
    shape = tuple(target.shape) if layer is None else quantized.original_shape(layer)
    if tensor.shape != shape:
        raise InputError(
            f"the stored weight {name} has shape {tensor.shape}, but config.json makes it "
            f"{shape}; the files do not belong together"
        )

    is_for_floats = layer is not None or target.element_size() > 1
    if isinstance(target, nn.Parameter) and is_for_floats and tensor.dtype.itemsize == 1:
        raise InputError(
            f"the weight {name} is stored as {tensor.dtype}, so the model is quantised and "
            "cannot be trained; use its original"
        )
    if layer is not None:
        tensor = StoredTensor.of(quantized.blocks_for(layer, tensor.read(...)))
    read = tensor.read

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
