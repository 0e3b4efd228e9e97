"""Reads YAML within limits, as values by dotted keys such as `train.steps`.

Every scalar but null stays text, and the recipe's schema gives it its type. YAML's own rules would
make a seven of the folder `007`, eight steps of `010`, and false of the folder `no`.
"""

import itertools
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from shardwise._data import text_files
from shardwise.errors import InputError

LARGEST_BYTES = 64 << 10
DEEPEST = 16
MOST_VALUES = 10_000  # An alias counts as all the values that it stands for.

_TAG = "tag:yaml.org,2002:"
_MERGE = f"{_TAG}merge"


class _Flat(NamedTuple):
    values: dict[str, Any]  # A mapping within a list has dotted keys of its own.
    lines: dict[str, int]


def read(path: Path) -> _Flat:
    """Returns the values of a file, and the line of each key."""
    text = "".join(itertools.islice(text_files.read(path), LARGEST_BYTES // text_files.BLOCK + 1))
    if len(text.encode()) > LARGEST_BYTES:
        raise InputError(f"the recipe {path} is larger than {LARGEST_BYTES >> 10} KiB")
    try:
        return parse(text)
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"the recipe {path}{where} is not valid YAML: {error.problem}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"the recipe {path} is not valid YAML: {error}") from error


def parse(text: str, root: str = "") -> _Flat:
    """Like `read`, for a text that is the value of the key `root`."""
    _check_depth_and_tags(text)
    count = 0

    def flattened(key: str, node: yaml.Node, depth: int) -> _Flat:
        add(flat := _Flat({}, {}), key, node, depth)
        return flat

    def item(node: yaml.Node, depth: int) -> Any:
        is_table = isinstance(node, yaml.MappingNode)
        return flattened("", node, depth + 1).values if is_table else _scalar(node)

    def add(flat: _Flat, key: str, node: yaml.Node, depth: int, is_merged: bool = False) -> None:
        nonlocal count
        values, lines = flat
        count += 1 + len(node.value) * isinstance(node, yaml.SequenceNode)
        if count > MOST_VALUES or depth > DEEPEST:
            raise _refusal(f"it has more than {MOST_VALUES:,} values, or contains itself", node)
        if isinstance(node, yaml.ScalarNode):
            values[key] = _scalar(node)
        elif isinstance(node, yaml.SequenceNode):
            values[key] = [item(one, depth) for one in node.value]
        elif not node.value:
            values[key] = {}
        else:
            # A mapping's own keys come first, since they overrule those that `<<` merges in.
            for name, value in sorted(node.value, key=lambda pair: pair[0].tag == _MERGE):
                if name.tag == _MERGE:
                    for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                        add(flat, key, source, depth + 1, is_merged=True)
                    continue
                inner = f"{key}.{str(_scalar(name)).strip().lower()}".removeprefix(".")
                if inner not in lines:
                    lines[inner] = name.start_mark.line + 1
                    add(flat, inner, value, depth + 1)
                elif not is_merged:  # YAML would silently keep the last.
                    raise _refusal(f"'{inner}' is given twice", name)

    if (document := yaml.compose(text, yaml.SafeLoader)) is None:
        return _Flat({root: None}, {})
    return flattened(root, document, 0)


def _scalar(node: yaml.Node) -> str | None:
    if not isinstance(node, yaml.ScalarNode):
        raise _refusal("a key, or an item of a list, must be one word or number", node)
    return None if node.tag == f"{_TAG}null" else str(node.value)


def _check_depth_and_tags(text: str) -> None:
    """This comes first, because composing recurses, and forgets which tags were written."""
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > DEEPEST:
            raise _refusal(f"it is nested more than {DEEPEST} deep", event)
        if getattr(event, "tag", None) not in (None, f"{_TAG}str"):
            raise _refusal("a recipe takes no tags; write the value alone", event)


def _refusal(problem: str, node: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
