"""Reads a recipe from YAML and command-line overrides, and words what is wrong with it."""

import difflib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import ValidationError

from shardwise._data.files import is_hub_name
from shardwise._data.settings import Entry
from shardwise._train import yaml_file
from shardwise._train.recipe import Recipe
from shardwise._utils.schema import Section, as_number
from shardwise.errors import InputError

_DATA_KEYS = ("data.path", "data.eval_path")
_PATH_KEYS = (*_DATA_KEYS, "model.chat_template", "model.name", "output")
_COLUMNS = "data.columns"  # Its own keys are the user's to choose.
_PROCESSOR = "model.processor."  # And these depend on the model.
_ALTERNATIVES = [("train.epochs", "train.steps"), ("data.eval_path", "data.eval_fraction")]
_ENTRY_KEYS = list(Entry.model_fields)


def _keys_of(section: type[Section], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        kind = next(iter(get_args(field.annotation)), field.annotation)  # It may be optional.
        if isinstance(kind, type) and issubclass(kind, Section):
            yield from _keys_of(kind, f"{prefix}{name}.")
        else:
            yield prefix + name


_KEYS = list(_keys_of(Recipe))
_SECTIONS = list(dict.fromkeys(key.rpartition(".")[0] for key in _KEYS if "." in key))


def load_recipe(source: Path | Mapping[str, Any], overrides: Sequence[str] = ()) -> Recipe:
    """Paths in a file are relative to the file, and all others to the working folder."""
    if isinstance(source, Path):
        name, base = f"the recipe {source}", source.absolute().parent
        content, lines = yaml_file.read(source)
    else:
        name, base = "the recipe", Path.cwd()
        content, lines = _parse_mapping(source), {}
    if "" in content:
        raise InputError(f"{name} must have the keys model, data and output")
    values = _with_absolute_paths(_spelt_out(content), base)
    changes: dict[str, Any] = {}
    for override in overrides:
        changes |= _with_absolute_paths(_parse_override(override), Path.cwd())
    for pair in _ALTERNATIVES:
        for key, alternative in (pair, pair[::-1]):
            if changes.get(key) is not None:
                values.pop(alternative, None)
    values |= changes
    lines = {key: line for key, line in lines.items() if key not in changes}

    problems = {key: text for key in values if (text := _objection(key, values[key]))}
    if not problems:
        try:
            return Recipe.model_validate({"model": {}, "data": {}} | _nest(values))
        except ValidationError as error:
            problems = _describe(error)
    texts = [
        f"line {lines[key]}: {text}" if key in lines else text for key, text in problems.items()
    ]
    lead = f"{name} cannot be used:"
    raise InputError(f"{lead} {texts[0]}" if len(texts) == 1 else "\n  ".join([lead, *texts]))


def _parse_mapping(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Goes through YAML, so that a dict means what a file with the same content does."""

    def plain(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, Mapping):
            return dict(value)
        if getattr(value, "ndim", None) == 0:  # It is a number of numpy or torch.
            return value.item()
        raise TypeError(
            f"it has a {type(value).__name__}; give text, numbers, paths, lists and dicts"
        )

    try:
        return yaml_file.parse(yaml.safe_dump(json.loads(json.dumps(recipe, default=plain)))).values
    except (TypeError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(
            f"the recipe cannot be used: {getattr(error, 'problem', error)}"
        ) from error


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = override.removeprefix("--").partition("=")
    if not (override.startswith("--") and equals):
        raise InputError(f"cannot understand '{override}'; set a key as --section.key=value")
    try:
        is_list = key in _DATA_KEYS and text.startswith("[") and text.endswith("]")
        if key in _PATH_KEYS and text != "null" and not is_list:
            return {key: text}
        return _spelt_out(yaml_file.parse(text, key)[0])
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"the value in '{override}' is not valid YAML") from error


def _spelt_out(values: dict[str, Any]) -> dict[str, Any]:
    """`train:` alone says nothing, whereas `model.lora: {}` switches LoRA on."""
    if values.get("parallel") == "auto":
        values = values | {"parallel": None, "parallel.auto": "true"}
    outer = [section for section in _SECTIONS if "." not in section]
    return {k: v for k, v in values.items() if k not in outer or v not in (None, {})}


def _nest(values: dict[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in values.items():
        *sections, name = key.split(".")
        table = nested
        for section in sections:
            table[section] = table.get(section) or {}
            table = table[section]
        items = value if isinstance(value, list) else ()
        table[name] = [_nest(one) if isinstance(one, dict) else one for one in items] or value
    return nested


def _with_absolute_paths(values: dict[str, Any], base: Path) -> dict[str, Any]:
    resolved = dict(values)
    for key in values.keys() & _PATH_KEYS:
        if key in _DATA_KEYS and isinstance(values[key], list):
            entries = (one if isinstance(one, dict) else {"path": one} for one in values[key])
            resolved[key] = [
                one | {"path": _absolute(key, one.get("path"), base)} for one in entries
            ]
        else:
            resolved[key] = _absolute(key, values[key], base)
    return resolved


def _absolute(key: str, text: Any, base: Path) -> Any:
    if not isinstance(text, str) or not text:
        return text
    try:
        path = base / Path(text).expanduser()
        if key == "model.name":  # It is on the hub unless it is, or looks like, a folder.
            is_on_hub = not (path.exists() or text.startswith((".", "~")))
        else:
            is_on_hub = key in _DATA_KEYS and is_hub_name(text, base)
    except (OSError, RuntimeError) as error:
        raise InputError(f"{key} is not a usable path: {error}") from error
    return text if is_on_hub else str(path)


def _objection(key: str, value: Any) -> str | None:
    if key in _SECTIONS and value in (None, {}):
        return None
    if key in _SECTIONS:
        example = next(known for known in _KEYS if known.startswith(f"{key}.")).rpartition(".")[2]
        return f"{key} must hold keys, as in `{key}: {{{example}: ...}}`, got {value!r}"
    if key not in _KEYS and key.rpartition(".")[0] != _COLUMNS and not key.startswith(_PROCESSOR):
        nearest = _nearest(key)
        return f"unknown key {key}" + (f"; did you mean {nearest}?" if nearest else "")
    if key in _PATH_KEYS and value in ("", []):
        return f"{key} is empty"
    for entry in value if key in _DATA_KEYS and isinstance(value, list) else ():
        if not entry.get("path"):
            return f"each item of {key} must be a path, or have one, as in {{path: a, weight: 2}}"
        for name in entry:
            if name not in _ENTRY_KEYS and name.rpartition(".")[0] != "columns":
                return f"unknown key {name} in {key}; an item takes {', '.join(_ENTRY_KEYS)}"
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
        if detail["loc"][2:3] == ("several",) and len(detail["loc"]) > 4:
            key += f", item {int(detail['loc'][3]) + 1}: {detail['loc'][4]}"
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
