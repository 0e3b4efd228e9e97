"""Finds the tokenizer and the chat template of a model, or of adapters that bring their own."""

import json
from typing import Any

import transformers

from shardwise._models.files import remote_code
from shardwise._models.files.repository import Repository
from shardwise._utils.input_errors import explained
from shardwise.errors import InputError

TEMPLATE = "chat_template.jinja"
MORE_TEMPLATES = "additional_chat_templates"
PROCESSOR_TEMPLATE = "chat_template.json"
_VOCABULARIES = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json"),
    *("spiece.model", "sentencepiece.bpe.model"),
)
TOKENIZER_FILES = (*_VOCABULARIES, "merges.txt", "special_tokens_map.json", "added_tokens.json")


def has_vocabulary(repository: Repository) -> bool:
    return any(name in repository.files for name in _VOCABULARIES)


def open_tokenizer(
    model: Repository,
    adapter: Repository | None,
    config: transformers.PreTrainedConfig,
    trusts_code: bool = False,
) -> transformers.PreTrainedTokenizerBase:
    """Loads the tokenizer. The adapter's vocabulary or template, if any, replaces the model's."""
    owner = adapter if adapter is not None and has_vocabulary(adapter) else model
    with remote_code.loading(
        f"cannot load the tokenizer of '{owner.name}'", owner.name, trusts_code
    ):
        tokenizer: transformers.PreTrainedTokenizerBase = (
            transformers.AutoTokenizer.from_pretrained(
                owner.name, revision=owner.revision, config=config, trust_remote_code=trusts_code
            )
        )
    # Where the files are missing, transformers makes up a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"'{owner.name}' has no tokenizer; save one there with save_pretrained()")
    if adapter is not None:
        tokenizer.chat_template = template_in(adapter) or template_in(model)
    return tokenizer


def use_processor_template(
    tokenizer: transformers.PreTrainedTokenizerBase, model: Repository, adapter: Repository | None
) -> None:
    """An older processor has a template of its own, and the tokenizer's may know no pictures."""
    owner = adapter if adapter is not None and template_in(adapter) else model
    if (path := owner.find(PROCESSOR_TEMPLATE)) is not None:
        with explained(f"cannot read {path}"):
            tokenizer.chat_template = json.loads(path.read_bytes())["chat_template"]


def template_in(repository: Repository) -> Any:
    """Reads the chat template in a tokenizer's form: None, one text, or several by name."""
    names = {"default": TEMPLATE} | {
        file.removeprefix(f"{MORE_TEMPLATES}/").removesuffix(".jinja"): file
        for file in repository.files
        if file.startswith(f"{MORE_TEMPLATES}/") and file.endswith(".jinja")
    }
    with explained(f"cannot read the chat template of '{repository.name}'"):
        paths = {name: repository.find(file) for name, file in names.items()}
        if texts := {name: path.read_text("utf-8") for name, path in paths.items() if path}:
            return texts["default"] if list(texts) == ["default"] else texts
        settings = repository.find("tokenizer_config.json")
        inline = settings and json.loads(settings.read_bytes()).get("chat_template")
        return {t["name"]: t["template"] for t in inline} if isinstance(inline, list) else inline
