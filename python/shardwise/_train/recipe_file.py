"""Reads a recipe from YAML and command-line overrides, and words what is wrong with it."""

import difflib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from shardwise._train.problems import InputError
from shardwise._train.recipe import UNAVAILABLE, Recipe, Section

_PATH_KEYS = ("data.path", "data.eval_path", "output")
_TEXT_KEYS = (*_PATH_KEYS, "model.name")


def _keys_of(section: type[Section], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from _keys_of(field.annotation, f"{name}.")
        else:
            yield prefix + name


_KEYS = [*_keys_of(Recipe), *UNAVAILABLE]
_SECTIONS = list(dict.fromkeys(key.partition(".")[0] for key in _KEYS if "." in key))


class _Loader(yaml.SafeLoader):
    """Refuses a key given twice, of which YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"'{key.value}' is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def load_recipe(path: Path, overrides: Sequence[str] = ()) -> Recipe:
    """Paths in the file are relative to the file, and those in overrides to the working folder."""
    values = _with_absolute_paths(_flatten(_read(path)), path.absolute().parent)
    for override in overrides:
        values |= _with_absolute_paths(_flatten(_parse_override(override)), Path.cwd())

    problems = [problem for item in values.items() if (problem := _objection(*item))]
    if not problems:
        try:
            return Recipe.model_validate(_nest(values))
        except ValidationError as error:
            problems = _describe(error)
    lead = f"the recipe {path} cannot be used:"
    raise InputError(
        f"{lead} {problems[0]}" if len(problems) == 1 else "\n  ".join([lead, *problems])
    )


def _read(path: Path) -> dict[Any, Any]:
    try:
        content = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise InputError(f"cannot read the recipe {path}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"the recipe {path}{line} is not valid YAML: {error.problem}") from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"the recipe {path} is not YAML in UTF-8 or UTF-16: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"the recipe {path} must have the keys model, data and output")
    return content


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = override.removeprefix("--").partition("=")
    if not (override.startswith("--") and equals):
        raise InputError(f"cannot understand '{override}'; set a key as --section.key=value")
    try:
        return {key: text if key in _TEXT_KEYS and text != "null" else yaml.safe_load(text)}
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"the value in '{override}' is not valid YAML") from error


def _flatten(content: dict[Any, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in content.items():
        if isinstance(value, dict) and key not in _KEYS and (value or key in _SECTIONS):
            values |= {f"{key}.{name}": item for name, item in value.items()}
        elif value is not None or key not in _SECTIONS:
            values[str(key)] = value
    return values


def _nest(values: dict[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {"model": {}, "data": {}}
    for key, value in values.items():
        if key not in UNAVAILABLE:
            section, _, name = key.rpartition(".")
            (nested.setdefault(section, {}) if section else nested)[name] = value
    return nested


def _with_absolute_paths(values: dict[str, Any], base: Path) -> dict[str, Any]:
    resolved = dict(values)
    for key in _TEXT_KEYS:
        text = values.get(key)
        if not isinstance(text, str) or not text:
            continue
        try:
            path = base / Path(text).expanduser()
            exists = path.exists()
        except (OSError, RuntimeError) as error:
            raise InputError(f"{key} is not a usable path: {error}") from error
        # A model's name is a hub's, unless it is, or is written like, a folder.
        if key in _PATH_KEYS or exists or text.startswith((".", "~")):
            resolved[key] = str(path)
    return resolved


def _objection(key: str, value: Any) -> str | None:
    if key in _SECTIONS:
        example = next(known for known in _KEYS if known.startswith(f"{key}.")).partition(".")[2]
        return f"{key} must hold keys, as in `{key}: {{{example}: ...}}`, got {value!r}"
    if key.startswith("model.lora."):
        key = "model.lora"
    if key not in _KEYS:
        nearest = _nearest(key)
        return f"unknown key {key}" + (f"; did you mean {nearest}?" if nearest else "")
    if key in _TEXT_KEYS and value == "":
        return f"{key} is empty"
    if key in UNAVAILABLE and value != UNAVAILABLE[key][1]:
        return f"{key} asks for {UNAVAILABLE[key][0]}, which this version lacks; remove the key"
    return None


def _nearest(key: str) -> str | None:
    """By the last part first: the right name is often in the wrong section."""
    name = key.rpartition(".")[2]
    namesakes = [known for known in _KEYS if known.rpartition(".")[2] == name]
    matches = difflib.get_close_matches(
        key.lower(), namesakes or _KEYS + _SECTIONS, n=1, cutoff=0 if namesakes else 0.5
    )
    return matches[0] if matches else None


def _describe(error: ValidationError) -> list[str]:
    problems: dict[str, str] = {}
    for detail in error.errors():
        key = ".".join(map(str, detail["loc"][:2]))
        message = detail["msg"].removeprefix("Value error, ")
        if detail["type"] == "missing":
            message = f"{key} is required"
        elif key:
            expected = message.removeprefix("Input ").replace("for <class 'pathlib.Path'>", "")
            message = f"{key} {expected.strip()}, got {detail['input']!r}"
        problems.setdefault(key, message)
    return list(problems.values())
