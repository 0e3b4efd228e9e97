"""Distributed training for unchanged PyTorch models.

Importing this package registers the c10d backend "shardwise". It never raises: if the compiled core
cannot be loaded, the names that need it raise `NativeUnavailableError` when they are used.
"""

from typing import TYPE_CHECKING

from shardwise import _loader
from shardwise.errors import (
    CollectiveMismatchError,
    Error,
    NativeUnavailableError,
    RankFailedError,
)

__all__ = [
    "CPUOffloadPolicy",
    "CollectiveMismatchError",
    "DTensor",
    "DeviceMesh",
    "Error",
    "FSDPModule",
    "MixedPrecisionPolicy",
    "NativeUnavailableError",
    "Partial",
    "RankFailedError",
    "Replicate",
    "Shard",
    "StridedShard",
    "clip_grad_norm_",
    "collectives",
    "debug",
    "distribute_tensor",
    "empty",
    "from_torch",
    "full",
    "fully_shard",
    "init_device_mesh",
    "is_dtensor",
    "lifecycle",
    "local_map",
    "manual_seed",
    "ones",
    "optim",
    "rand",
    "randn",
    "register_fsdp_forward_method",
    "register_rule",
    "shmem",
    "to_local",
    "to_torch",
    "zeros",
]

try:
    _loader.load()
except NativeUnavailableError as error:
    _load_error = error

    if not TYPE_CHECKING:

        def __getattr__(name: str) -> object:
            if name in __all__:
                raise NativeUnavailableError(str(_load_error), _load_error.code) from _load_error
            raise AttributeError(f"module 'shardwise' has no attribute {name!r}")

else:
    from shardwise import _backend, _teardown, collectives, debug, lifecycle, optim, shmem
    from shardwise._C import Partial, Replicate, Shard, StridedShard
    from shardwise._clip import clip_grad_norm_
    from shardwise._custom import local_map, register_rule
    from shardwise._dtensor import DTensor, distribute_tensor, is_dtensor, to_local
    from shardwise._factories import empty, full, manual_seed, ones, rand, randn, zeros
    from shardwise._fsdp.module import FSDPModule, register_fsdp_forward_method
    from shardwise._fsdp.policies import CPUOffloadPolicy, MixedPrecisionPolicy
    from shardwise._fsdp.shard import fully_shard
    from shardwise._interop import from_torch, to_torch
    from shardwise._mesh import DeviceMesh, init_device_mesh

    _backend.register()
    _teardown.install()
