"""What a module gains from `fully_shard`."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeAlias

from torch import nn

from shardwise import _C
from shardwise._compat import frame_compiler
from shardwise._dtensor.tensor import is_fsdp_shard
from shardwise._fsdp.policies import MixedPrecisionPolicy
from shardwise._nn.buffers import RecomputingBuffers
from shardwise._nn.changes import Change, Patch
from shardwise._nn.compiled import CompilableBlock, is_compiled
from shardwise._nn.layers import SelfShardingLayer
from shardwise._utils.containers import cast_floats, tensors_in
from shardwise.errors import Error, PooledWriteError

IS_SHARDED = "_shardwise_is_sharded"  # It marks every module of a unit.


Slot: TypeAlias = tuple[dict[str, Any], str, _C.FsdpParameter]  # A table, a key, and its parameter.


class UnitArguments(NamedTuple):
    """What a unit is made from, which a deep copy needs again."""

    slots: list[Slot]
    mesh: _C.DeviceMesh
    options: _C.FsdpOptions
    nested: "list[UnitState]"
    members: int

    def create(self, name: str) -> _C.FsdpUnit:
        nested = [state.unit for state in self.nested]
        return _C.FsdpUnit(name, self.slots, self.mesh, self.options, nested, self.members)


@dataclass(frozen=True)
class UnitState:
    """A module's place in its unit."""

    unit: _C.FsdpUnit
    index: int
    precision: MixedPrecisionPolicy
    arguments: UnitArguments
    self_sharding: list[SelfShardingLayer]
    check_weights: Callable[[nn.Module], None]

    @property
    def parameters(self) -> list[_C.FsdpParameter]:
        return [parameter for _, _, parameter in self.arguments.slots]

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a module cannot be pickled after fully_shard; save it with sw.checkpoint.save or its "
            "save_pretrained, or call sw.undo first"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "UnitState":
        """The copy of a module is sharded as the module is, in a unit of its own. Collective."""

        def twin(parameter: _C.FsdpParameter) -> _C.FsdpParameter:
            if id(parameter) not in memo:  # Tied weights share one.
                memo[id(parameter)] = parameter.for_copy(copy.deepcopy(parameter.tensor, memo))
            return memo[id(parameter)]  # type: ignore[no-any-return]

        if id(self.unit) not in memo:  # The members of a unit share one.
            arguments = self.arguments._replace(
                slots=[
                    (copy.deepcopy(t, memo), key, twin(p)) for t, key, p in self.arguments.slots
                ],
                nested=copy.deepcopy(self.arguments.nested, memo),
            )
            unit = arguments.create(self.unit.name)
            unit.reshard_after_forward = self.unit.reshard_after_forward
            unit.gradient_divisor = self.unit.gradient_divisor
            memo[id(self.unit)] = unit, arguments
        unit, arguments = memo[id(self.unit)]
        layers = copy.deepcopy(self.self_sharding, memo)
        # Its replicas are equal wherever the original's are, so they need no check.
        return UnitState(unit, self.index, self.precision, arguments, layers, lambda _: None)

    def run(self, module: nn.Module, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls `method` of `module` with the unit's whole weights in place."""
        if self.precision.cast_forward_inputs and self.precision.param_dtype is not None:
            args, kwargs = cast_floats((args, kwargs), self.precision.param_dtype)
        if self.unit.is_pooled and (frame_compiler() or any(map(is_compiled, own_modules(module)))):
            for parameter in self.parameters:  # Inductor's kernels ask for such pointers to read.
                parameter.allows_writable_pointers = True
        self.unit.enter()
        try:
            self.check_weights(module)
            output = method(*args, **kwargs)
            if self.precision.output_dtype is not None:
                output = cast_floats(output, self.precision.output_dtype)
            tensors = tensors_in(output)
        except BaseException as error:
            with contextlib.suppress(Error):  # The first error is the one to report.
                self.unit.leave([], self.index)
            is_from_torch = type(error) is RuntimeError
            if self.unit.is_pooled and is_from_torch and _C.is_refused_write(str(error)):
                raise PooledWriteError(
                    f"the forward of {self.unit.name} writes to a weight, or asks for a pointer "
                    "that could, but its weights are pooled: all ranks read the same memory. "
                    "Pass pooled=False to fully_shard for this module."
                ) from error
            raise
        self.unit.leave(tensors, self.index)
        return output


class FSDPModule(RecomputingBuffers, CompilableBlock):
    """`fully_shard` makes its module an instance of this class as well as of its own."""

    _fsdp: UnitState

    def set_requires_gradient_sync(
        self, requires_gradient_sync: bool, *, recurse: bool = True
    ) -> None:
        """While off, backward keeps whole gradients on each rank and leaves `.grad` alone.

        The next backward with it on reduces them all.
        """
        for unit in self._units(recurse):
            unit.set_gradient_sync(requires_gradient_sync)

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        """Changes what was given to `fully_shard`."""
        for unit in self._units(recurse):
            unit.reshard_after_forward = reshard_after_forward

    def set_gradient_divide_factor(self, factor: float) -> None:
        """Divides this unit's summed gradients by `factor` and not by the number of ranks."""
        if not factor > 0:
            raise ValueError(f"the gradient divide factor must be positive, got {factor}")
        self._fsdp.unit.gradient_divisor = factor
        for layer in self._fsdp.self_sharding:
            layer._set_gradient_divide_factor(factor)

    def unshard(self) -> None:
        """Shows this unit's parameters whole, until `reshard` or the next forward. Collective."""
        self._fsdp.unit.unshard()

    def reshard(self) -> None:
        """Undoes `unshard`."""
        self._fsdp.unit.reshard()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Forward hooks would not do: Ctrl-C skips them, and would leave the weights unsharded.
        return self._fsdp.run(self, super().__call__, args, kwargs)

    def _around_conversion(self, convert: Callable[[], object]) -> None:
        self.reshard()
        super()._around_conversion(convert)
        self._fsdp.unit.refresh()

    def _units(self, recurse: bool) -> Iterator[_C.FsdpUnit]:
        modules = self.modules() if recurse else [self]
        return (module._fsdp.unit for module in modules if isinstance(module, FSDPModule))


def own_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Yields `module` and its descendants, but none that belongs to an inner unit."""
    yield module
    for child in module.children():
        if not isinstance(child, FSDPModule):
            yield from own_modules(child)


def refuse_call_on_shards(name: str, module: nn.Module, _args: object) -> None:
    """A forward pre-hook for a module within a unit, whose parameter `name` is sharded."""
    if is_fsdp_shard(getattr(module, name, None)):
        raise Error(
            f"this {type(module).__name__} was called outside the forward of its unit, where its "
            "weights are shards. Call the module that fully_shard was given, shard this one too, "
            "or pass the calling method to register_fsdp_forward_method. If a wrapper such as "
            "peft's has called it, add the adapters before fully_shard, and shard the wrapper."
        )


def _run_in_unit(
    module: FSDPModule, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return module._fsdp.run(module, method, args, kwargs)


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Makes another method of a sharded module see whole weights, as its forward does."""
    if not isinstance(module, FSDPModule):
        return
    if not hasattr(module, method_name):
        raise ValueError(f"{type(module).__name__} has no method {method_name!r}")
    method = getattr(module, method_name)
    # Unlike a closure, a partial is copied with the module, and then runs on the copy's weights.
    with_whole_weights = functools.wraps(method)(functools.partial(_run_in_unit, module, method))
    with Patch() as patch:
        patch.set(module, method_name, with_whole_weights)
        patch.keep(module, Change("register_fsdp_forward_method", method_name))
