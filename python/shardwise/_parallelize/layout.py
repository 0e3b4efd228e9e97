"""Applies a layout to a model. `apply_layout` has the order of the steps."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from shardwise import _C
from shardwise._distributed.mesh import DeviceMesh, init_device_mesh
from shardwise._models.description import Description
from shardwise._models.pipeline_parts import Parts
from shardwise._parallelize.context import context_parallel
from shardwise._parallelize.expert_adapters import connect_adapters, expert_parallel_with_adapters
from shardwise._parallelize.experts import check_experts
from shardwise._parallelize.fsdp import FOR_TEXT, Sharding, shard
from shardwise._parallelize.fusion.fuse import fuse
from shardwise._parallelize.pipeline import split
from shardwise._parallelize.recomputation import check_recomputation, recompute_blocks
from shardwise._parallelize.settings import Parallel
from shardwise._parallelize.tensor import parallelize_module
from shardwise._pipeline.stage import Stage
from shardwise.errors import InputError


class Layout(NamedTuple):
    data_mesh: DeviceMesh  # Each rank of this mesh gets other data.
    stages: Sequence[Stage]  # These are this rank's, and there are none without a pipeline.
    tensor_mesh: DeviceMesh | None = None  # Its ranks split each layer, and share a batch.


def apply_layout(
    model: nn.Module,
    parallel: Parallel,
    dtype: torch.dtype | None,
    device_type: str,
    recompute: bool | int = False,
    *,
    is_fused: bool = True,
    sharding: Sharding = FOR_TEXT,
    boundaries: Sequence[int] | None = None,
) -> Layout:
    """Each step works on what the earlier ones have left, as FSDP shards the shards of others."""
    mesh = _mesh_for(parallel, device_type)
    data_mesh = mesh[["replicate", "shard"] if parallel.replicate > 1 else "shard"]
    stages, adapted_experts = [], []
    if is_fused:
        fuse(model)
    if recompute:
        recompute_blocks(model, recompute)
    if parallel.pipeline > 1:
        stages = split(model, mesh["pipeline"], parallel.schedule, boundaries=boundaries)
    if parallel.expert > 1:
        adapted_experts = expert_parallel_with_adapters(model, _expert_mesh(mesh, parallel))
    if parallel.tensor > 1:
        parallelize_module(model, mesh["tensor"], sequence_parallel=parallel.sequence)
    if parallel.context > 1:
        context_parallel(model, mesh["context"])
    shard(model, data_mesh, dtype, parallel.pooled, sharding)
    connect_adapters(adapted_experts, copies=data_mesh.size() // parallel.expert)
    return Layout(data_mesh, stages, mesh["tensor"] if parallel.tensor > 1 else None)


def check_layout(
    model: nn.Module,
    found: Description,
    parallel: Parallel,
    ranks: int,
    recompute: bool | int,
    vision_share: float,
) -> list[range]:
    """Refuses what `apply_layout` would, without ranks. Returns the blocks of each stage.

    Args:
        vision_share: The work for the data's pictures, over that of the language model.
    """
    for key, rate in found.layer_drop.items() if ranks > 1 else ():
        raise InputError(
            f"the model's {key} is {rate}, so ranks would skip different layers; set it to 0 in "
            "config.json, or train on one rank"
        )
    check_model(model, found, parallel, recompute)
    if parallel.pipeline == 1:
        return []
    try:
        placement = _C.stage_placement(parallel.schedule, parallel.pipeline, None)
        return Parts.of(model, found).even_stages(placement, vision_share)
    except (TypeError, ValueError) as error:
        raise InputError(f"parallel.pipeline cannot be {parallel.pipeline}: {error}") from error


def check_model(
    model: nn.Module, found: Description, parallel: Parallel, recompute: bool | int
) -> None:
    if parallel.context > 1 and (obstacle := found.context_obstacle):
        raise InputError(f"parallel.context must be 1 for this model: a {found.name} {obstacle}")
    check_recomputation(model, found, recompute)
    try:
        if parallel.expert > 1:
            check_experts(found)
    except ValueError as error:
        raise InputError(f"parallel.expert must be 1 for this model: {error}") from error


def replicas_of(parallel: Parallel, ranks: int) -> list[list[int]]:
    """Lists the sets of ranks that each have all weights, if there are several."""
    sizes = parallel.sizes(ranks)
    # Experts that are spread wider than a shard group are spread over its replicas.
    copied = ["replicate"] * (sizes["shard"] % parallel.expert == 0) + ["context"]
    dims = [list(sizes).index(name) for name in copied]
    count = math.prod(sizes[name] for name in copied)
    grid = torch.arange(ranks, device="cpu").view(*sizes.values())
    replicas = grid.movedim(dims, list(range(len(dims)))).reshape(count, -1)
    return replicas.tolist() if count > 1 else []


def _mesh_for(parallel: Parallel, device_type: str) -> DeviceMesh:
    sizes = parallel.sizes(torch.distributed.get_world_size())
    sizes = {name: size for name, size in sizes.items() if size > 1 or name == "shard"}
    return init_device_mesh(device_type, [*sizes.values()], mesh_dim_names=[*sizes])


def _expert_mesh(mesh: DeviceMesh, parallel: Parallel) -> DeviceMesh:
    """Experts are spread over neighbouring data-parallel ranks, whose links are the fastest."""
    if parallel.expert == mesh.size("shard"):
        return mesh["shard"]
    ranks = mesh.mesh.view(-1, parallel.expert, parallel.context * parallel.tensor)
    names = "copies", "expert", "batch"
    return DeviceMesh(mesh.device_type, ranks, mesh_dim_names=names)["expert"]
