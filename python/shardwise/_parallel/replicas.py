"""Keeps the plain tensors of a model equal on the ranks that take them to be replicated."""

import functools
import re
from typing import Any

import torch
from torch import nn

from shardwise import _C
from shardwise._dtensor import is_dtensor
from shardwise._mesh import DeviceMesh
from shardwise._parallel.structure import backbone_of

_RATE_OF_NOISE = re.compile("drop|jitter|noise|^p$")


def _from_rank(tensor: torch.Tensor, line: DeviceMesh, source: int | None) -> torch.Tensor:
    return _C.local_tensor(_C.distribute_tensor(tensor, line._native, [_C.Replicate()], source))


def _replica(tensor: torch.Tensor, line: DeviceMesh, source: int | None) -> torch.Tensor:
    """`tensor` itself with new values, unless it has to move to the mesh's device."""
    if is_dtensor(tensor) or tensor.is_meta or tensor.layout != torch.strided:
        return tensor
    values = _from_rank(tensor, line, source)
    if values.device == tensor.device:
        tensor.data = values
        return tensor
    return (
        nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
    )


def replicate_the_rest(model: nn.Module, line: DeviceMesh, source: int | None) -> None:
    """Gives all ranks `source`'s plain weights and buffers, and the same random numbers."""
    seen: dict[torch.Tensor, torch.Tensor] = {}  # So that tied ones stay tied.
    for module in model.modules():
        tables: tuple[dict[str, Any], ...] = module._parameters, module._buffers
        for table in tables:
            for name, tensor in table.items():
                if tensor is not None and tensor not in seen:
                    seen[tensor] = _replica(tensor, line, source)
                table[name] = seen.get(tensor)
    backbone = backbone_of(model)
    if line.size() > 1 and _may_draw(backbone):
        backbone.register_forward_pre_hook(functools.partial(_share_generators, line), prepend=True)


def entries_of(model: nn.Module) -> list[nn.Module]:
    """Where a batch enters. The model gets the labels too, but a wrapper may bypass its hooks."""
    return list(dict.fromkeys([model, backbone_of(model)]))


def _may_draw(model: nn.Module) -> bool:
    """The layers of these packages draw only at a rate that they keep. Any other might."""
    for module in model.modules():
        if type(module).__module__.partition(".")[0] not in ("torch", "transformers", "peft"):
            return True
        rates = (value for key, value in vars(module).items() if _RATE_OF_NOISE.search(key))
        if isinstance(module, nn.RReLU) or any(isinstance(r, float) and r > 0 for r in rates):
            return True
    return False


def _share_generators(line: DeviceMesh, module: nn.Module, _args: object) -> None:
    if not module.training:
        return
    torch.set_rng_state(_from_rank(torch.get_rng_state(), line, 0).cpu())
    vendor = torch.get_device_module(line.device_type)
    if hasattr(vendor, "get_rng_state"):
        vendor.set_rng_state(_from_rank(vendor.get_rng_state(), line, 0).cpu())
