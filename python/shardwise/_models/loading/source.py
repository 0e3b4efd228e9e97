"""A Hugging Face model on the hub or in a folder: its config, tokenizer and weight files."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from shardwise._compat import FROM_MODEL_CONFIG, float32_patterns
from shardwise._models.files import adapters, bitsandbytes, processor_files, remote_code
from shardwise._models.files.adapters import StoredAdapter
from shardwise._models.files.repository import Repository
from shardwise._models.files.stored_tensor import StoredTensor
from shardwise._models.files.tokenizer_files import TEMPLATE, open_tokenizer, use_processor_template
from shardwise._models.files.weight_files import (
    files_beside_weights,
    has_weights,
    open_weights,
)
from shardwise._models.structure import describe
from shardwise._utils.input_errors import explained
from shardwise.errors import InputError

# transformers goes on without these if the hub fails to send them.
_OPTIONAL_SETTINGS = ("generation_config.json", "tokenizer_config.json", TEMPLATE)


@dataclass(frozen=True)
class Source:
    name: str
    config: transformers.PreTrainedConfig
    tokenizer: transformers.PreTrainedTokenizerBase
    generation_config: transformers.GenerationConfig | None
    repository: Repository | None = None
    adapter: StoredAdapter | None = None
    is_nf4: bool = False  # Whether bitsandbytes has quantised the stored weights.
    trusts_code: bool = False
    is_random: bool = False  # Whether its weights are drawn, and not read from its files.
    is_for_pictures: bool = False  # Some families also have a class without the vision encoder.

    @classmethod
    def open(
        cls,
        name: str,
        revisions: Mapping[str, str | None] | None = None,
        trusts_code: bool = False,
        is_random: bool = False,
    ) -> "Source":
        """Reads everything but the model's weights. `name` may be that of adapters for a model.

        A repository on the hub is taken at its entry in `revisions`, if it has one.
        """
        revisions = revisions or {}
        repository, adapter = _fetched(name, revisions.get(name)), None
        if adapters.CONFIG in repository.files or _lacks_config(repository):
            if is_random:
                raise InputError(f"'{name}' has adapters; with model.init random, name their base")
            adapter = StoredAdapter.open(repository)
            # transformers takes a folder that has both for a model with its adapters.
            if not (repository.is_local and has_weights(repository)):
                base, revision = adapter.base()
                repository = _fetched(base, revisions.get(base) or revision)
        if repository.find("config.json") is None:
            raise InputError(f"{repository.name}, the base of the adapters, has no config.json")
        config = _config_of(repository, trusts_code)
        quantizations = _drop_quantization(config)
        is_nf4 = not is_random and _is_nf4(quantizations, repository.name)
        of_adapter = adapter.repository if adapter else None
        tokenizer = open_tokenizer(repository, of_adapter, config, trusts_code)
        if _image_token_in(config) is not None and not (
            _is_causal(config) and tokenizer.chat_template
        ):
            use_processor_template(tokenizer, repository, of_adapter)
        return cls(
            repository.name,
            config,
            tokenizer,
            _generation_config_of(repository),
            repository,
            adapter,
            is_nf4,
            trusts_code,
            is_random,
            is_for_pictures=adapter is not None and adapter.is_for_language_model(),
        )

    @property
    def image_token(self) -> int | None:
        """The token in whose places the model puts pictures, if it takes any."""
        return _image_token_in(self.config)

    @property
    def is_only_for_pictures(self) -> bool:
        """Whether transformers knows it only as an image-and-text model."""
        return self.image_token is not None and not _is_causal(self.config)

    def for_pictures(self) -> "Source":
        """The same model in the class that has its vision encoder."""
        kind = type(self.config)
        of_text: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(kind, None)
        has_two = of_text not in (None, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[kind])
        if has_two and self.adapter is not None and not self.is_for_pictures:
            raise InputError(
                f"the adapters '{self.adapter.repository.name}' were made for {of_text.__name__}, "
                "which takes no pictures; use the model that they have been merged into"
            )
        return replace(self, is_for_pictures=True)

    @property
    def auto_class(self) -> Any:
        """The class of transformers that builds or loads this model."""
        if self.is_only_for_pictures or (self.is_for_pictures and self.image_token is not None):
            return transformers.AutoModelForImageTextToText
        return transformers.AutoModelForCausalLM

    @property
    def commits(self) -> dict[str, str]:
        """The commit of each of its repositories that is on the hub."""
        repositories = self.repository, self.adapter.repository if self.adapter else None
        return {one.name: commit for one in repositories if one and (commit := one.commit)}

    def build(self, dtype: torch.dtype) -> transformers.PreTrainedModel:
        """Runs the model's constructor, on the default device."""
        options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": self.trusts_code}
        if self.trusts_code and _fetches_own_code(self.config):
            options["code_revision"] = self.commits.get(self.name)
        problem = f"cannot build the model '{self.name}'"
        with remote_code.loading(problem, self.name, self.trusts_code):
            model: transformers.PreTrainedModel = self.auto_class.from_config(
                copy.deepcopy(self.config), **options
            )
        return model

    def build_on_meta(self, compute: torch.dtype = torch.float32) -> transformers.PreTrainedModel:
        """Builds the model without memory, with fp32 parameters and buffers fit for `compute`."""
        with torch.device("meta"):
            model = self.build(compute)
        if self.adapter is not None and (
            table := self.adapter.replacement_for(embeddings_of(model))
        ):
            resize_vocabulary(model, table.shape[0])
        exact = float32_patterns(model)
        buffers = [b for name, b in model.named_buffers() if any(part in name for part in exact)]
        for tensor in [*model.parameters(), *buffers]:
            if tensor.is_floating_point():
                tensor.data = tensor.data.float()
        if self.generation_config is not None:
            model.generation_config = self.generation_config
        return model

    def processor_files_of_adapter(self) -> dict[str, bytes]:
        return processor_files.settings_in(self.adapter.repository) if self.adapter else {}

    def processor_settings(self) -> object:
        """Changes whenever the processor may have."""
        return processor_files.settings_in(self._owner_of_processor()), transformers.__version__

    def open_processor(self, options: Mapping[str, Any]) -> Any:
        owner = self._owner_of_processor()
        return processor_files.open_processor(owner, self.tokenizer, options, self.trusts_code)

    def _owner_of_processor(self) -> Repository:
        assert self.repository is not None
        of_adapter = self.adapter.repository if self.adapter else None
        return processor_files.owner_of_processor(self.repository, of_adapter)

    def open_weights(self) -> dict[str, StoredTensor]:
        assert self.repository is not None
        return {} if self.is_random else open_weights(self.repository, self.config)


def embeddings_of(model: nn.Module) -> str:
    """Returns the name of the token embedding's weight."""
    return f"{describe(model).token_embedding}.weight"


def resize_vocabulary(model: transformers.PreTrainedModel, size: int) -> None:
    """Resizes a model on the meta device, for adapters that come with added tokens."""
    if size != len(model.get_parameter(embeddings_of(model))):
        with explained(f"cannot give the model the adapters' {size} tokens"), torch.device("meta"):
            model.resize_token_embeddings(size, mean_resizing=False)


def stop_ids_of(model: Any) -> list[int]:
    ids = model.generation_config.eos_token_id if model.can_generate() else None
    return [ids] if isinstance(ids, int) else list(ids or ())


def stop_also_at(model: Any, learnt: list[int]) -> None:
    """Makes generation stop at the `learnt` end tokens too, which a base model may not list."""
    known = stop_ids_of(model)
    if model.can_generate() and (new := [token for token in learnt if token not in known]):
        model.generation_config.eos_token_id = known + new


def silence_transformers() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def _fetched(name: str, revision: str | None = None) -> Repository:
    """Opens a repository and downloads all but its weights, so that a failure shows at once."""
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise InputError(f"a model must be a hub name or a folder; {name} is not a folder")
    repository = Repository.open(name, revision)
    for file in ("config.json", *files_beside_weights(repository), *_OPTIONAL_SETTINGS):
        repository.find(file)
    return repository


def _lacks_config(repository: Repository) -> bool:
    """Whether the repository has only an adapter config. Raises if it has no config at all."""
    if repository.find("config.json") is not None:
        return False
    if repository.find(adapters.CONFIG) is None:
        raise InputError(
            f"model.name must be a hub name or a model's folder; {repository.name} has no "
            "config.json"
        )
    return True


def _fetches_own_code(config: transformers.PreTrainedConfig) -> bool:
    """Whether `from_config` will ask the config's repository for the model's class.

    It does not once it has registered that class, or if "--" names another repository.
    """
    known = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    is_registered = known is not None and not known.__module__.startswith("transformers.")
    reference = remote_code.model_class_in(config)
    return bool(reference) and "--" not in reference and not is_registered


def _is_causal(config: transformers.PreTrainedConfig) -> bool:
    is_known = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return is_known or bool(remote_code.model_class_in(config))


def _image_token_in(config: transformers.PreTrainedConfig) -> int | None:
    is_known = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    token = getattr(config, "image_token_id", None)
    return token if is_known and isinstance(token, int) else None


def _config_of(repository: Repository, trusts_code: bool) -> transformers.PreTrainedConfig:
    name = repository.name
    problem = f"cannot load the model '{name}'; check model.name and the network"
    with remote_code.loading(problem, name, trusts_code):
        config: transformers.PreTrainedConfig = transformers.AutoConfig.from_pretrained(
            name, revision=repository.revision, trust_remote_code=trusts_code
        )
    if not _is_causal(config) and _image_token_in(config) is None:
        raise InputError(f"'{name}' is a {config.model_type} model, not a causal language model")
    # transformers also offers the decoder of such a model alone, which then has no input.
    is_for_speech = type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING
    if config.is_encoder_decoder or (is_for_speech and type(config).is_encoder_decoder):
        raise InputError(
            f"model.name is a {config.model_type} model, whose decoder would train without the "
            "encoder that it reads from; choose a causal language model"
        )
    return config


def _drop_quantization(config: transformers.PreTrainedConfig) -> list[Any]:
    """Takes such settings out of the config and those nested in it, and returns them."""
    inner = [one for one in vars(config).values() if isinstance(one, transformers.PreTrainedConfig)]
    own = vars(config).pop("quantization_config", None)
    return [own] * (own is not None) + [found for one in inner for found in _drop_quantization(one)]


def _is_nf4(quantizations: list[Any], name: str) -> bool:
    if not all(isinstance(one, dict) and bitsandbytes.is_nf4(one) for one in quantizations):
        raise InputError(
            f"'{name}' is quantised, and not in the nf4 of bitsandbytes, so it cannot be trained; "
            "use its original"
        )
    return bool(quantizations)


def _generation_config_of(repository: Repository) -> transformers.GenerationConfig:
    """Reads generation_config.json, or config.json, where older models have those settings."""
    file = "generation_config.json"
    options: dict[str, Any] = {"revision": repository.revision}
    if repository.find(file) is None:
        file, options[FROM_MODEL_CONFIG] = "config.json", True
    with explained(f"cannot load the generation settings in the {file} of '{repository.name}'"):
        return transformers.GenerationConfig.from_pretrained(repository.name, file, **options)
