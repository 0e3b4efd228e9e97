"""Running the user's own functions on shards."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardwise import _C
from shardwise._compat import pytree
from shardwise._distributed.mesh import AnyMesh, native_mesh
from shardwise._dtensor.tensor import AnyPlacements, DTensor, native_placements


def _one_each(placements: Any, count: int, what: str) -> Sequence[AnyPlacements | None]:
    """Returns placements, or None, for each of `count` values. One value needs no outer list."""
    if placements is None:
        return [None] * count
    if len(placements) > 0 and not isinstance(placements[0], Sequence | None):
        placements = [placements]
    if len(placements) != count:
        raise ValueError(f"local_map got placements for {len(placements)} of {count} {what}")
    return placements  # type: ignore[no-any-return]


def local_map(
    fn: Callable[..., Any],
    out_placements: Any,
    in_placements: Any = None,
    in_grad_placements: Any = None,
    device_mesh: AnyMesh | None = None,
    *,
    redistribute_inputs: bool = True,
) -> Callable[..., Any]:
    """Makes `fn`, a function of plain tensors, take and return DTensors.

    Positional DTensors are brought to `in_placements` and passed as their shards, and the results
    are taken as shards of `out_placements`. None stands for a value that is left as it is.

    Where some output is sharded or partial, each rank holds only a part of the gradient of a
    replicated input, and the parts are summed; `in_grad_placements` overrides that. A plain
    tensor counts as replicated, unless `in_placements` says otherwise.
    """

    @functools.wraps(fn)
    def on_shards(*args: Any, **kwargs: Any) -> Any:
        inputs, structure = pytree.tree_flatten(args)
        dtensors = [value for value in inputs if isinstance(value, DTensor)]
        if not dtensors:
            return fn(*args, **kwargs)
        mesh = device_mesh or dtensors[0].device_mesh
        divided = _divided_dims(out_placements, native_mesh(mesh))
        wanted = _one_each(in_placements, len(inputs), "arguments")
        gradients = _one_each(in_grad_placements, len(inputs), "arguments")

        def is_replicated(placements: Any) -> bool:
            if placements is None:
                return in_placements is None
            return all(p.is_replicate() for p in placements)

        def shard_of(value: Any, placements: Any, gradient: Any) -> Any:
            if not isinstance(value, DTensor):
                if not (_needs_gradient(value) and is_replicated(placements)):
                    return value
                value = DTensor.from_local(value, mesh, shape=value.shape)
            own = tuple(native_placements(placements or value.placements, native_mesh(mesh)))
            if own != value.placements and not redistribute_inputs:
                raise ValueError(f"local_map needs {own}, got a DTensor of {value.placements}")
            value = value.redistribute(mesh, own)
            summed = [
                _C.Partial()
                if dim in divided and p.is_replicate()
                else _C.Replicate()
                if p.is_partial()
                else p
                for dim, p in enumerate(own)
            ]
            return value.to_local(grad_placements=gradient or summed)

        shards = list(map(shard_of, inputs, wanted, gradients))
        outputs, result = pytree.tree_flatten(
            fn(*pytree.tree_unflatten(shards, structure), **kwargs)
        )
        spread = [
            value if placements is None else DTensor.from_local(value, mesh, placements)
            for value, placements in zip(
                outputs, _one_each(out_placements, len(outputs), "results"), strict=True
            )
        ]
        return pytree.tree_unflatten(spread, result)

    return on_shards


def _needs_gradient(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled()


def _divided_dims(out_placements: Any, mesh: _C.DeviceMesh) -> set[int]:
    """The mesh dimensions along which ranks compute different results."""
    is_single = out_placements and not isinstance(out_placements[0], Sequence | None)
    return {
        dim
        for placements in ([out_placements] if is_single else out_placements or [])
        if placements is not None
        for dim, placement in enumerate(native_placements(placements, mesh))
        if not placement.is_replicate()
    }
