"""Runs a model for its shapes alone, in next to no time or memory.

A *shape-only* tensor is a plain CPU tensor on pages that are never touched. So a model takes the
same fused paths as in training, which it would not for fake tensors or on the meta device. Small
tensors of integers are computed for real, since models branch on positions, masks and counts.
"""

import mmap
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from shardwise._compat import TorchDispatchMode, operator_name, pytree, schema_of

_META = torch.device("meta")
_MAP_NORESERVE = 0x4000  # The mmap module has this only from Python 3.13.
_MOST_REAL_ELEMENTS = 1 << 22
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# These return views, although their schemas do not say so.
_UNDECLARED_VIEWS = {"aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes"}
_CHOOSING = {"aten::topk", "aten::sort", "aten::argmax", "aten::max"}


@dataclass(eq=False)
class Storage:
    bytes: int
    is_freed: bool = False


class Observer(Protocol):
    def __call__(
        self, name: str, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
    ) -> None:
        """Hears of each operator that has read or made a shape-only tensor, except for views."""


class ShapesOnly(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.observer: Observer | None = None
        self._storages: dict[int, Storage] = {}

    def tensor_like(self, like: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Returns a shape-only tensor with the sizes and strides of `like`."""
        dtype = dtype or like.dtype
        count = max(like.untyped_storage().nbytes() // like.element_size(), 1)
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        pages = mmap.mmap(-1, count * dtype.itemsize, flags)
        flat = torch.frombuffer(pages, dtype=dtype)
        storage = self._storages[flat.data_ptr()] = Storage(len(pages))
        weakref.finalize(pages, setattr, storage, "is_freed", True)
        return flat.as_strided(like.shape, like.stride()).detach()

    def storage_of(self, tensor: torch.Tensor) -> Storage | None:
        """A tensor with real values has none."""
        found = self._storages.get(tensor.untyped_storage().data_ptr())
        return None if found is None or found.is_freed else found

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # A lazy tensor comes back with what it makes of the call.
        kwargs, (name, _) = kwargs or {}, operator_name(op)
        inputs = tensors_of((args, kwargs))
        is_on_meta = any(one.is_meta for one in inputs) or kwargs.get("device") == _META
        if op.is_view or name in _UNDECLARED_VIEWS or is_on_meta:
            return op(*args, **kwargs)
        has_values = not any(map(self.storage_of, inputs))
        if schema_of(op).is_mutable:
            if has_values or torch.Tag.inplace_view in op.tags:
                return op(*args, **kwargs)
            result = kwargs.get("out", args[0])
        elif _NEEDS_VALUES & {*op.tags} and not _has_only_indices(name, args):
            return op(*args, **kwargs)  # Untouched pages read as zeros.
        else:
            shapes = _on_meta(op, args, kwargs)
            if has_values and all(map(_is_small, tensors_of(shapes))):
                return op(*args, **kwargs)
            result = pytree.tree_map_only(
                torch.Tensor, lambda like: self._result_like(like, name, inputs), shapes
            )
        if self.observer is not None:
            self.observer(name, inputs, tensors_of(result))
        return result

    def _result_like(
        self, like: torch.Tensor, name: str, inputs: Sequence[torch.Tensor]
    ) -> torch.Tensor:
        if not _is_small(like) or (like.is_floating_point() and like.numel() > 0):
            return self.tensor_like(like)
        if name in _CHOOSING and like.numel() > 0:
            # A router that takes its experts in turn loads them evenly.
            return (torch.arange(like.numel()) % inputs[0].shape[-1]).view(like.shape)
        return torch.zeros(like.shape, dtype=like.dtype)


def tensors_of(value: object) -> list[torch.Tensor]:
    """The tensors in nested tuples, lists and dicts, in their order."""
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _is_small(tensor: torch.Tensor) -> bool:
    return tensor.numel() <= (1024 if tensor.is_floating_point() else _MOST_REAL_ELEMENTS)


def _has_only_indices(name: str, args: Any) -> bool:
    """Indexing needs values only for a mask."""
    return name == "aten::index" and all(one.dtype != torch.bool for one in tensors_of(args[1]))


def _on_meta(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def moved(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)

    args, kwargs = pytree.tree_map_only(torch.Tensor, moved, (args, kwargs))
    takes_device = any(one.name == "device" and one.kwarg_only for one in schema_of(op).arguments)
    return op(*args, **(kwargs | {"device": _META} if takes_device else kwargs))
