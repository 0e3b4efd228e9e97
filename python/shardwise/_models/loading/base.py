"""The frozen weights under adapters. Checkpoints refer to the model's files for them.

They stay in the dtype that they are stored in, or are quantised, and have no copy in fp32.
"""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

import torch
from transformers import PreTrainedModel

from shardwise import _C
from shardwise._checkpoint.manifest_file import Base
from shardwise._distributed.agreement import rank
from shardwise._models.files.adapter_names import is_adapter, unwrapped_name
from shardwise._models.files.repository import Repository
from shardwise._models.files.stored_tensor import StoredTensor
from shardwise._models.files.weight_files import open_weights
from shardwise._models.files.weights import StoredWeights
from shardwise._models.loading.source import Source
from shardwise._models.structure import describe
from shardwise._nn import quantized
from shardwise._nn.layers import base_of
from shardwise._utils.progress_bar import ProgressBar
from shardwise._utils.safetensors_file import bytes_of
from shardwise.errors import InputError

Tensors = Mapping[str, StoredTensor]

_BLOCK_BYTES = 1 << 20


def checksum_of(tensors: Tensors) -> str:
    """It covers keys, dtypes, shapes and values, and not how they are divided among files."""
    digest = hashlib.sha256()
    pairs, title = sorted(tensors.items()), "checking the base's weights"
    for key, tensor in ProgressBar(pairs, title, unit="tensor", delay=1, disable=rank() > 0):
        for part in tensor.quantized_parts or [tensor]:
            blocks = [_C.crc32c(bytes_of(chunk), _BLOCK_BYTES) for chunk in part.chunks()]
            digest.update(repr((key, str(part.dtype), part.shape, blocks)).encode())
    return digest.hexdigest()


def frozen_weights(model: PreTrainedModel, source: Source) -> dict[str, str]:
    """Maps the key of each frozen weight that comes from the base to its name there."""
    stored = StoredWeights(model, source.open_weights())
    state = model.state_dict(keep_vars=True)
    own = source.adapter.values_for(model) if source.adapter else {}
    replaced = {id(state[key]) for key in own}
    frozen = {
        key: id(weight)
        for key, weight in state.items()
        if isinstance(weight, torch.nn.Parameter) and not weight.requires_grad
        if not is_adapter(key) and id(weight) not in replaced
    }
    # Files have a tied weight under any one of its names.
    names = {
        frozen[key]: name for key in reversed(frozen) if stored.has(name := unwrapped_name(key))
    }
    return {key: names[weight] for key, weight in frozen.items() if weight in names}


def reference_to(
    source: Source, weights: dict[str, str], checkpoint: Path, has_checksum: bool
) -> Base:
    """The checksum takes reading all of the base."""
    assert source.repository is not None
    is_local = source.repository.is_local
    return Base(
        name=str(Path(source.name).absolute()) if is_local else source.name,
        relative_path=os.path.relpath(source.name, checkpoint) if is_local else None,
        commit=source.repository.commit,
        checksum=checksum_of(source.open_weights()) if has_checksum else "",
        weights=weights,
    )


def narrow(
    model: PreTrainedModel, source: Source, weights: dict[str, str], format: quantized.Format | None
) -> None:
    """Gives the `weights` of a model on the meta device their stored dtypes, or quantises them."""
    stored, found = StoredWeights(model, source.open_weights()), describe(model)
    for key in weights:
        weight, dtype = model.get_parameter(key), stored.first_part_of(weights[key]).dtype
        if dtype in (torch.bfloat16, torch.float16) and key not in found.float32_weights:
            weight.data = weight.data.to(dtype)
    for path in found.quantizable if format else ():
        name = weights.get(f"{path}.base_layer.weight", weights.get(f"{path}.weight"))
        # In a model that is stored quantised, a layer that is not was spared on purpose.
        if format and name and (not source.is_nf4 or stored.first_part_of(name).quantized_parts):
            quantized.quantize(base_of(model.get_submodule(path)), format)


def places_of(base: Base, checkpoint: Path) -> list[str]:
    """Where the base may be: beside a run that has moved with it, or else where it was."""
    if base["relative_path"] is None:
        return [base["name"]]
    return [os.path.normpath(checkpoint.absolute() / base["relative_path"]), base["name"]]


def open_base(
    base: Base, checkpoint: Path, places: list[str], config: object
) -> tuple[str, Tensors]:
    """Returns the first of `places` that has the base of a checkpoint, and its tensors."""
    problems = []
    for place in dict.fromkeys(places):
        try:
            if Path(place).is_absolute() and not Path(place).is_dir():
                raise InputError(f"{place} is not a folder")
            commit = base["commit"] if place == base["name"] else None
            tensors = open_weights(Repository.open(place, commit), config)
            if checksum_of(tensors) == base["checksum"]:
                return place, tensors
            problems.append(f"{place} has other weights now")
        except InputError as error:
            problems.append(str(error))
    raise InputError(
        f"{checkpoint} has adapters for {describe_base(base)}, but {'; '.join(problems)}"
    )


def describe_base(base: Base) -> str:
    commit = f" at commit {base['commit']}" if base["commit"] else ""
    return f"the base model '{base['name']}'{commit}"
