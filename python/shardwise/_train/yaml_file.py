"""Reads YAML within limits, and remembers the line of each key."""

import codecs
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from shardwise.errors import InputError

LARGEST_BYTES = 64 << 10
DEEPEST = 16
MOST_VALUES = 10_000  # With each alias counted as what it stands for.

_TAG = "tag:yaml.org,2002:"


def _refusal(problem: str, node: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str, text_keys: Collection[str]) -> None:
        super().__init__(text)
        self._text_keys = text_keys
        self._depth = 0
        self._values = 0
        self.lines: dict[str, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        if getattr(event, "tag", None) not in (None, f"{_TAG}str"):
            raise _refusal("a recipe takes no tags; write the value alone", event)
        self._depth += 1
        if self._depth > DEEPEST:
            raise _refusal(f"it is nested more than {DEEPEST} deep", event)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def tidy(self, node: yaml.Node, key: str, depth: int = 0) -> None:
        self._values += 1
        if self._values > MOST_VALUES or depth > DEEPEST:
            raise _refusal(f"it has more than {MOST_VALUES:,} values, or contains itself", node)
        if isinstance(node, yaml.ScalarNode):
            # YAML would make 007 a seven, 010 an eight, 1:30 ninety, and a folder "no" false.
            is_text = key in self._text_keys or re.fullmatch(r"0\d+|\d+:[\d:.]+", node.value)
            if is_text and node.tag != f"{_TAG}null":
                node.tag = f"{_TAG}str"
        elif isinstance(node, yaml.SequenceNode):
            for item in node.value:
                self.tidy(item, key, depth + 1)
        else:
            self._tidy_mapping(node, key, depth)

    def _tidy_mapping(self, node: yaml.Node, key: str, depth: int) -> None:
        seen = set()
        for name, value in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise _refusal("a key must be a word", name)
            name.value = name.value.strip().lower()
            if name.value in seen:  # YAML would silently keep the last.
                raise _refusal(f"'{name.value}' is given twice", name)
            seen.add(name.value)
            inner = key if name.tag == f"{_TAG}merge" else f"{key}.{name.value}".removeprefix(".")
            self.lines[inner] = name.start_mark.line + 1
            self.tidy(value, inner, depth + 1)


def parse(text: str, text_keys: Collection[str], key: str = "") -> tuple[Any, dict[str, int]]:
    """The value of `key`, and the lines by dotted keys. Values under `text_keys` stay text."""
    loader = _Loader(text, text_keys)
    node = loader.get_single_node()
    if node is None:
        return None, {}
    loader.tidy(node, key)
    return loader.construct_document(node), loader.lines


def read(path: Path, text_keys: Collection[str]) -> tuple[Any, dict[str, int]]:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the recipe {path}: {error.strerror}") from error
    if len(data) > LARGEST_BYTES:
        raise InputError(f"the recipe {path} is larger than {LARGEST_BYTES >> 10} KiB")

    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    if bad := re.search("[\0\ufffd]", text):
        line = text.count("\n", 0, bad.start()) + 1
        raise InputError(f"the recipe {path}, line {line} is not UTF-8 text; save it as UTF-8")
    try:
        return parse(text, text_keys)
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"the recipe {path}{where} is not valid YAML: {error.problem}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"the recipe {path} is not valid YAML: {error}") from error
