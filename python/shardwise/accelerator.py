"""Six calls of `torch.accelerator`, on any device, with torch from 2.5 and no compiled core.

Ascend is preferred, then CUDA or another accelerator that torch knows. Without any, the memory
calls are about this process.
"""

import contextlib
import ctypes
import functools
import importlib
import importlib.util
import re
import resource
import sys
import warnings
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from shardwise.errors import Error, NativeUnavailableError
from shardwise.native._loader import import_torch

if TYPE_CHECKING:
    import torch

__all__ = [
    "current_accelerator",
    "current_stream",
    "empty_cache",
    "install",
    "is_available",
    "max_memory_allocated",
    "reset_peak_memory_stats",
]

_Device: TypeAlias = "torch.device | str | int | None"


class _Vendor(NamedTuple):
    device_type: str
    module: Any  # Such as torch.cuda.

    def call(self, *names: str, device: _Device = None) -> Any:
        """The first of these functions that the vendor has, or else None."""
        for name in names:
            if function := getattr(self.module, name, None):
                return function() if device is None else function(device)
        return None


@functools.cache
def _import_ascend() -> None:
    try:
        importlib.import_module("torch_npu")
    except Exception as error:
        warnings.warn(f"torch_npu cannot be imported, so Ascend is not used: {error}", stacklevel=4)


def _vendor() -> _Vendor | None:
    try:
        torch = import_torch()
    except NativeUnavailableError as error:
        if error.code != "torch_missing":
            warnings.warn(str(error), stacklevel=3)
        return None
    if "torch_npu" not in sys.modules and importlib.util.find_spec("torch_npu") is not None:
        _import_ascend()
    # Not torch.accelerator, which may be this module. It also knows one device type at most.
    plugged_in = torch.device("privateuseone").type
    for device_type in ("npu", "cuda", plugged_in, "xpu", "mtia", "hpu", "mps"):
        vendor = _Vendor(device_type, getattr(torch, device_type, None))
        if vendor.call("is_available"):
            return vendor
    return None


def _required_vendor() -> _Vendor:
    if (vendor := _vendor()) is None:
        raise Error("no accelerator is available; check shardwise.accelerator.is_available() first")
    return vendor


def is_available() -> bool:
    """Whether there is an accelerator that can be used now."""
    return _vendor() is not None


def current_accelerator(check_available: bool = False) -> "torch.device":
    """The accelerator's device type. Raises if there is none, whatever `check_available` is."""
    device_type = _required_vendor().device_type
    import torch

    return torch.device(device_type)


def current_stream(device: _Device = None, /) -> Any:
    """Raises if there is no accelerator, or if it has no streams."""
    vendor = _required_vendor()
    if (stream := vendor.call("current_stream", device=device)) is None:
        raise Error(f"torch.{vendor.device_type} has no current_stream")
    return stream


def empty_cache() -> None:
    """Gives back the memory that is kept for later tensors, if the allocator can."""
    if vendor := _vendor():
        vendor.call("empty_cache")
        return
    if core := sys.modules.get("shardwise._C"):
        core.empty_cpu_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def reset_peak_memory_stats(device_index: _Device = None, /) -> None:
    """Makes the peak what is in use now. Does nothing where that cannot be done."""
    if vendor := _vendor():
        vendor.call("reset_peak_memory_stats", "reset_max_memory_allocated", device=device_index)
        return
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def max_memory_allocated(device_index: _Device = None, /) -> int:
    """The peak in bytes: of the accelerator's tensors, or else of this process's resident memory.

    If the vendor keeps no peak it is what is in use now, and if not that either, 0.
    """
    if vendor := _vendor():
        names = ("max_memory_allocated", "memory_allocated", "current_allocated_memory")
        return int(vendor.call(*names, device=device_index) or 0)
    # getrusage is the second choice: it cannot be reset, and starts from the parent's peak.
    with contextlib.suppress(OSError):
        if peak := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(peak[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def install() -> list[str]:
    """Gives `torch.accelerator` those of the six calls that it lacks, and returns their names."""
    torch = import_torch()
    if not hasattr(torch, "accelerator"):
        created = ModuleType("torch.accelerator", __doc__)
        sys.modules[created.__name__] = vars(torch)["accelerator"] = created
    lacking = [
        name for name in __all__ if name != "install" and not hasattr(torch.accelerator, name)
    ]
    for name in lacking:
        setattr(torch.accelerator, name, globals()[name])
    return lacking
