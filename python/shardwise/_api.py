"""The names that need the compiled core. The loader imports this, which registers with torch."""

import sys

from shardwise import (
    checkpoint as checkpoint,
    collectives as collectives,
    debug as debug,
    lifecycle as lifecycle,
    moe as moe,
    offload as offload,
    optim as optim,
    pipeline as pipeline,
    shmem as shmem,
)
from shardwise._C import (
    Partial as Partial,
    Replicate as Replicate,
    Shard as Shard,
    StridedShard as StridedShard,
)
from shardwise._checkpoint import torch_helpers
from shardwise._distributed import backend, teardown
from shardwise._distributed.mesh import (
    DeviceMesh as DeviceMesh,
    init_device_mesh as init_device_mesh,
)
from shardwise._dtensor.factories import (
    empty as empty,
    full as full,
    manual_seed as manual_seed,
    ones as ones,
    rand as rand,
    randn as randn,
    zeros as zeros,
)
from shardwise._dtensor.interop import from_torch as from_torch, to_torch as to_torch
from shardwise._dtensor.local_map import local_map as local_map
from shardwise._dtensor.rules import register_rule as register_rule
from shardwise._dtensor.tensor import (
    DTensor as DTensor,
    distribute_tensor as distribute_tensor,
    is_dtensor as is_dtensor,
    to_local as to_local,
)
from shardwise._fsdp.module import (
    FSDPModule as FSDPModule,
    register_fsdp_forward_method as register_fsdp_forward_method,
)
from shardwise._fsdp.policies import (
    CPUOffloadPolicy as CPUOffloadPolicy,
    MixedPrecisionPolicy as MixedPrecisionPolicy,
)
from shardwise._fsdp.shard import fully_shard as fully_shard
from shardwise._optim.clip import clip_grad_norm_ as clip_grad_norm_
from shardwise._parallelize.context import context_parallel as context_parallel
from shardwise._parallelize.experts import expert_parallel as expert_parallel
from shardwise._parallelize.tensor import parallelize_module as parallelize_module
from shardwise._tensor_parallel.styles import (
    ColwiseParallel as ColwiseParallel,
    PrepareModuleInput as PrepareModuleInput,
    PrepareModuleOutput as PrepareModuleOutput,
    RowwiseParallel as RowwiseParallel,
    SequenceParallel as SequenceParallel,
)

backend.register()
torch_helpers.install()
teardown.install()

_package = vars(sys.modules["shardwise"])
_package.update({name: globals()[name] for name in _package["_NATIVE_NAMES"]})
