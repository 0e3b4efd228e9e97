"""Registers the c10d backend, and starts the world group for those who have not."""

import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from shardwise import _C, accelerator
from shardwise._compat import FileStore, HashStore
from shardwise.native import _loader

NAME = "shardwise"


def _gloo(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def _timeout(given: timedelta) -> timedelta:
    """SHARDWISE_TIMEOUT replaces torch's default, which also serves groups that meshes create."""
    setting = os.environ.get("SHARDWISE_TIMEOUT")
    if not setting or given != dist.constants.default_pg_timeout:
        return given
    if not setting.replace(".", "", 1).isdecimal() or float(setting) == 0:
        raise ValueError(f"SHARDWISE_TIMEOUT must be a positive number of seconds, got {setting!r}")
    return timedelta(seconds=float(setting))


def _create(options: Any, _backend_options: object) -> Any:
    # torch lists no ranks for the world group.
    job_ranks = options.global_ranks_in_group or list(range(options.group_size))
    between_hosts = _gloo if dist.is_gloo_available() else None
    world = None if dist.group.WORLD is None else _C.Group(dist.group.WORLD)
    timeout = _timeout(options.timeout)
    return _C.create_backend(
        options.store, options.group_rank, job_ranks, timeout, between_hosts, world
    )


def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])


def default_device_type() -> str:
    return accelerator.current_accelerator().type if accelerator.is_available() else "cpu"


def check_available(device_type: str) -> None:
    accelerator.is_available()  # Imports the vendor's package, if torch has not.
    vendor = getattr(torch, device_type, None)
    if vendor is None and device_type != "npu":
        raise ValueError(f"expected a device type such as 'cpu' or 'cuda', got {device_type!r}")
    if not getattr(vendor, "is_available", bool)():
        raise _loader.failure(
            "device_backend_unavailable",
            f"no device of type {device_type!r} is available",
            f"use {default_device_type()!r}, or install the driver and the torch for that device; "
            "`shardwise doctor` lists the devices",
        )


def ensure_world(device_type: str, store: Path | None = None) -> None:
    """Starts the world group from the launcher's environment, or with this process alone.

    The ranks meet through the file `store` if there is one, and else at `MASTER_ADDR`.
    """
    if device_type != "cpu":
        check_available(device_type)
    if dist.is_initialized():
        return
    backend = NAME if device_type == "cpu" else dist.get_default_backend_for_device(device_type)
    if store is not None:
        rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        dist.init_process_group(
            backend, store=FileStore(str(store), ranks), rank=rank, world_size=ranks
        )
    elif "WORLD_SIZE" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=HashStore(), rank=0, world_size=1)
