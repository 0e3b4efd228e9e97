"""Tells a model's weight files from its other files, and maps the weights."""

import functools
import json
import re
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors import safe_open

from shardwise._models.files import bitsandbytes
from shardwise._models.files.repository import Repository
from shardwise._models.files.stored_tensor import StoredTensor
from shardwise._utils.input_errors import explained
from shardwise.errors import InputError

_MODEL_FILES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
MOST_RESIDENT_BYTES = 64 << 20
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_WEIGHTS_IN_ANY_FORMAT = re.compile(
    r".*\.(safetensors|bin|pth?|ckpt|distcp|pkl|h5|keras|msgpack|npz|ot|pb|onnx|onnx_data|ort|gguf"
    r"|ggml|llamafile|tflite|litertlm|task|pte|mlmodel|nemo|engine)(\.data|\.index(\.\w+)?\.json)?"
)
# Any other safetensors file beside the model's is a part of its own, such as a draft head.
_WEIGHTS_OF_THE_WHOLE = re.compile(r"(\w*model|consolidated|optimizer)([._-].*)?\.safetensors")


def weight_files(repository: Repository, config: object) -> list[str]:
    """Returns the names of the weight files that transformers would read."""
    chosen = getattr(config, "transformers_weights", None)
    names = _MODEL_FILES if chosen is None else (str(chosen),)
    for name in names:
        if (path := repository.find(name)) is None:
            continue
        if not name.endswith(".index.json"):
            return [name]
        with explained(f"cannot read the index {path}"):
            return sorted(map(str, set(json.loads(path.read_bytes())["weight_map"].values())))
    raise InputError(
        f"cannot find the weights of '{repository.name}': it has no {names[0]}; to train from its "
        "config alone, set model.init to random"
    )


def has_weights(repository: Repository) -> bool:
    return any(name in repository.files for name in _MODEL_FILES)


def open_weights(repository: Repository, config: object) -> dict[str, StoredTensor]:
    """Downloads the weight files if need be, and maps them."""
    weights: dict[str, StoredTensor] = {}
    for name in weight_files(repository, config):
        if (path := repository.find(name)) is None:
            raise InputError(f"'{repository.name}' lacks {name}, which its index lists")
        weights |= _mapped(path)
    return bitsandbytes.decoded(weights)


def open_adapter_weights(repository: Repository) -> dict[str, StoredTensor]:
    for name in _ADAPTER_FILES:
        if path := repository.find(name):
            return _mapped(path)
    raise InputError(
        f"cannot find the weights of the adapters '{repository.name}': it has no "
        f"{_ADAPTER_FILES[0]}"
    )


def files_beside_weights(repository: Repository) -> list[str]:
    """Returns the names of the files that still hold for the model once it is trained.

    That leaves out hidden files, weights in any format, and every subfolder that has weights,
    since it holds a conversion or another checkpoint.
    """
    paths = [PurePosixPath(name) for name in repository.files]
    stale = {path.parts[0] for path in paths if _has_weights_of_the_whole(path)}
    return [
        str(path)
        for path in paths
        if path.parts[0] not in stale and not any(part.startswith(".") for part in path.parts)
    ]


def _has_weights_of_the_whole(path: PurePosixPath) -> bool:
    if len(path.parts) == 1 and path.suffix == ".safetensors":
        return bool(_WEIGHTS_OF_THE_WHOLE.fullmatch(path.name))
    return bool(_WEIGHTS_IN_ANY_FORMAT.fullmatch(path.name))


def _mapped(path: Path) -> dict[str, StoredTensor]:
    file = _MappedFile(path)
    return {
        key: StoredTensor(shape, functools.partial(file.read, key))
        for key, shape in file.shapes().items()
    }


class _MappedFile:
    """Pages stay in the process's memory while they are mapped, so it maps anew now and then."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._parts = self._map()
        self._bytes_read = 0

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            key: tuple(part.shape if isinstance(part, torch.Tensor) else part.get_shape())
            for key, part in self._parts.items()
        }

    def read(self, key: str, index: object) -> torch.Tensor:
        if self._bytes_read > MOST_RESIDENT_BYTES:
            self._parts, self._bytes_read = self._map(), 0
        values: torch.Tensor = self._parts[key][index]
        self._bytes_read += values.nbytes
        return values

    def _map(self) -> dict[str, Any]:
        with explained(f"cannot read the weights in {self._path}"):
            if self._path.suffix != ".safetensors":
                return dict(torch.load(self._path, "cpu", mmap=True, weights_only=True))
            file: Any = safe_open(self._path, "pt")
            return {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (not a dict)
