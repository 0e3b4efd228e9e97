"""A Hugging Face model as it lies on the hub or in a folder."""

import copy
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from transformers.utils.hub import cached_file

from shardwise._train.problems import InputError, first_line

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a file, of which only what is asked for is read."""

    shape: tuple[int, ...]
    read: Callable[[Any], torch.Tensor]  # Takes an index, such as a slice of rows or `...`.


@dataclass(frozen=True)
class Source:
    name: str
    config: transformers.PreTrainedConfig
    tokenizer: transformers.PreTrainedTokenizerBase
    generation_config: transformers.GenerationConfig | None

    @classmethod
    def open(cls, name: str) -> "Source":
        """Reads everything but the weights."""
        if Path(name).is_absolute() and not Path(name, "config.json").is_file():
            what = "has no config.json" if Path(name).is_dir() else "is not a folder"
            raise InputError(f"model.name must be a hub name or a model's folder; {name} {what}")
        with _explained(f"cannot load the model '{name}'; check model.name and the network"):
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise InputError(
                f"'{name}' is a {config.model_type} model, not a causal language model"
            )
        if getattr(config, "quantization_config", None) is not None:
            raise InputError(f"'{name}' is quantised and cannot be trained; use its original")
        with _explained(f"cannot load the tokenizer of '{name}'"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        # Where the files are missing, transformers makes up a tokenizer of special tokens alone.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError(f"'{name}' has no tokenizer; save one there with save_pretrained()")
        generation_config = None
        with _explained(f"cannot load the generation_config.json of '{name}'"), suppress(OSError):
            generation_config = transformers.GenerationConfig.from_pretrained(name)
        return cls(name, config, tokenizer, generation_config)

    def build_on_meta(self, compute: torch.dtype = torch.float32) -> transformers.PreTrainedModel:
        """The model with no memory behind it: fp32 parameters, and buffers fit for `compute`."""
        with _explained(f"cannot build the model '{self.name}'"), torch.device("meta"):
            model: transformers.PreTrainedModel = transformers.AutoModelForCausalLM.from_config(
                copy.deepcopy(self.config), dtype=compute
            )
        exact = model._keep_in_fp32_modules_strict or ()
        buffers = [b for name, b in model.named_buffers() if any(part in name for part in exact)]
        for tensor in [*model.parameters(), *buffers]:
            if tensor.is_floating_point():
                tensor.data = tensor.data.float()
        if self.generation_config is not None:
            model.generation_config = self.generation_config
        return model

    def open_weights(self) -> dict[str, StoredTensor]:
        """Downloads the weight files if need be, and maps them."""
        tensors = {}
        for path in self._weight_files():
            with _explained(f"cannot read the weights in {path}"):
                if path.endswith(".safetensors"):
                    file: Any = safe_open(path, "pt")
                    for key in file.keys():  # noqa: SIM118 (not a dict)
                        part = file.get_slice(key)
                        tensors[key] = StoredTensor(tuple(part.get_shape()), part.__getitem__)
                else:
                    state = torch.load(path, "cpu", mmap=True, weights_only=True)
                    for key, tensor in state.items():
                        tensors[key] = StoredTensor(tuple(tensor.shape), tensor.__getitem__)
        return tensors

    def _weight_files(self) -> list[str]:
        reasons = []
        for name in _WEIGHT_FILES:
            try:
                return [self._fetch(name)]
            except OSError as error:
                reasons.append(first_line(error))
            try:
                index = self._fetch(f"{name}.index.json")
            except OSError:
                continue
            with _explained(f"cannot get the weights that {index} lists"):
                shards = set(json.loads(Path(index).read_text())["weight_map"].values())
                return [self._fetch(shard) for shard in sorted(shards)]
        raise InputError(f"cannot find the weights of '{self.name}' ({reasons[0]})")

    def _fetch(self, name: str) -> str:
        path: str | None = cached_file(self.name, name)
        if path is None:
            raise FileNotFoundError(f"there is no {name}")
        return path


@contextmanager
def _explained(problem: str) -> Iterator[None]:
    # transformers, the hub client and safetensors raise many types for a bad name or file.
    try:
        yield
    except Exception as error:
        raise InputError(f"{problem} ({first_line(error)})") from error
