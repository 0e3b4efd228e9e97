"""Collectives that torch has renamed within the supported versions."""

import torch.distributed as dist
from torch.distributed import _functional_collectives as functional


def _either(module, name, older):
    return getattr(module, name, None) or getattr(module, older)


all_gather_single = _either(dist, "all_gather_single", "all_gather_into_tensor")
reduce_scatter_single = _either(dist, "reduce_scatter_single", "reduce_scatter_tensor")
functional_all_gather = _either(functional, "all_gather_single", "all_gather_tensor")
functional_reduce_scatter = _either(functional, "reduce_scatter_single", "reduce_scatter_tensor")
