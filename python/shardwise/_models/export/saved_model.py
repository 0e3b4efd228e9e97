"""The Hugging Face model in a checkpoint, read one tensor at a time."""

import contextlib
import copy
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from shardwise._checkpoint.reader import Reader
from shardwise._compat import builder_of, float32_patterns, unquantized_patterns, unsaved_weights
from shardwise._models.adapters import lora
from shardwise._models.export.passthrough import Passthrough, passthrough_in, write_file
from shardwise._models.files import remote_code
from shardwise._models.files.adapter_names import (
    PEFT_PREFIX,
    is_adapter,
    keys_in_adapter_file,
    unwrapped_name,
)
from shardwise._models.files.weights import StoredWeights
from shardwise._models.loading.base import open_base, places_of
from shardwise._models.structure import describe
from shardwise._utils.text import listed
from shardwise.errors import InputError


class SavedModel:
    """Gives the weights in a checkpoint the names that they have in a Hugging Face folder.

    Attributes:
        meta_model: The model on the meta device, without adapters.
        weights: Its tensors by name, with a tied one once.
        adapters: The tensors of the adapters' file, by name.
        unused: The input's tensors that are no part of the model, by key.
        stored_shapes: The shapes of the input's other tensors, if the checkpoint has them.
        files, adapter_files: The input's other files, as names of the checkpoint's tensors.
    """

    def __init__(
        self, reader: Reader, dtype: torch.dtype | None = None, trusts_code: bool = False
    ) -> None:
        """The model's weights are rounded to `dtype`, but for those that it keeps in fp32."""
        self._reader = reader
        description, stored = reader.manifest["transformers"], reader.manifest["model"]
        if description is None or stored is None:
            raise InputError(f"{reader.folder} has no Hugging Face model to export")
        self._stored = {
            key.removeprefix(PEFT_PREFIX): value["tensor"]
            for key, value in stored.items()
            if isinstance(value, dict) and "tensor" in value
        }
        self._in_base = reader.manifest["base"]["weights"] if "base" in reader.manifest else {}
        self._base: StoredWeights | None = None
        passthrough = passthrough_in(reader) or Passthrough(
            shapes={}, tensors={}, replaced=[], files={}, adapter_files={}
        )
        self.files, self.adapter_files = passthrough["files"], passthrough["adapter_files"]
        self._trusts_code = trusts_code
        self.meta_model = self._build(description)
        self._dtypes = {} if dtype is None else _dtypes_of(self.meta_model, dtype)
        self._adapted = self.meta_model
        self.adapter_config = lora.config_in(reader.manifest, self.meta_model)
        if self.adapter_config is not None:
            self._adapted = copy.deepcopy(self.meta_model)
            lora.inject(self._adapted, copy.deepcopy(self.adapter_config))

        keys = list(self._adapted.state_dict())
        if missing := [key for key in keys if key not in self._stored and key not in self._in_base]:
            if any(is_adapter(key) and ".default" not in key for key in self._stored):
                raise InputError(
                    f'the adapters of {reader.folder} must be named "default" to be exported'
                )
            raise InputError(f"{reader.folder} lacks the weights {listed(missing)}")
        self.stored_shapes = passthrough["shapes"]
        self.unused = {key: self._on_meta(name) for key, name in passthrough["tensors"].items()}
        self._unused = passthrough["tensors"]

        # A trainable copy comes after the weight that it replaces, and so takes its name.
        self._keys = {unwrapped_name(key): key for key in keys}
        adapters = keys_in_adapter_file(self._adapted) if self.adapter_config else {}
        adapters |= {PEFT_PREFIX + key: key for key in passthrough["replaced"]}
        self._keys |= adapters
        self.adapters = {name: self.on_meta(name) for name in adapters}
        copies = self._tied_copies()
        self.is_tied = bool(copies)
        left_out = copies | set(unsaved_weights(self.meta_model))
        self.weights = {
            n: self.on_meta(n) for n in self.meta_model.state_dict() if n not in left_out
        }

    def open_base(self, name: str | None) -> None:
        """Call this before reading any but the adapters. `name` says where the base is now."""
        if self._in_base:
            base, folder = self._reader.manifest["base"], self._reader.folder
            places = [name] if name else places_of(base, folder)
            place, tensors = open_base(base, folder, places, self.meta_model.config)
            self.adapter_config.base_model_name_or_path = place
            self._base = StoredWeights(self.meta_model, tensors)

    def on_meta(self, name: str) -> torch.Tensor:
        key = self._keys[name]
        if key in self._in_base:
            tensor: torch.Tensor = self._adapted.get_parameter(key).detach().float()
        else:
            tensor = self._on_meta(self._stored[key])
        return tensor.to(self._dtypes.get(name, tensor.dtype))

    def read_unused(self, key: str) -> torch.Tensor:
        return self._reader.whole(self._unused[key])

    def read(self, name: str) -> torch.Tensor:
        """Reads a tensor. A weight of the base model comes with its adapters merged in."""
        exact = self._merged(name)
        rounded = exact.to(self._dtypes.get(name, exact.dtype))
        if rounded.dtype == torch.float16 and (rounded.isinf() & exact.isfinite()).any():
            raise InputError(
                f"{name} has values that float16 cannot hold, up to {exact.abs().max():.3g}; "
                "export in bfloat16 or float32"
            )
        return rounded

    def config_from(self, text: str) -> Any:
        with self._folder_with(text) as folder:
            return self._config_in(folder)

    def _build(self, description: dict[str, str]) -> Any:
        with self._folder_with(description["config"]) as folder, torch.device("meta"):
            config = self._config_in(folder)
            is_own = remote_code.model_class_in(config).rpartition(".")[2] == description["class"]
            if is_own and self._trusts_code:
                model = transformers.AutoModelForCausalLM.from_config(
                    config, trust_remote_code=True
                )
            elif is_own and not hasattr(transformers, description["class"]):
                raise remote_code.refusal(self._reader.folder, remote_code.OPTION)
            else:
                model = builder_of(getattr(transformers, description["class"]))(config)
        if "generation_config" in description:
            settings = json.loads(description["generation_config"])
            model.generation_config = transformers.GenerationConfig.from_dict(settings)
        return model

    def _config_in(self, folder: Path) -> Any:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=self._trusts_code)

    @contextlib.contextmanager
    def _folder_with(self, config: str) -> Iterator[Path]:
        """transformers reads a config, and the code that it names, only from a folder."""
        checkpoint = self._reader.folder
        problem = f"cannot build the model of {checkpoint}"
        with (
            tempfile.TemporaryDirectory() as parent,
            remote_code.loading(problem, checkpoint, self._trusts_code, remote_code.OPTION),
        ):
            # The code gets this folder's name in transformers' cache.
            folder = Path(parent, "exported")
            folder.mkdir()
            (folder / "config.json").write_text(config, encoding="utf-8")
            for name, tensor in self.files.items() if self._trusts_code else ():
                if name.endswith(".py"):
                    write_file(folder, name, self._reader.whole(tensor))
            yield folder

    def _merged(self, name: str) -> torch.Tensor:
        key = self._keys[name]
        if ".base_layer." not in key or name in self.adapters:
            return self._whole(key)
        path, _, inner = key.partition(".base_layer.")
        layer = copy.deepcopy(self._adapted.get_submodule(path))
        state = {part: self._whole(f"{path}.{part}") for part in layer.state_dict()}
        layer.load_state_dict(state, assign=True)
        for module in layer.modules():
            if hasattr(module, "base_layer"):
                module.merge()
        merged: torch.Tensor = layer.state_dict()[f"base_layer.{inner}"]
        return merged

    def _whole(self, key: str) -> torch.Tensor:
        if key not in self._in_base:
            return self._reader.whole(self._stored[key])
        assert self._base is not None
        # Merging changes it in place.
        return self._base.values_of(self._in_base[key]).read(...).to(torch.float32, copy=True)

    def _on_meta(self, name: str) -> torch.Tensor:
        return torch.empty(
            self._reader.shape_of(name), dtype=self._reader.dtype_of(name), device="meta"
        )

    def _tied_copies(self) -> set[str]:
        """Returns the second names of tied weights, which the export leaves out.

        If tied weights have come to differ, as with an adapter on the head, it unties the config.
        """
        ties = describe(self.meta_model).tied
        for first, second in ties.items():
            if self._made_from(first) != self._made_from(second):
                for config in (self.meta_model.config, self.meta_model.config.get_text_config()):
                    config.tie_word_embeddings = False
                return set()
        return set(ties)

    def _made_from(self, name: str) -> set[str]:
        """The stored tensors for a weight and for the adapters that are merged into it."""
        key = self._keys[name]
        layer = key.partition(".base_layer.")[0] + "."
        adapters = (one for one in self._stored if one.startswith(layer) and is_adapter(one))
        return {self._in_base.get(one) or self._stored[one] for one in (key, *adapters)}


def _dtypes_of(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Lists the weights that transformers would load in `dtype`."""
    exact = [
        *float32_patterns(model),
        *(unquantized_patterns(model) if dtype == torch.float16 else ()),
    ]
    return {
        name: dtype
        for name, weight in model.named_parameters(remove_duplicate=False)
        if weight.is_floating_point() and not any(part in name for part in exact)
    }
