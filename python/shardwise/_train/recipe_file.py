"""Reads a recipe from YAML and command-line overrides, and words what is wrong with it."""

import difflib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import ValidationError

from shardwise._data.files import is_hub_name
from shardwise._train import yaml_file
from shardwise._train.recipe import Recipe
from shardwise._utils.schema import Section, as_number
from shardwise.errors import InputError

_DATA_KEYS = ("data.path", "data.eval_path")
_PATH_KEYS = (*_DATA_KEYS, "model.chat_template", "model.name", "output")
_COLUMNS = "data.columns"  # Its own keys are the user's to choose.
_ALTERNATIVES = {"train.epochs": "train.steps", "train.steps": "train.epochs"}


def _keys_of(section: type[Section], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        kind = next(iter(get_args(field.annotation)), field.annotation)  # It may be optional.
        if isinstance(kind, type) and issubclass(kind, Section):
            yield from _keys_of(kind, f"{prefix}{name}.")
        else:
            yield prefix + name


_KEYS = list(_keys_of(Recipe))
_SECTIONS = list(dict.fromkeys(key.rpartition(".")[0] for key in _KEYS if "." in key))


def load_recipe(path: Path, overrides: Sequence[str] = ()) -> Recipe:
    """Paths in the file are relative to the file, and those in overrides to the working folder."""
    content, lines = yaml_file.read(path)
    if "" in content:
        raise InputError(f"the recipe {path} must have the keys model, data and output")
    values = _with_absolute_paths(_without_empty_sections(content), path.absolute().parent)
    changes: dict[str, Any] = {}
    for override in overrides:
        changes |= _with_absolute_paths(_parse_override(override), Path.cwd())
    for key, alternative in _ALTERNATIVES.items():
        if changes.get(key) is not None:
            values.pop(alternative, None)
    values |= changes
    lines = {key: line for key, line in lines.items() if key not in changes}

    problems = {key: text for key in values if (text := _objection(key, values[key]))}
    if not problems:
        try:
            return Recipe.model_validate(_nest(values))
        except ValidationError as error:
            problems = _describe(error)
    texts = [
        f"line {lines[key]}: {text}" if key in lines else text for key, text in problems.items()
    ]
    lead = f"the recipe {path} cannot be used:"
    raise InputError(f"{lead} {texts[0]}" if len(texts) == 1 else "\n  ".join([lead, *texts]))


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = override.removeprefix("--").partition("=")
    if not (override.startswith("--") and equals):
        raise InputError(f"cannot understand '{override}'; set a key as --section.key=value")
    try:
        if key in _PATH_KEYS and text != "null":
            return {key: text}
        return _without_empty_sections(yaml_file.parse(text, key)[0])
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"the value in '{override}' is not valid YAML") from error


def _without_empty_sections(values: dict[str, Any]) -> dict[str, Any]:
    """`train:` alone says nothing, whereas `model.lora: {}` switches LoRA on."""
    outer = [section for section in _SECTIONS if "." not in section]
    return {k: v for k, v in values.items() if k not in outer or v not in (None, {})}


def _nest(values: dict[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {"model": {}, "data": {}}
    for key, value in values.items():
        *sections, name = key.split(".")
        table = nested
        for section in sections:
            table[section] = table.get(section) or {}
            table = table[section]
        table[name] = value
    return nested


def _with_absolute_paths(values: dict[str, Any], base: Path) -> dict[str, Any]:
    resolved = dict(values)
    for key in _PATH_KEYS:
        text = values.get(key)
        if not isinstance(text, str) or not text:
            continue
        try:
            path = base / Path(text).expanduser()
            if key == "model.name":  # It is on the hub unless it is, or looks like, a folder.
                is_on_hub = not (path.exists() or text.startswith((".", "~")))
            else:
                is_on_hub = key in _DATA_KEYS and is_hub_name(text, base)
        except (OSError, RuntimeError) as error:
            raise InputError(f"{key} is not a usable path: {error}") from error
        if not is_on_hub:
            resolved[key] = str(path)
    return resolved


def _objection(key: str, value: Any) -> str | None:
    if key in _SECTIONS and value in (None, {}):
        return None
    if key in _SECTIONS:
        example = next(known for known in _KEYS if known.startswith(f"{key}.")).rpartition(".")[2]
        return f"{key} must hold keys, as in `{key}: {{{example}: ...}}`, got {value!r}"
    if key not in _KEYS and key.rpartition(".")[0] != _COLUMNS:
        nearest = _nearest(key)
        return f"unknown key {key}" + (f"; did you mean {nearest}?" if nearest else "")
    if key in _PATH_KEYS and value == "":
        return f"{key} is empty"
    return None


def _nearest(key: str) -> str | None:
    """Keys with the same last part come first, since a name is often in the wrong section."""
    name = key.rpartition(".")[2]
    namesakes = [known for known in _KEYS if known.rpartition(".")[2] == name]
    matches = difflib.get_close_matches(
        key.lower(), namesakes or _KEYS + _SECTIONS, n=1, cutoff=0 if namesakes else 0.5
    )
    return matches[0] if matches else None


def _describe(error: ValidationError) -> dict[str, str]:
    problems: dict[str, str] = {}
    for detail in error.errors():
        key = ".".join(
            map(str, detail["loc"][: 3 if detail["loc"][:2] == ("model", "lora") else 2])
        )
        message = detail["msg"].removeprefix("Value error, ")
        if detail["type"] == "missing":
            message = f"{key} is required"
        elif key == "train":
            message = f"it {message}"
        elif key:
            expected = message.removeprefix("Input ").replace("for <class 'pathlib.Path'>", "")
            message = f"{key} {expected.strip()}, got {as_number(detail['input'])!r:.80}"
        if key in problems and detail["type"] == "literal_error":  # It may be "auto" as well.
            problems[key] += f"; it may also be {detail['ctx']['expected']}"
        problems.setdefault(key, message)
    return problems
