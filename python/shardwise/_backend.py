"""Registers the c10d backend, and starts the world group for those who have not."""

import atexit
import os

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, HashStore, _DistributedBackendOptions

from shardwise import _C

NAME = "shardwise"


def _create(options: _DistributedBackendOptions, _backend_options: object) -> Backend:
    # torch lists no ranks for the world group.
    job_ranks = options.global_ranks_in_group or list(range(options.group_size))
    return _C.create_backend(options.store, options.group_rank, job_ranks, options.timeout)


def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])
    # A background thread that needs Python's lock during finalisation would abort the process.
    atexit.register(_C.wait_for_background_calls)


def default_device_type() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if accelerator is None else accelerator.type


def ensure_world(device_type: str) -> None:
    """Starts the world group from the launcher's environment, or with this process alone."""
    if dist.is_initialized():
        return
    world_size = os.environ.get("WORLD_SIZE")
    if device_type != "cpu":
        backend = dist.get_default_backend_for_device(device_type)
    else:
        backend = NAME if os.environ.get("LOCAL_WORLD_SIZE", world_size) == world_size else "gloo"
    if world_size is None:
        dist.init_process_group(backend, store=HashStore(), rank=0, world_size=1)
    else:
        dist.init_process_group(backend)
