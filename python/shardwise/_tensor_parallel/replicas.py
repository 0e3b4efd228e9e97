"""Keeps the plain tensors of a model equal on the ranks that take them to be replicated."""

import functools
import re
from typing import Any

import torch
from torch import nn

from shardwise import _C
from shardwise._compat import buffer_table, parameter_table
from shardwise._distributed.agreement import all_gather_values
from shardwise._distributed.mesh import DeviceMesh
from shardwise._dtensor.tensor import is_dtensor
from shardwise._nn.changes import Patch, replacement_for

_RATE_OF_NOISE = re.compile("drop|jitter|noise|^p$")


def _replica(tensor: torch.Tensor, mesh: DeviceMesh, source: int | None) -> torch.Tensor:
    """Gives `tensor` the values of rank `source`, in place unless it must change its device."""
    if is_dtensor(tensor) or tensor.is_meta or tensor.layout != torch.strided:
        return tensor
    values = _C.local_tensor(_C.distribute_tensor(tensor, mesh._native, [_C.Replicate()], source))
    if values.device == tensor.device:
        tensor.data = values
        return tensor
    return replacement_for(tensor, values) if isinstance(tensor, nn.Parameter) else values


def replicate_the_rest(model: nn.Module, mesh: DeviceMesh, source: int | None) -> None:
    """Gives all ranks `source`'s plain weights and buffers."""
    seen: dict[torch.Tensor, torch.Tensor] = {}  # So that tied ones stay tied.
    for module in model.modules():
        tables: tuple[dict[str, Any], ...] = parameter_table(module), buffer_table(module)
        for table in tables:
            for name, tensor in table.items():
                if tensor is not None and tensor not in seen:
                    seen[tensor] = _replica(tensor, mesh, source)
                table[name] = seen.get(tensor)


def share_random_numbers(module: nn.Module, mesh: DeviceMesh, patch: Patch) -> None:
    """Makes all ranks start each forward with one random state, so that their dropout agrees."""
    if mesh.size() > 1 and _may_draw(module):
        patch.pre_hook(module, functools.partial(_share_generators, mesh), prepend=True)


def _may_draw(model: nn.Module) -> bool:
    """Whether a forward might draw random numbers.

    Layers of torch, transformers and peft do so only if they have a positive rate of dropout or
    noise. Any other layer might.
    """
    for module in model.modules():
        if type(module).__module__.partition(".")[0] not in ("torch", "transformers", "peft"):
            return True
        rates = (value for key, value in vars(module).items() if _RATE_OF_NOISE.search(key))
        if isinstance(module, nn.RReLU) or any(isinstance(r, float) and r > 0 for r in rates):
            return True
    return False


def _share_generators(mesh: DeviceMesh, module: nn.Module, _args: object) -> None:
    if not module.training:
        return
    generators = torch, torch.get_device_module(mesh.device_type)
    owners = [one for one in generators if hasattr(one, "get_rng_state")]
    own = [bytes(owner.get_rng_state().tolist()) for owner in owners]
    for owner, state in zip(owners, all_gather_values(own, mesh, "a random state")[0], strict=True):
        owner.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
