"""Turns a checkpoint into a folder that `from_pretrained` opens, one tensor at a time."""

import itertools
import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from huggingface_hub import split_state_dict_into_shards_factory
from huggingface_hub.constants import SAFETENSORS_INDEX_FILE, SAFETENSORS_WEIGHTS_FILE_PATTERN

from shardwise._checkpoint.reader import Reader
from shardwise._distributed.agreement import on_every_rank
from shardwise._models.export.model_card import ModelCard
from shardwise._models.export.passthrough import tensor_of, write_file
from shardwise._models.export.saved_model import SavedModel
from shardwise._models.export.tensor_groups import TensorGroup, tensor_groups_of
from shardwise._models.files import remote_code, tokenizer_files
from shardwise._models.files.processor_files import PROCESSOR_FILES
from shardwise._utils import disk, published_folder, safetensors_file
from shardwise._utils.input_errors import first_line
from shardwise._utils.progress_bar import ProgressBar
from shardwise._utils.published_folder import Digests
from shardwise.errors import CheckpointError, InputError

SHARD_BYTES = 2 << 30
TOKENIZER = "tokenizer_files"  # Its key in a checkpoint's `extra`.

Tensors = dict[str, torch.Tensor]


def files_of(*savers: Any) -> Tensors:
    """Takes a tokenizer, or a processor and any of its parts that have files of their own."""
    with tempfile.TemporaryDirectory() as folder:
        for saver in savers:
            saver.save_pretrained(folder)
        return {
            str(file.relative_to(folder)): tensor_of(data)
            for file in Path(folder).rglob("*")
            if file.is_file() and (data := file.read_bytes())
        }


def files_of_tokenizer(name: str, trusts_code: bool) -> Tensors:
    problem = f"cannot load the tokenizer '{name}'"
    with remote_code.loading(problem, name, trusts_code, remote_code.OPTION):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trusts_code)
    return files_of(tokenizer)


@dataclass(frozen=True)
class Options:
    shard_bytes: int = SHARD_BYTES
    dtype: torch.dtype | None = None  # By default, the weights stay as the checkpoint has them.
    tokenizer: Tensors | None = None  # These files replace the checkpoint's.
    base: str | None = None  # The base model of the checkpoint's adapters is here now.
    adapter_only: bool = False  # Whether to leave out the merged model, so that no base is needed.
    trusts_code: bool = False
    card: ModelCard | None = None


@torch.no_grad()
def export(
    checkpoint: Path,
    folder: Path,
    adapter_folder: Path,
    options: Options,
    previous: Mapping[str, Digests] | None = None,
) -> dict[str, Digests]:
    """Writes the model, and any adapters, so that each folder appears complete or not at all.

    Collective: the ranks share the weight files among them. Rank 0 returns the digests of each
    folder's files, by which a later export, given them as `previous`, tells ours from the user's.
    """
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    staging, adapter_staging = (
        disk.staging_path(one.resolve()) for one in (folder, adapter_folder)
    )
    written = {}

    def publish(staging: Path, folder: Path) -> None:
        known = (previous or {}).get(folder.name, {})
        written[folder.name] = published_folder.publish(staging, folder.resolve(), known)

    def write_model() -> None:
        with _writing(folder):
            shards = _in_shards(tensor_groups_of(model), options.shard_bytes)
            if rank == 0:
                _start(staging, reader, model.files, options, "transformers")
                _write_settings(model, shards, staging)
        with _writing(folder):
            own = dict(itertools.islice(shards.items(), rank, None, ranks))
            _write_shards(own, staging, f"exporting to {folder}" if rank == 0 else None)
        with _writing(folder):
            if rank == 0:
                publish(staging, folder)

    def write_adapters() -> None:
        with _writing(adapter_folder):
            if rank == 0 and model.adapters:
                _start(adapter_staging, reader, model.adapter_files, options, "peft")
                _write_adapters(model, adapter_staging)
                publish(adapter_staging, adapter_folder)

    def open_base() -> None:
        try:
            with on_every_rank(InputError):
                model.open_base(options.base)
        except InputError as error:
            write_adapters()
            raise InputError(
                f"{error}. The adapters are in {adapter_folder}; for a merged model, export "
                "to another folder with --base"
            ) from error

    try:
        with _writing(folder):
            reader = Reader(checkpoint)
            model = SavedModel(reader, options.dtype, options.trusts_code)
            if options.adapter_only and not model.adapters:
                raise InputError(f"{checkpoint} has no adapters; leave --adapter-only out")
        if not options.adapter_only:
            open_base()
            write_model()
        write_adapters()
    finally:
        for one in (staging, adapter_staging) if rank == 0 else ():
            shutil.rmtree(one, ignore_errors=True)
    return written


def tokenizer_in(reader: Reader) -> Tensors:
    extra = reader.value(reader.manifest["extra"])
    return extra.get(TOKENIZER, {}) if isinstance(extra, dict) else {}


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    with on_every_rank(InputError):
        try:
            yield
        except CheckpointError as error:
            raise InputError(str(error)) from error
        except OSError as error:
            raise InputError(f"cannot write the model to {folder}: {first_line(error)}") from error


def _in_shards(groups: list[TensorGroup], limit: int) -> dict[str, list[TensorGroup]]:
    """Returns the groups by the name of their file. No group is split over two files."""
    numbered = {str(number): group for number, group in enumerate(groups)}
    split = split_state_dict_into_shards_factory(
        numbered,
        get_storage_size=lambda group: group.nbytes,
        filename_pattern=SAFETENSORS_WEIGHTS_FILE_PATTERN,
        max_shard_size=limit,
    )
    return {name: [numbered[n] for n in keys] for name, keys in split.filename_to_tensors.items()}


def _start(
    staging: Path, reader: Reader, passthrough: dict[str, str], options: Options, library: str
) -> None:
    """Begins a folder with the files that came with the model, the tokenizer and the card."""
    tokenizer = options.tokenizer
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    for name, tensor in passthrough.items():
        if tokenizer is None or name not in tokenizer_files.TOKENIZER_FILES:
            write_file(staging, name, reader.whole(tensor))
    own = tokenizer_in(reader)
    kept = {name: own[name] for name in own if tokenizer is None or name in PROCESSOR_FILES}
    for name, data in (kept | (tokenizer or {})).items():
        write_file(staging, name, data)
    if options.card is not None:
        options.card.write(staging, library)


def _write_settings(model: SavedModel, shards: dict[str, list[TensorGroup]], staging: Path) -> None:
    meta_model, config = model.meta_model, staging / "config.json"
    dtype = max(model.weights.values(), key=torch.numel).dtype
    if config.exists():
        config.write_text(_brought_up_to_date(config.read_text("utf-8"), model, dtype), "utf-8")
    else:
        meta_model.config.architectures = [type(meta_model).__name__]
        meta_model.config.dtype = dtype
        meta_model.config.save_pretrained(staging)
    if meta_model.can_generate():
        # Its own `save_pretrained` refuses settings that the model came with.
        meta_model.generation_config.to_json_file(staging / "generation_config.json")
    if len(shards) > 1:
        files = {key: name for name in shards for one in shards[name] for key in one.layout}
        size = sum(one.nbytes for groups in shards.values() for one in groups)
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (staging / SAFETENSORS_INDEX_FILE).write_text(json.dumps(index, indent=2))


def _brought_up_to_date(text: str, model: SavedModel, dtype: torch.dtype) -> str:
    """Edits the input's config.json, since the trained model's config may be only a part of it."""
    settings, before = json.loads(text), model.config_from(text)
    text_config = before.get_text_config()
    inner = next((key for key in settings if vars(before).get(key) is text_config), None)
    of_text: dict[str, Any] = settings if inner is None else settings[inner]

    settings.pop("transformers_weights", None)
    settings.setdefault("dtype")
    for part in (settings, *(one for one in settings.values() if isinstance(one, dict))):
        part.pop("quantization_config", None)
        for key in part.keys() & {"dtype", "torch_dtype"}:
            part[key] = str(dtype).removeprefix("torch.")
    for part, config in ((settings, before), (of_text, text_config)):
        if getattr(config, "tie_word_embeddings", False) and not model.is_tied:
            part["tie_word_embeddings"] = False
    size = getattr(model.meta_model.config.get_text_config(), "vocab_size", None)
    if size != getattr(text_config, "vocab_size", None):
        of_text["vocab_size"] = size
    return json.dumps(settings, indent=2) + "\n"


def _write_shards(shards: dict[str, list[TensorGroup]], staging: Path, title: str | None) -> None:
    size = sum(group.nbytes for groups in shards.values() for group in groups)
    bar = ProgressBar(desc=title or "", total=size, unit="B", unit_scale=True, disable=not title)
    with bar:
        for name, groups in shards.items():
            layout = {key: (t.dtype, t.shape) for one in groups for key, t in one.layout.items()}
            with safetensors_file.Writer(staging / name, layout) as writer:
                for group in groups:
                    for key, tensor in group.read().items():
                        writer.write(key, safetensors_file.bytes_of(tensor))
                    bar.update(group.nbytes)


def _write_adapters(model: SavedModel, staging: Path) -> None:
    model.adapter_config.inference_mode = True
    model.adapter_config.save_pretrained(str(staging))
    layout = {name: (tensor.dtype, tensor.shape) for name, tensor in model.adapters.items()}
    with safetensors_file.Writer(staging / "adapter_model.safetensors", layout) as writer:
        for name in layout:
            writer.write(name, safetensors_file.bytes_of(model.read(name)))
