"""Ranks that split one computation between them must pass it the same batch."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from shardwise._checks.comparison import differences, groups_of, is_comparable, raise_on_all_ranks
from shardwise._distributed.mesh import DeviceMesh
from shardwise._dtensor.tensor import DTensor


def inputs_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The plain tensors of a call, by names for a message."""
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


def batch_problem(inputs: Mapping[str, torch.Tensor], line: DeviceMesh, call: str) -> str | None:
    """An input is compared between the ranks that have passed it. Collective."""
    for name, how in differences(line, inputs, allow_rounding=True).items():
        return (
            f"{name} {how}, but the ranks of {call} split one computation between them, so they "
            "must pass the same batch. Choose the batch, and seed whatever draws it, by the rank's "
            "place in the data-parallel dimension alone, as in mesh.get_local_rank('dp')."
        )
    return None


def check_batch(
    inputs: Mapping[str, torch.Tensor], line: DeviceMesh, call: str, meshes: Sequence[DeviceMesh]
) -> None:
    """Raises on all ranks of `meshes` unless those of `line` have the same inputs. Collective."""
    if inputs and line.size() > 1:
        count = {"the number of tensors passed": torch.tensor(len(inputs), device="cpu")}
        raise_on_all_ranks(batch_problem({**inputs, **count}, line, call), groups_of(meshes))
