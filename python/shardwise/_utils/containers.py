"""Tensors inside whatever a forward takes and returns."""

import copy
import dataclasses
import types
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import torch

_OPAQUE = (str, bytes, int, float, type, types.NoneType, types.ModuleType, torch.nn.Module)


def _children(value: object) -> Iterable[object]:
    if isinstance(value, Mapping):
        yield from value.values()
    elif isinstance(value, list | tuple | set | frozenset | deque):
        yield from value
    yield from getattr(value, "__dict__", {}).values()
    for base in type(value).__mro__:
        if "__slots__" in vars(base):
            for name, member in vars(base).items():
                if isinstance(member, types.MemberDescriptorType):
                    yield getattr(value, name, None)


def tensors_in(root: object) -> list[torch.Tensor]:
    """Every tensor reachable through containers and attributes, except through modules."""
    tensors = []
    seen = set()
    pending = [root]
    while pending:
        value = pending.pop()
        if isinstance(value, _OPAQUE) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        else:
            pending.extend(_children(value))
    return tensors


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    """Casts the floating-point tensors in tuples, lists, dicts and dataclasses.

    A container in which nothing changes is returned itself, since the model may write to it.
    """
    if isinstance(value, torch.Tensor):
        return value.to(dtype) if value.is_floating_point() else value

    items: dict[Any, Any]
    if isinstance(value, dict):
        items = value
    elif isinstance(value, list | tuple):
        items = dict(enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        return value

    results = {key: cast_floats(item, dtype) for key, item in items.items()}
    changed = {key: item for key, item in results.items() if item is not items[key]}
    if not changed:
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(results.values())
    result: Any = copy.copy(value)
    for key, item in changed.items():
        if isinstance(value, dict | list):
            result[key] = item
        else:
            object.__setattr__(result, key, item)  # The dataclass may be frozen.
    return result
