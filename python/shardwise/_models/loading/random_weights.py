"""The weights of a model that is trained from scratch, of which each rank makes only its part.

They come from the model's own initialiser, run on a copy of the model that no layout has changed.
Small weights are made whole. For a large one the initialiser's writes are recorded, and played back
on the part that is asked for, with random numbers that depend on an element's index alone.
"""

import contextlib
import functools
import hashlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedModel

from shardwise import _C
from shardwise._compat import INITIALISER, Operator, TorchDispatchMode, parameter_table, pytree
from shardwise._models.files.stored_tensor import StoredTensor
from shardwise._models.loading.source import Source
from shardwise._nn.changes import Patch
from shardwise._utils.input_errors import explained
from shardwise.errors import InputError

aten = torch.ops.aten

_SMALL = 1 << 14  # Elements.
# These have the defaults of their two parameters.
_DRAWS = {aten.normal_.default: (0.0, 1.0), aten.uniform_.default: (0.0, 1.0)}
_OVERWRITES = (*_DRAWS, aten.zero_.default, aten.fill_.Scalar)
_SCALINGS = (aten.mul_.Tensor, aten.div_.Tensor)


def of(source: Source, seed: int) -> dict[str, StoredTensor]:
    """Returns the values for each key of the model's state dict."""
    with _seeded(_key(seed)), register_module_parameter_registration_hook(_on_meta_if_large):
        model = source.build(torch.float32)

    @functools.lru_cache(1)  # A weight may be read in several pieces, one after another.
    def recorded(name: str) -> _Recording:
        return _initialise(model, name, seed)

    def read(name: str, index: Any) -> torch.Tensor:
        return recorded(name).read(index)

    first_names = {weight: name for name, weight in model.named_parameters()}  # Of tied weights.
    return {
        key: StoredTensor(tuple(tensor.shape), functools.partial(read, first_names[tensor]))
        if tensor.is_meta
        else StoredTensor.of(tensor.detach().clone())  # Initialising a large weight draws it again.
        for key, tensor in model.state_dict(keep_vars=True).items()
    }


def _key(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


@contextlib.contextmanager
def _seeded(key: int) -> Iterator[None]:
    with torch.random.fork_rng([], device_type="cpu"), torch.device("cpu"), torch.no_grad():
        torch.default_generator.manual_seed(key)
        yield


def _on_meta_if_large(_module: nn.Module, _name: str, weight: nn.Parameter, /) -> Any:
    if weight.is_meta or weight.dim() < 2 or weight.numel() <= _SMALL:
        return None
    return nn.Parameter(torch.empty_like(weight, device="meta"), weight.requires_grad)


def _initialise(model: PreTrainedModel, name: str, seed: int) -> "_Recording":
    """Initialises the weight's module and then those around it, which may scale what they hold."""
    *path, leaf = name.split(".")
    calls: list[Any] = []
    initialiser = getattr(model, INITIALISER)
    for depth in range(len(path) + 1):
        module = model.get_submodule(".".join(path[:depth]))
        initialiser = getattr(module, INITIALISER, initialiser)
        calls.append(functools.partial(initialiser, module))
    if hasattr(module, "reset_parameters"):  # The constructors of torch's layers call this.
        calls.append(module.reset_parameters)

    recording = _Recording(model.get_parameter(name).shape, _key(seed, name))
    with Patch() as patch, _seeded(recording.key), explained(f"cannot initialise {name}"):
        patch.set(module, leaf, nn.Parameter(recording.whole), parameter_table)
        with recording:
            for call in reversed(calls):
                call()
    if not recording.is_filled:
        raise InputError(
            f"model.init cannot be random, since the initialiser of this {type(model).__name__} "
            f"does not fill {name}; save a new model with save_pretrained(), and train that"
        )
    return recording


class _Write(NamedTuple):
    """An op on some rows of a weight, with all its dimensions but the last taken as one."""

    operator: Operator
    arguments: tuple[float, ...]
    rows: range


class _Recording(TorchDispatchMode):
    """Records the writes to `whole` in place of doing them, so that it takes no memory.

    At any other use of its values, such as by a truncated normal, it is filled after all.
    """

    def __init__(self, shape: torch.Size, key: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.key = key
        self.whole = torch.empty(shape, dtype=torch.float32, device="cpu")
        self.is_filled = False
        self._writes: list[_Write] | None = []  # It is None once `whole` has the values.
        self._width, self._height = shape[-1], math.prod(shape[:-1])

    def __torch_dispatch__(
        self, operator: Operator, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        uses_it = any(map(self._is_part, pytree.tree_leaves((args, kwargs))))
        if uses_it and not operator.is_view and self._writes is not None:
            if (write := self._as_write(operator, *args)) is not None:
                is_whole = len(write.rows) == self._height and operator in _OVERWRITES
                self._writes = [write] if is_whole else [*self._writes, write]
                self.is_filled |= is_whole
                return args[0]
            self._play(self.whole.view(-1, self._width), torch.arange(self._height), 0)
            self._writes, self.is_filled = None, True
        return operator(*args, **kwargs or {})

    def read(self, index: Any) -> torch.Tensor:
        """Takes `...` or slices, as a stored tensor does."""
        if self._writes is None:
            return self.whole[index]
        given = () if index is ... else index if isinstance(index, tuple) else (index,)
        slices: list[slice] = [*given, *[slice(None)] * (self.whole.dim() - len(given))]
        *outer, last = slices
        rows = torch.arange(self._height, device="cpu").view(self.whole.shape[:-1])[tuple(outer)]
        columns = range(self._width)[last]
        part = torch.empty(rows.numel(), len(columns), dtype=torch.float32, device="cpu")
        self._play(part, rows.flatten(), columns.start)
        return part.view(*rows.shape, len(columns))

    def _is_part(self, value: object) -> bool:
        return (
            isinstance(value, torch.Tensor)
            and value.untyped_storage().data_ptr() == self.whole.data_ptr()
        )

    def _as_write(self, operator: Operator, target: Any, *arguments: Any) -> _Write | None:
        if operator not in (*_OVERWRITES, *_SCALINGS) or not target.is_contiguous():
            return None
        first, offset = divmod(target.storage_offset(), self._width)
        count, rest = divmod(target.numel(), self._width)
        if offset or rest or not all(isinstance(one, int | float) for one in arguments):
            return None
        arguments += _DRAWS.get(operator, ())[len(arguments) :]
        return _Write(operator, arguments, range(first, first + count))

    def _play(self, part: torch.Tensor, rows: torch.Tensor, column: int) -> None:
        """Fills `part`, which has these ascending `rows` of the weight, from `column` on."""
        for number, (operator, arguments, written) in enumerate(self._writes or ()):
            own = slice(*(int((rows < bound).sum()) for bound in (written.start, written.stop)))
            if operator in _DRAWS:
                firsts, is_normal = (
                    rows[own] * self._width + column,
                    operator is aten.normal_.default,
                )
                _C.fill_random_rows(
                    part[own], firsts, _key(self.key, number), is_normal, *arguments
                )
            else:
                operator(part[own], *arguments)
