"""Which of a model's weights each tensor in its files stands for, by transformers' own rules."""

import copy
import functools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from shardwise._compat import WEIGHT_CONVERSIONS
from shardwise._models.files.adapter_names import is_adapter, unwrapped_name
from shardwise._models.files.stored_tensor import StoredTensor
from shardwise._nn.missing import as_unsplit

Tensors = dict[str, torch.Tensor]


@dataclass
class Conversion:
    """Makes some of a model's weights from stored tensors, as it stacks experts, and back again.

    Attributes:
        name: The name of the first weight that it makes.
        keys: The keys of the stored tensors, by the converter's pattern that they match.
    """

    model: PreTrainedModel
    converter: WeightConverter
    name: str
    keys: dict[str, list[str]] = field(default_factory=dict)

    def apply(self, stored: Mapping[str, StoredTensor]) -> Tensors:
        converter = copy.deepcopy(self.converter)
        for pattern, keys in self.keys.items():
            for key in keys:
                read_later: Any = functools.partial(stored[key].read, ...)
                converter.add_tensor(self.name, key, pattern, read_later)
        made = converter.convert(self.name, model=self.model, config=self.model.config)
        return {name: one[0] if isinstance(one, list) else one for name, one in made.items()}

    def revert(self, weights: Tensors) -> Tensors:
        """The stored tensors from which `apply` would make `weights`."""
        model: Any = copy.copy(self.model)
        setattr(model, WEIGHT_CONVERSIONS, [self.converter])
        reverted = revert_weight_conversion(model, weights)
        keys = {pattern: iter(keys) for pattern, keys in self.keys.items()}
        return {
            next(keys[str(self.converter.rename_source_key(name)[1])]): reverted[name]
            for name in sorted(reverted, key=dot_natural_key)
        }


class StoredNames:
    """Sorts the keys in a model's files by the weights that they stand for.

    The files are those of the model without adapters, unless they are `with_adapters`.

    Attributes:
        of_key: The name of each weight that the files should have, by its key in the state dict.
        plain: For each weight that is stored as it is, its keys. The first one counts.
        conversions: How the other weights are made from stored tensors.
        unused: The keys that stand for no weight of the model.
    """

    def __init__(
        self, model: PreTrainedModel, keys: Collection[str], with_adapters: bool = False
    ) -> None:
        with as_unsplit(model):
            state = model.state_dict()
            transforms = get_model_conversion_mapping(model)
        self._model = model
        if with_adapters:
            self.of_key = {key: key for key in state}
        else:
            self.of_key = {key: unwrapped_name(key) for key in state if not is_adapter(key)}
        self._names = dict.fromkeys(self.of_key.values(), True)
        self._renamings = [one for one in transforms if isinstance(one, WeightRenaming)]
        self._converters = [one for one in transforms if isinstance(one, WeightConverter)]
        by_pattern = {pattern: one for one in self._converters for pattern in one.source_patterns}

        self.plain: dict[str, list[str]] = {}
        self.unused: list[str] = []
        conversions: dict[str, Conversion] = {}
        prefix = self._prefix_among(keys)
        for key in sorted(keys, key=dot_natural_key):
            name, pattern = self._place_of(key.removeprefix(prefix))
            if name not in self._names:
                self.unused.append(key)
            elif pattern is None:
                self.plain.setdefault(name, []).append(key)
            else:
                conversions.setdefault(name, Conversion(model, by_pattern[pattern], name))
                conversions[name].keys.setdefault(pattern, []).append(key)
        self.conversions = list(conversions.values())

    def _place_of(self, key: str) -> tuple[str, str | None]:
        """The weight's name, and the pattern of the converter that makes it, if any does."""
        prefix = self._model.base_model_prefix
        name, pattern = rename_source_key(
            key, self._renamings, self._converters, prefix, self._names
        )
        if name not in self._names and key in self._names:
            return rename_source_key(key, [], [], prefix, self._names)
        return name, pattern

    def _prefix_among(self, keys: Collection[str]) -> str:
        """Finds the prefix under which a larger model, such as Emu3, keeps its language model."""

        def count_used(keys: Iterable[str]) -> int:
            return sum(self._place_of(key)[0] in self._names for key in keys)

        if any(count_used([key]) for key in keys):
            return ""
        prefixes = sorted({key.partition(".")[0] + "." for key in keys})
        return max(
            prefixes, key=lambda one: count_used(key.removeprefix(one) for key in keys), default=""
        )
