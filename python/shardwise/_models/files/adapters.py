"""LoRA adapters in peft's files, and which of their settings are known to load as they do there."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardwise._models.files.adapter_names import (
    PEFT_PREFIX,
    TOKEN_ROWS,
    is_adapter,
    keys_in_adapter_file,
    unwrapped_name,
)
from shardwise._models.files.repository import Repository
from shardwise._models.files.stored_tensor import StoredTensor
from shardwise._models.files.weight_files import open_adapter_weights
from shardwise._models.files.weights import are_equal
from shardwise._nn.missing import as_unsplit
from shardwise._utils.input_errors import explained
from shardwise._utils.text import listed
from shardwise.errors import InputError

CONFIG = "adapter_config.json"

# The tests compare each of these with peft. Any setting that is not listed here must be off.
_WITH_ANY_VALUE = {
    *("r", "lora_alpha", "lora_dropout", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
    *("target_modules", "target_parameters", "exclude_modules", "fan_in_fan_out"),
    *("layers_to_transform", "layers_pattern"),
    *("bias", "lora_bias", "modules_to_save", "trainable_token_indices"),
    # These say where the adapters came from, and change nothing about them.
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode"),
    "eva_config",
}
_WITH_SOME_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    # The others, such as PiSSA, change the base model whenever they are loaded.
    "init_lora_weights": (True, False, "gaussian", "orthogonal", "eva"),
}


@dataclass(frozen=True)
class StoredAdapter:
    repository: Repository
    settings: dict[str, Any]
    tensors: dict[str, StoredTensor]

    @classmethod
    def open(cls, repository: Repository) -> "StoredAdapter":
        path = repository.find(CONFIG)
        assert path is not None
        with explained(f"cannot read {path}"):
            settings = dict(json.loads(path.read_bytes()))
        return cls(repository, settings, open_adapter_weights(repository))

    def base(self) -> tuple[str, str | None]:
        """The name and the revision of the model that the adapters were made for."""
        if not (name := self.settings.get("base_model_name_or_path")):
            raise InputError(
                f"the adapters '{self.repository.name}' name no model; set base_model_name_or_path "
                f"in their {CONFIG}"
            )
        return str(name), self.settings.get("revision")

    def is_for_language_model(self) -> bool:
        """Whether they were made for a model that has the language model as one of its parts."""
        return any(".language_model." in key for key in self.tensors)

    def config(self) -> Any:
        """Makes the `LoraConfig` for further training, and refuses any unknown setting."""
        from peft import LoraConfig

        defaults = dataclasses.asdict(LoraConfig())
        for key, value in ({"peft_type": None} | self.settings).items():
            if key in _WITH_SOME_VALUES:
                is_known = value in _WITH_SOME_VALUES[key]
            elif key in defaults:
                is_known = key in _WITH_ANY_VALUE or _off_as_none(value) == _off_as_none(
                    defaults[key]
                )
            else:  # A later release of peft wrote it.
                is_known = _off_as_none(value) is None
            if not is_known:
                raise InputError(
                    f"the adapters '{self.repository.name}' have {key}: {json.dumps(value)} in "
                    f"their {CONFIG}, which the trainer cannot load as peft does; merge them into "
                    "the model with peft's merge_and_unload(), and train that"
                )
        settings = {key: value for key, value in self.settings.items() if key in defaults}
        settings.update(inference_mode=False, init_lora_weights=True)
        with explained(f"cannot read the {CONFIG} of '{self.repository.name}'"):
            return LoraConfig(**settings)

    def replacement_for(self, name: str) -> StoredTensor | None:
        """Finds the adapters' own values for a base weight, such as embeddings that grew."""
        keys = (key for key in self.tensors if unwrapped_name(key) == PEFT_PREFIX + name)
        return next(map(self.tensors.get, keys), None)

    def values_for(self, model: nn.Module) -> dict[str, StoredTensor]:
        """Returns the stored tensors by their keys in `model`, which has the adapters already."""
        with as_unsplit(model):
            expected = keys_in_adapter_file(model)
            # With the embeddings, peft saves whatever else their layers hold.
            others = {PEFT_PREFIX + _bare(key): key for key in model.state_dict()}
        keys = {name: expected.get(name) or others.get(_bare(name)) for name in self.tensors}
        values = {key: self.tensors[name] for name, key in keys.items() if key}
        unknown = [name for name, key in keys.items() if not key]
        has_own_rows = bool(self.settings.get("trainable_token_indices"))
        missing = [
            stored
            for stored, key in expected.items()
            if key not in values and is_adapter(key) and (has_own_rows or TOKEN_ROWS not in key)
        ]
        problems = [f"has no place for the tensors {listed(unknown, 3)}"] * bool(unknown)
        problems += [f"needs the tensors {listed(missing, 3)}, which they lack"] * bool(missing)
        if problems:
            raise InputError(
                f"the {CONFIG} of the adapters '{self.repository.name}' {' and '.join(problems)}; "
                "check that they were made for this model, and save them again with peft"
            )
        state = model.state_dict(keep_vars=True)  # Unlike `others`, this has only this stage's.
        self._check_ties({key: values[key] for key in values if key in state}, state)
        return values | _for_replaced_layers(state, values)

    def _check_ties(self, values: dict[str, StoredTensor], state: dict[str, torch.Tensor]) -> None:
        firsts: dict[int, str] = {}
        for key, tensor in values.items():
            first = firsts.setdefault(id(state[key]), key)
            if first != key and not are_equal(values[first], tensor):
                raise InputError(
                    f"the adapters '{self.repository.name}' have different values for {first} and "
                    f"{key}, which their base model ties; set tie_word_embeddings to false there"
                )


def _bare(key: str) -> str:
    """Reduces a key to a form that is the same in the model and in the adapters' file."""
    return key.replace(".default", "") if is_adapter(key) else unwrapped_name(key)


def _off_as_none(value: object) -> object:
    return None if value is False or value in ([], {}) else value


def _for_replaced_layers(
    state: dict[str, torch.Tensor], values: dict[str, StoredTensor]
) -> dict[str, StoredTensor]:
    """Zeros for the weights that `modules_to_save` has put out of use, whose size may be new."""
    in_use = {id(weight) for key, weight in state.items() if ".original_module." not in key}
    return {
        key: StoredTensor.of(torch.zeros(()).expand(weight.shape))
        for key, weight in state.items()
        if id(weight) not in in_use and key not in values
    }
