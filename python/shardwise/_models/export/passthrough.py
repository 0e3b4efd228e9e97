"""The *passthrough*: the files and tensors that go unchanged from a model's folder to its export.

Every checkpoint has a copy, so that it can be exported without that folder.
"""

import contextlib
import mmap
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypedDict

import torch
from transformers import PreTrainedModel

from shardwise._checkpoint import encoding
from shardwise._checkpoint.contents import PASSTHROUGH
from shardwise._checkpoint.reader import Reader
from shardwise._models.files import adapters, tokenizer_files
from shardwise._models.files.adapter_names import is_adapter
from shardwise._models.files.repository import Repository, is_inside
from shardwise._models.files.stored_names import StoredNames
from shardwise._models.files.weight_files import files_beside_weights, weight_files
from shardwise._models.loading.source import Source
from shardwise._utils import safetensors_file
from shardwise._utils.input_errors import explained
from shardwise._utils.text import listed
from shardwise.errors import CheckpointError, InputError

_LARGEST_FILE = 256 << 20  # Every checkpoint has a copy, and a larger one is likely data.
_ALIGNMENT = 16
# The export writes these from what the run used.
_WRITTEN_ANEW = (
    *("generation_config.json", "tokenizer_config.json", "tokenizer.json", adapters.CONFIG),
    *(tokenizer_files.TEMPLATE, tokenizer_files.MORE_TEMPLATES),
)


class Passthrough(TypedDict):
    """The value of a manifest's `carried`, with tensors, or their names in the checkpoint."""

    shapes: dict[str, list[int]]  # Of the stored tensors that the model is made from, by key.
    tensors: dict[str, Any]  # The stored tensors that are no part of the model, by key.
    replaced: list[str]  # The keys of the base model's weights that the adapters' file replaces.
    files: dict[str, Any]  # The bytes of the model's other files, by name.
    adapter_files: dict[str, Any]


def passthrough_in(reader: Reader) -> Passthrough | None:
    found: Passthrough | None = encoding.decode(reader.manifest.get("carried"), str)
    return found


def attach(
    model: PreTrainedModel, source: Source, output: Path, data: list[Path], resumed: Path | None
) -> list[str]:
    """From here on, rank 0's checkpoints of `model` have all that its export needs.

    The run's `output` and the files and folders of its `data` stay out of the export, though a
    project may have them in the model's folder. Returns notes for the user.
    """
    assert source.repository is not None
    with explained(f"cannot keep the model's other files in {output}"):
        passthrough = None if resumed is None else _from_checkpoint(resumed, output)
        if passthrough is None:
            try:
                passthrough = _from_source(model, source, output, resumed is None)
            except InputError:
                if resumed is None:
                    raise
                return []  # A run of an earlier release goes on without the weights' files.
        skipped: list[str] = []
        passthrough["files"] = _files_of(source.repository, source, output, data, skipped)
        if source.adapter is not None and source.adapter.repository != source.repository:
            adapter = source.adapter.repository
            passthrough["adapter_files"] = _files_of(adapter, source, output, data, skipped)
            passthrough["adapter_files"].pop("config.json", None)
    vars(model)[PASSTHROUGH] = passthrough
    notes = []
    if unused := listed(passthrough["tensors"], 3):
        notes.append(f"training does not use the stored {unused}; the export has them unchanged")
    if skipped:
        notes.append(f"the export will not have {listed(skipped, 3)}")
    return notes


def _spooled(tensors: Iterator[tuple[str, torch.Tensor]], folder: Path) -> dict[str, torch.Tensor]:
    """Maps copies of `tensors` from a nameless file, to save memory and outlive their source."""
    places = {}
    with tempfile.TemporaryFile(dir=folder) as file:
        for name, tensor in tensors:
            places[name] = file.tell(), tensor.nbytes, tensor.dtype, tensor.shape
            file.write(safetensors_file.bytes_of(tensor))
            file.write(bytes(_ALIGNMENT - file.tell() % _ALIGNMENT))
        if not places:
            return {}
        file.flush()
        data = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
    return {
        name: data[start : start + size].view(dtype).view(shape)
        for name, (start, size, dtype, shape) in places.items()
    }


def _from_checkpoint(path: Path, output: Path) -> Passthrough | None:
    with contextlib.suppress(CheckpointError):  # The model's own files make up for damage.
        reader = Reader(path)
        if (passthrough := passthrough_in(reader)) is not None:
            names = passthrough["tensors"].items()
            passthrough["tensors"] = _spooled(
                ((key, reader.whole(one)) for key, one in names), output
            )
            passthrough["adapter_files"] = {}
        return passthrough
    return None


def _from_source(model: PreTrainedModel, source: Source, output: Path, is_new: bool) -> Passthrough:
    stored = source.open_weights()
    unused = dict.fromkeys(StoredNames(model, stored).unused)
    replaced = source.adapter.values_for(model) if source.adapter and is_new else {}
    return Passthrough(
        shapes={key: list(one.shape) for key, one in stored.items() if key not in unused},
        tensors=_spooled(((key, stored[key].read(...)) for key in unused), output),
        replaced=[k for k in replaced if not is_adapter(k) and ".original_module." not in k],
        files={},
        adapter_files={},
    )


def _files_of(
    repository: Repository, source: Source, output: Path, data: list[Path], skipped: list[str]
) -> dict[str, torch.Tensor]:
    """Reads the files for the export, and adds to `skipped` any that the user may miss there."""
    outdated = set(_WRITTEN_ANEW)
    adapter = source.adapter and source.adapter.repository
    if adapter and adapter != repository and tokenizer_files.has_vocabulary(adapter):
        outdated.update(tokenizer_files.TOKENIZER_FILES)
    if source.tokenizer.chat_template != tokenizer_files.template_in(repository):
        outdated.add(tokenizer_files.PROCESSOR_TEMPLATE)
    if repository == source.repository and not source.is_random:
        with contextlib.suppress(InputError):
            outdated.update(weight_files(repository, source.config))
    root = Path(repository.name).resolve()
    private = [one for one in map(Path.resolve, [output, *data]) if not root.is_relative_to(one)]

    paths = {}
    for name in dict.fromkeys(["config.json", *files_beside_weights(repository)]):
        path = (
            None if name in outdated or Path(name).parts[0] in outdated else repository.find(name)
        )
        if path is None or not path.is_file() or any(map(path.resolve().is_relative_to, private)):
            continue
        # A link could bring any file of this machine into a folder that gets published.
        is_own = path.resolve().is_relative_to(root) or "blobs" in path.resolve().parts
        if repository.is_local and not is_own and name != "config.json":
            skipped.append(f"{name} (a link out of the folder)")
        elif path.stat().st_size > _LARGEST_FILE:
            skipped.append(f"{name} (over {_LARGEST_FILE >> 20} MiB)")
        else:
            paths[name] = path
    contents = ((name, tensor_of(path.read_bytes())) for name, path in paths.items())
    return _spooled(contents, output)


def write_file(folder: Path, name: str, data: torch.Tensor) -> None:
    if not is_inside(name):
        raise InputError(f"the checkpoint has a file outside its folder, {name!r}")
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(safetensors_file.bytes_of(data))


def tensor_of(data: bytes) -> torch.Tensor:
    if not data:
        return torch.empty(0, dtype=torch.uint8)
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
