"""Distributed training for unchanged PyTorch models.

Importing this package registers the c10d backend "shardwise". It never raises: if the compiled core
cannot be loaded, the names that need it raise `NativeUnavailableError` when they are used.
"""

import contextlib
import importlib
from typing import TYPE_CHECKING

from shardwise import accelerator, native
from shardwise._attach import attach
from shardwise._cli.function import TrainResult, train
from shardwise._train.events import Event
from shardwise.errors import (
    CheckpointError,
    CollectiveMismatchError,
    Error,
    InputError,
    NativeUnavailableError,
    PooledWriteError,
    RankFailedError,
)
from shardwise.native import _loader

__all__ = [
    "CPUOffloadPolicy",
    "CheckpointError",
    "CollectiveMismatchError",
    "ColwiseParallel",
    "DTensor",
    "DeviceMesh",
    "Error",
    "Event",
    "FSDPModule",
    "InputError",
    "MixedPrecisionPolicy",
    "NativeUnavailableError",
    "Partial",
    "PooledWriteError",
    "PrepareModuleInput",
    "PrepareModuleOutput",
    "RankFailedError",
    "Replicate",
    "RowwiseParallel",
    "SequenceParallel",
    "Shard",
    "StridedShard",
    "TrainResult",
    "accelerator",
    "attach",
    "checkpoint",
    "clip_grad_norm_",
    "collectives",
    "context_parallel",
    "debug",
    "describe",
    "distribute_tensor",
    "empty",
    "expert_parallel",
    "from_torch",
    "full",
    "fully_shard",
    "fuse",
    "init_device_mesh",
    "is_dtensor",
    "lifecycle",
    "local_map",
    "manual_seed",
    "moe",
    "native",
    "offload",
    "ones",
    "optim",
    "parallelize_module",
    "pipeline",
    "rand",
    "randn",
    "register_fsdp_forward_method",
    "register_rule",
    "shmem",
    "to_local",
    "to_torch",
    "train",
    "undo",
    "zeros",
]
_NATIVE_NAMES = [name for name in __all__ if name not in globals()]

if TYPE_CHECKING:
    from shardwise._api import *
else:

    def __getattr__(name: str) -> object:
        if name == "_C" or name in _NATIVE_NAMES:
            _loader.load()
        if name not in globals():
            raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
        return globals()[name]


_loader.after_load.append(lambda: importlib.import_module("shardwise._api"))
with contextlib.suppress(NativeUnavailableError):
    _loader.load()
