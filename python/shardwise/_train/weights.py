"""Fills a sharded model from its files. Each rank reads only its own rows."""

import copy
import functools
import re
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from shardwise._dtensor import DTensor
from shardwise._train.problems import InputError
from shardwise._train.source import StoredTensor


@torch.no_grad()
def load_weights(model: PreTrainedModel, stored: dict[str, StoredTensor]) -> str:
    """Returns the names of stored weights that the model does not have, if any."""
    unused = []
    expected = [r"rotary_emb\.inv_freq", *(model._keys_to_ignore_on_load_unexpected or ())]
    targets = model.state_dict(keep_vars=True)
    unfilled = {id(target) for target in targets.values()}
    for name, tensor in _under_model_names(model, stored):
        target = targets.get(name)
        if target is None and not any(re.search(pattern, name) for pattern in expected):
            unused.append(name)
        if target is None or id(target) not in unfilled:  # Or tied to one that is filled.
            continue
        if tensor.shape != tuple(target.shape):
            raise InputError(
                f"the stored weight {name} has shape {tensor.shape}, but config.json makes it "
                f"{tuple(target.shape)}; the files do not belong together"
            )
        _fill(target, tensor)
        unfilled.remove(id(target))

    if missing := [name for name, target in targets.items() if id(target) in unfilled]:
        raise InputError(
            f"the model's files lack the weights {_listed(missing)}; "
            "model.name must be a whole causal language model"
        )
    if broken := [name for name, buffer in model.named_buffers() if buffer.isnan().any()]:
        raise InputError(f"neither the model's files nor its initialiser fill {_listed(broken)}")
    return _listed(unused)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _fill(target: torch.Tensor, tensor: StoredTensor) -> None:
    if not isinstance(target, DTensor):
        target.copy_(tensor.read(...))
        return
    shard = target.to_local()
    if target.ndim == 0:
        shard.copy_(tensor.read(...))
    elif shard.numel() > 0:
        mesh = target.device_mesh
        start = -(-target.shape[0] // mesh.size(-1)) * mesh.get_local_rank(-1)
        shard.copy_(tensor.read(slice(start, start + len(shard))))


def _under_model_names(
    model: PreTrainedModel, stored: dict[str, StoredTensor]
) -> Iterator[tuple[str, StoredTensor]]:
    """Applies transformers' own renamings and conversions.

    A weight that is assembled from several stored ones, as stacked experts are, is read whole: one
    such weight at a time.
    """
    transforms = get_model_conversion_mapping(model)
    renamings = [one for one in transforms if isinstance(one, WeightRenaming)]
    converters = [one for one in transforms if isinstance(one, WeightConverter)]
    by_pattern = {pattern: one for one in converters for pattern in one.source_patterns}
    names = model.state_dict(keep_vars=True)

    assemblies: dict[str, WeightConverter] = {}
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(
            key, renamings, converters, model.base_model_prefix, names
        )
        if name not in names:
            yield key, stored[key]
        elif pattern is None:
            yield name, stored[key]
        else:
            if name not in assemblies:
                assemblies[name] = copy.deepcopy(by_pattern[pattern])
            read_later: Any = functools.partial(stored[key].read, ...)
            assemblies[name].add_tensor(name, key, pattern, read_later)

    for first_name, assembly in assemblies.items():
        for name, value in assembly.convert(first_name, model=model, config=model.config).items():
            whole = value[0] if isinstance(value, list) else value
            yield name, StoredTensor(tuple(whole.shape), whole.__getitem__)
