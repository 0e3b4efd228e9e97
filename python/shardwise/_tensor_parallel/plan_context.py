"""What the styles of one plan share while they are applied to a model."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from shardwise import _C
from shardwise._compat import parameter_table, version_of
from shardwise._distributed.mesh import DeviceMesh
from shardwise._dtensor.tensor import DTensor
from shardwise._nn.changes import Patch

# This maps a weight to its sharded form, since a later call may meet a tied weight again.
_already_sharded = WeakIdKeyDictionary()


class SharedInput:
    """Within a forward of their parent, column-parallel layers prepare a common input only once."""

    def __init__(self, mesh: DeviceMesh, parent: nn.Module | None, patch: Patch) -> None:
        self._mesh = mesh
        self._is_within_parent = False
        self._last: tuple[torch.Tensor, object, torch.Tensor] | None = None
        if parent is not None:
            patch.pre_hook(parent, self._open)
            patch.hook(parent, self._close, always_call=True)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        state = None if x.is_inference() else (version_of(x), torch.is_grad_enabled())
        if self._last is not None and self._last[0] is x and self._last[1] == state:
            return self._last[2]
        prepared = _C.replicate_input(x, self._mesh._native)
        # An inference tensor is never reused, since it has no version to show that it is unchanged.
        self._last = (x, state, prepared) if self._is_within_parent and state else None
        return prepared

    def _open(self, *_call: object) -> None:
        self._is_within_parent = True

    def _close(self, *_call: object) -> None:
        self._is_within_parent, self._last = False, None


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
        self._source = source
        self._parents = {child: one for one in model.modules() for child in one.children()}
        self._shared_inputs: dict[nn.Module | None, SharedInput] = {}
        self._places: dict[int, list[tuple[nn.Module, str]]] = {}
        for owner in model.modules():
            for name, weight in parameter_table(owner).items():
                self._places.setdefault(id(weight), []).append((owner, name))

    def shared_input_for(self, layer: nn.Module) -> SharedInput:
        parent = self._parents.get(layer)
        if parent not in self._shared_inputs:
            self._shared_inputs[parent] = SharedInput(self.mesh, parent, self.patch)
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
            parameter = nn.Parameter(spread.detach(), weight.requires_grad)
            vars(parameter).update(vars(weight))
            _C.match_gradient_layout(parameter)
            _already_sharded[weight] = weakref.ref(parameter)
        for holder, key in self._places.pop(id(weight)):
            parameter_table(holder)[key] = parameter
