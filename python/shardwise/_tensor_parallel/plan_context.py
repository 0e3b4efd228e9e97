"""What the styles of one plan share while they are applied to a model."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from shardwise import _C
from shardwise._compat import parameter_table, version_of
from shardwise._distributed.mesh import DeviceMesh
from shardwise._dtensor.tensor import DTensor, Placement
from shardwise._dtensor.tracing import with_known_sizes
from shardwise._nn.changes import Patch, replacement_for
from shardwise._nn.lazy_logits import LazyDTensorLogits

# This maps a weight to its sharded form, since a later call may meet a tied weight again.
_already_sharded = WeakIdKeyDictionary()
_REPLICAS = "_shardwise_replicas"  # A traced tensor keeps what has been made of it under this.

Conversion = Callable[[torch.Tensor], torch.Tensor]


def _placed(x: torch.Tensor, mesh: DeviceMesh, layout: Placement, is_local: bool) -> torch.Tensor:
    x = x.computed() if isinstance(x, LazyDTensorLogits) else with_known_sizes(x)
    result = _C.place(x, mesh._native, layout)
    # The local part is copied, since a model may change a plain tensor in place.
    return result.to_local().clone() if is_local else result


def _replicated(x: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    """In a graph, layers with one input share the result, and so the collective in backward."""
    key = mesh, _state_of(x)
    known: dict[object, torch.Tensor] = vars(x).setdefault(_REPLICAS, {}) if _C.is_tracing() else {}
    if key not in known:
        known[key] = _C.replicate_input(with_known_sizes(x), mesh._native)
    return known[key]


def _state_of(x: torch.Tensor) -> object:
    """An inference tensor has none, since it has no version to show that it is unchanged."""
    return None if x.is_inference() else (version_of(x), torch.is_grad_enabled())


def _in_graph(convert: Callable[..., torch.Tensor], **settings: Any) -> Conversion:
    """Makes a call of the core one node to torch.compile, which then traces the ops within it."""

    def conversion(x: torch.Tensor) -> torch.Tensor:
        return convert(x, **settings)

    return cast(Conversion, torch.compiler.allow_in_graph(conversion))


class SharedInput:
    """Within a forward of their parent, column-parallel layers prepare a common input only once."""

    def __init__(self, replicate: Conversion, parent: nn.Module | None, patch: Patch) -> None:
        self._replicate = replicate
        self._is_within_parent = False
        self._last: tuple[torch.Tensor, object, torch.Tensor] | None = None
        if parent is not None:
            patch.pre_hook(parent, functools.partial(self._note, True))
            patch.hook(parent, functools.partial(self._note, False))

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_compiling():  # A recomputed graph must not change any Python object.
            return self._replicate(x)
        state = _state_of(x)
        if self._last is not None and self._last[0] is x and self._last[1] == state:
            return self._last[2]
        prepared = self._replicate(x)
        self._last = (x, state, prepared) if self._is_within_parent and state else None
        return prepared

    def _note(self, is_within_parent: bool, *_call: object) -> None:
        if not torch.compiler.is_compiling():
            self._is_within_parent, self._last = is_within_parent, None


class PlanContext:
    def __init__(
        self,
        model: nn.Module,
        mesh: DeviceMesh,
        source: int | None,
        has_local_outputs: bool,
        patch: Patch,
    ) -> None:
        self.mesh = mesh
        self.patch = patch
        self.has_local_outputs = has_local_outputs
        # Layers share these functions, so that their blocks can share a compiled graph.
        self.replicate = _in_graph(_replicated, mesh=mesh)
        self._placers: dict[tuple[Placement, bool], Conversion] = {}
        self._source = source
        self._parents = {child: one for one in model.modules() for child in one.children()}
        self._shared_inputs: dict[nn.Module | None, SharedInput] = {}
        self._places: dict[int, list[tuple[nn.Module, str]]] = {}
        for owner in model.modules():
            for name, weight in parameter_table(owner).items():
                self._places.setdefault(id(weight), []).append((owner, name))

    def placer(self, layout: Placement, is_local: bool) -> Conversion:
        """Returns a function that brings a tensor to `layout`."""
        new = _in_graph(_placed, mesh=self.mesh, layout=layout, is_local=is_local)
        return self._placers.setdefault((layout, is_local), new)

    def shared_input_for(self, layer: nn.Module) -> SharedInput:
        parent = self._parents.get(layer)
        if parent not in self._shared_inputs:
            self._shared_inputs[parent] = SharedInput(self.replicate, parent, self.patch)
        return self._shared_inputs[parent]

    def shard(
        self,
        owner: nn.Module,
        name: str,
        dim: int | None,
        parts: Sequence[int] | None = None,
        groups: int | None = None,
    ) -> None:
        """Makes a parameter a DTensor, wherever it is tied. With no `dim` it is replicated."""
        weight: Any = parameter_table(owner).get(name)
        if weight is None or isinstance(weight, DTensor):
            return
        parameter = _already_sharded.get(weight, lambda: None)()
        if parameter is None:
            mesh = self.mesh._native
            spread = (
                _C.distribute_tensor(weight, mesh, [_C.Replicate()], self._source)
                if dim is None
                else _C.shard_weight(
                    weight, mesh, dim, parts or [weight.shape[dim]], groups, self._source
                )
            )
            parameter = replacement_for(weight, spread.detach())
            vars(parameter).update(vars(weight))
            _C.match_gradient_layout(parameter)
            _already_sharded[weight] = weakref.ref(parameter)
        for holder, key in self._places.pop(id(weight)):
            parameter_table(holder)[key] = parameter
