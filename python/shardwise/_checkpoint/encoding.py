"""Python values as JSON. Each JSON object has one key, which says what kind of value it is."""

import base64
import math
import numbers
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch

DEEPEST = 32

_COLLECTIONS = {"tuple": tuple, "set": set}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is no dtype of this torch")
    return dtype


def encode(
    value: Any, place: str, store: Callable[[torch.Tensor, str], str], depth: int = 0
) -> Any:
    """`store(tensor, place)` returns the name under which it keeps a tensor."""
    if depth > DEEPEST:
        raise ValueError(f"{place} is nested more than {DEEPEST} deep, or contains itself")

    def inner(item: Any, key: object) -> Any:
        return encode(item, f"{place}/{key}", store, depth + 1)

    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else {"float": str(float(value))}
    if isinstance(value, torch.Tensor):
        return {"tensor": store(value, place)}
    if isinstance(value, torch.dtype):
        return {"dtype": dtype_name(value)}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, Mapping):
        pairs = [[inner(key, "key"), inner(item, key)] for key, item in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, list | tuple | set):
        items = [inner(item, index) for index, item in enumerate(value)]
        tag = next((tag for tag, kind in _COLLECTIONS.items() if isinstance(value, kind)), None)
        return items if tag is None else {tag: items}
    if (numpy := sys.modules.get("numpy")) is not None:
        if isinstance(value, numpy.ndarray):
            return {"array": store(torch.from_numpy(value.copy()), place)}
        if isinstance(value, numpy.bool_):
            return bool(value)
    raise TypeError(
        f"{place} is a {type(value).__name__}, which a checkpoint cannot hold; use tensors, "
        "numbers, text, bytes, lists, tuples, sets and dicts, such as a state_dict() gives"
    )


def decode(encoded: Any, fetch: Callable[[str], Any], depth: int = 0) -> Any:
    """Raises ValueError or TypeError for anything that `encode` does not give."""
    if depth > 2 * DEEPEST + 2:
        raise ValueError("a value is nested too deeply")
    match encoded:
        case None | bool() | int() | float() | str():
            return encoded
        case list():
            return [decode(item, fetch, depth + 1) for item in encoded]
        case {"tensor": str(name)}:
            return fetch(name)
        case {"array": str(name)}:
            tensor = fetch(name)
            return tensor.numpy() if isinstance(tensor, torch.Tensor) else tensor
        case {"float": str(text)}:
            return float(text)
        case {"dtype": str(name)}:
            return dtype_named(name)
        case {"bytes": str(text)}:
            return base64.b64decode(text, validate=True)
        case {"dict": list(pairs)}:
            return dict(decode(pairs, fetch, depth))
        case {"counter": list(pairs)}:
            return Counter(dict(decode(pairs, fetch, depth)))
        case {"tuple": list(items)}:
            return tuple(decode(items, fetch, depth))
        case {"set": list(items)}:
            return set(decode(items, fetch, depth))
    raise ValueError(f"{encoded!r:.60} is no known kind of value")
