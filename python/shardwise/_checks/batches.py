"""Ranks that split one computation between them must pass it the same batch."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from shardwise._checks.comparison import differences, is_comparable
from shardwise._distributed.agreement import on_every_rank
from shardwise._distributed.groups import AnyGroup, groups_of
from shardwise._distributed.mesh import DeviceMesh
from shardwise._dtensor.tensor import DTensor
from shardwise.errors import Error


def inputs_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Returns the plain tensors of a call, under the names that a message gives them."""
    named = {f"argument {index}": value for index, value in enumerate(args)} | dict(kwargs)
    return dict(entry for name, value in named.items() for entry in _plain_tensors(name, value))


def _plain_tensors(name: str, value: object) -> Iterator[tuple[str, torch.Tensor]]:
    items: Any = ()
    if isinstance(value, torch.Tensor):
        if is_comparable(value) and not isinstance(value, DTensor):
            yield name, value
    elif isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, list | tuple):
        items = enumerate(value)
    elif dataclasses.is_dataclass(value):
        items = ((f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value))
    for key, item in items:
        yield from _plain_tensors(f"{name}[{key!r}]", item)


def check_batch(
    inputs: Mapping[str, torch.Tensor], mesh: DeviceMesh, call: str, groups: Iterable[AnyGroup]
) -> None:
    """Raises on all ranks of `groups` if an input differs between ranks of `mesh`. Collective."""
    found = differences(mesh, inputs, allow_rounding=True)
    with on_every_rank(Error, groups):
        for name, how in found.items():
            raise Error(
                f"{name} {how}, but the ranks of {call} split one computation between them, so "
                "they must pass the same batch. Choose the batch, and seed whatever draws it, by "
                "the rank's place in the data-parallel dimension alone, as in "
                "mesh.get_local_rank('dp')."
            )


def check_same_inputs(
    inputs: Mapping[str, torch.Tensor], mesh: DeviceMesh, call: str, meshes: Sequence[DeviceMesh]
) -> None:
    """Checks as `check_batch` does, and also that every rank of `mesh` passes every input."""
    if inputs and mesh.size() > 1:
        count = {"the number of tensors passed": torch.tensor(len(inputs), device="cpu")}
        check_batch({**inputs, **count}, mesh, call, groups_of(meshes))
