"""Makes the device of tests/device, "sim", this process's accelerator. It cannot be undone."""

import functools
import importlib
import os
import sys
import types
from pathlib import Path

import torch
import torch.distributed as dist

from shardwise._distributed import backend

NAME = "sim"
BUILD = Path(os.environ.get("SHARDWISE_BUILD_DIR", Path(__file__).parents[2] / "build"))
FOLDER = BUILD / "cmake" / "tests" / "device"


def is_built():
    return any(FOLDER.glob("_simulated_device.*.so"))


@functools.cache
def install():
    sys.path.append(str(FOLDER))
    native = importlib.import_module("_simulated_device")
    vendor = types.ModuleType(f"torch.{NAME}")
    vars(vendor).update(
        {name: value for name, value in vars(native).items() if not name.startswith("_")},
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda index: None,
        current_stream=lambda: torch.accelerator.current_stream(),
        manual_seed_all=lambda seed: None,
        _is_in_bad_fork=lambda: False,
    )
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, vendor)

    def create(*options):
        return native.make_backend(backend._create(*options))

    dist.Backend.register_backend("simulated", create, extended_api=True, devices=[NAME])
