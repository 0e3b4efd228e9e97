"""Loads a model's processor, with a recipe's `model.processor` as the settings for pictures."""

import difflib
from collections.abc import Mapping
from typing import Any

import transformers

from shardwise._models.files import remote_code
from shardwise._models.files.repository import Repository
from shardwise._utils.input_errors import explained, summary_of
from shardwise._utils.text import listed
from shardwise.errors import InputError

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


def owner_of_processor(model: Repository, adapter: Repository | None) -> Repository:
    """Adapters may have been trained on pictures of another size."""
    return adapter if adapter is not None and any(map(adapter.find, PROCESSOR_FILES)) else model


def settings_in(repository: Repository) -> dict[str, bytes]:
    return {name: path.read_bytes() for name in PROCESSOR_FILES if (path := repository.find(name))}


def open_processor(
    repository: Repository,
    tokenizer: transformers.PreTrainedTokenizerBase,
    options: Mapping[str, Any],
    trusts_code: bool,
) -> Any:
    name = repository.name
    if not settings_in(repository):
        raise InputError(
            f"'{name}' has no processor for pictures; save one there with save_pretrained()"
        )
    with remote_code.loading(f"cannot load the processor of '{name}'", name, trusts_code):
        try:
            processor = transformers.AutoProcessor.from_pretrained(
                name, revision=repository.revision, trust_remote_code=trusts_code
            )
        except ImportError as error:
            raise InputError(
                f"the processor of '{name}' needs another package; install shardwise[vision] "
                f"({summary_of(error)})"
            ) from error
        own = processor.image_processor
    processor.tokenizer, processor.chat_template = tokenizer, tokenizer.chat_template
    if options:
        processor.image_processor = _with_options(own, options)
    for key, fixed in getattr(processor, "images_kwargs", {}).items():
        if options.get(key, fixed) != fixed:
            raise InputError(
                f"model.processor has {key}, but a {type(processor).__name__} resets that to "
                f"{fixed} whenever it is loaded, so the export could not keep it; remove it"
            )
    return processor


def _with_options(own: Any, options: Mapping[str, Any]) -> Any:
    settings, known = own.to_dict(), sorted(own.valid_kwargs.__annotations__)
    for key, value in options.items():
        if key not in known:
            nearest = difflib.get_close_matches(key, known, n=1)
            raise InputError(
                f"model.processor has {key}, but a {type(own).__name__} has no such setting; "
                + (f"did you mean {nearest[0]}? " if nearest else "")
                + f"It has {listed(known, 40)}"
            )
        usual: Any = settings.get(key)
        if isinstance(usual, bool) and not isinstance(value, bool):
            raise InputError(f"model.processor.{key} must be true or false, got {value!r:.60}")
        # Qwen's `size` has two limits, of which a user may give one.
        is_partial = (
            isinstance(value, dict) and isinstance(usual, dict) and value.keys() <= usual.keys()
        )
        settings[key] = usual | value if is_partial else value
    with explained(f"model.processor does not fit a {type(own).__name__}"):
        return type(own).from_dict(settings)
