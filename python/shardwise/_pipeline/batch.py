"""A step's inputs: what the ranks say of them, and their cutting into microbatches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from shardwise import _C
from shardwise._compat import pytree

# By name, the shapes of what a rank was given.
Shapes: TypeAlias = dict[str, list[Any]]


def _is_presplit(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(map(torch.is_tensor, value))


def _shapes_in(values: Any) -> Iterator[Any]:
    for value in pytree.tree_leaves(values, is_leaf=_is_presplit):
        if _is_presplit(value):
            yield [tuple(tensor.shape) for tensor in value]
        elif isinstance(value, torch.Tensor):
            yield tuple(value.shape)


@dataclass(frozen=True)
class Batch:
    """A tensor in it is cut by rows, and a list of tensors has one for each microbatch."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Any

    def shapes(self) -> Shapes:
        named = {f"argument {index}": value for index, value in enumerate(self.args)}
        named |= self.kwargs | {"target": self.target}
        return {name: list(_shapes_in(value)) for name, value in named.items() if value is not None}

    def to(self, device: torch.device) -> "Batch":
        return self._mapped(lambda tensor: tensor.to(device))

    def copied_to_cpu(self) -> "Batch":
        """Copies the tensors, since pickling a view would take the whole storage behind it."""
        return self._mapped(lambda tensor: tensor.detach().to("cpu", copy=True))

    def cut(self, sizes: list[int]) -> list["Batch"]:
        def piece(value: Any, index: int) -> Any:
            if _is_presplit(value):
                return value[index]
            if isinstance(value, torch.Tensor) and value.dim() > 0 and len(value) == sum(sizes):
                return value.narrow(0, sum(sizes[:index]), sizes[index])
            return value

        def microbatch(index: int) -> Batch:
            values = self.args, self.kwargs, self.target
            return Batch(
                *pytree.tree_map(lambda one: piece(one, index), values, is_leaf=_is_presplit)
            )

        return [microbatch(index) for index in range(len(sizes))]

    def _mapped(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        return Batch(
            *pytree.tree_map_only(torch.Tensor, function, (self.args, self.kwargs, self.target))
        )


def microbatch_sizes(all_shapes: Sequence[Shapes], most: int) -> list[int]:
    """The rows of each microbatch, from the shapes that each rank was given."""
    shapes = [(name, shape) for one in all_shapes for name in one for shape in one[name] if shape]
    lists = [(name, [(*one, 1)[0] for one in s]) for name, s in shapes if isinstance(s, list)]
    tensors = [(name, shape[0]) for name, shape in shapes if isinstance(shape, tuple)]
    return _C.microbatch_sizes(tensors, lists, most)
