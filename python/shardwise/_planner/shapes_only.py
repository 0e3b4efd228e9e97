"""Runs a model for its shapes alone, in next to no time or memory.

A *shape-only* tensor is a plain CPU tensor on pages that are never touched. So a model takes the
same fused paths as in training, which it would not for fake tensors or on the meta device. Small
tensors of integers are computed for real, since models branch on positions, masks and counts.
"""

import functools
import mmap
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from shardwise._compat import TorchDispatchMode, operator_name, pytree, schema_of
from shardwise._nn.lazy import LazyTensor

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


class Observer(Protocol):
    def __call__(
        self, name: str, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
    ) -> None:
        """Hears of each operator that has read or made a shape-only tensor, except for views."""


class ShapesOnly(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.observer: Observer | None = None
        self._storages: dict[int, Storage] = {}
        self._freed: list[Storage] = []

    def tensor_like(self, like: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Returns a shape-only tensor with the sizes and strides of `like`."""
        dtype = dtype or like.dtype
        count = max(like.untyped_storage().nbytes() // like.element_size(), 1)
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        pages = mmap.mmap(-1, count * dtype.itemsize, flags)
        flat = torch.frombuffer(pages, dtype=dtype)
        self._storages[flat.data_ptr()] = Storage(len(pages))
        weakref.finalize(pages, _release, self._storages, flat.data_ptr(), self._freed)
        return flat.as_strided(like.shape, like.stride()).detach()

    def storage_of(self, tensor: torch.Tensor) -> Storage | None:
        """A tensor with real values has none."""
        return self._storages.get(tensor.untyped_storage().data_ptr())

    def take_freed(self) -> list[Storage]:
        """Returns those that have gone since the last call."""
        freed, self._freed[:] = self._freed[:], []
        return freed

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, LazyTensor) for kind in types):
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


def _release(storages: dict[int, Storage], address: int, freed: list[Storage]) -> None:
    freed.append(storages.pop(address))


def _is_small(tensor: torch.Tensor) -> bool:
    return tensor.numel() <= (1024 if tensor.is_floating_point() else _MOST_REAL_ELEMENTS)


def _has_only_indices(name: str, args: Any) -> bool:
    """Indexing needs values only for a mask."""
    return name == "aten::index" and all(one.dtype != torch.bool for one in tensors_of(args[1]))


class _Shape(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def _on_meta(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    leaves, structure = pytree.tree_flatten((args, kwargs))
    shapes = (
        _Shape(one.shape, one.stride(), one.dtype) if isinstance(one, torch.Tensor) else one
        for one in leaves
    )
    return _results_for(op, structure, *shapes)


# Most shape functions are written in Python, and experts and scans repeat their calls.
@functools.lru_cache(maxsize=1024, typed=True)
def _results_for(op: Any, structure: Any, *leaves: Any) -> Any:
    # That of a grouped product takes only bf16, unlike the CPU's kernel.
    is_narrowed = operator_name(op)[0] == "aten::_grouped_mm"

    def made(sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        dtype = torch.bfloat16 if is_narrowed and dtype.is_floating_point else dtype
        return torch.empty_strided(sizes, strides, dtype=dtype, device=_META)

    values = [made(*one) if isinstance(one, _Shape) else one for one in leaves]
    args, kwargs = pytree.tree_unflatten(values, structure)
    takes_device = any(one.name == "device" and one.kwarg_only for one in schema_of(op).arguments)
    results = op(*args, **(kwargs | {"device": _META} if takes_device else kwargs))
    return results.to(leaves[0].dtype) if is_narrowed else results
