"""Applies a recipe's recomputation, precision and sharding to a model on the meta device."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

import shardwise as sw
from shardwise import _C
from shardwise._data.batches import count_microbatches
from shardwise._distributed.devices import fastest_dtype
from shardwise._models.parts import Anatomy
from shardwise._modules.layers import blocks_of
from shardwise._parallelize import expert_adapters
from shardwise._parallelize.context import check_supports_context_parallel
from shardwise._parallelize.pipeline import blocks_by_stage
from shardwise._parallelize.precision import float32_weights_of, shard_in_float32
from shardwise._train.recipe import Parallel, Recipe
from shardwise.errors import InputError


def compute_dtype(name: str, device_type: str) -> torch.dtype:
    if name == "auto":
        return fastest_dtype(device_type)
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]


def enable_recomputation(model: PreTrainedModel) -> None:
    if not model.supports_gradient_checkpointing:
        raise InputError(f"{type(model).__name__} cannot recompute; set memory.recompute to false")
    enable = getattr(model, "activation_checkpointing_enable", None)  # Its newer name.
    (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})


def check_no_layer_drop(model: PreTrainedModel) -> None:
    for key, rate in model.config.get_text_config().to_dict().items():
        if key in ("layerdrop", "decoder_layerdrop") and rate:
            raise InputError(
                f"the model's {key} is {rate}, so ranks would skip different layers; set it to 0 "
                "in config.json, or train on one rank"
            )


def check_can_split_sequence(model: PreTrainedModel) -> None:
    try:
        check_supports_context_parallel(model)
    except (TypeError, ValueError) as error:
        raise InputError(f"parallel.context must be 1 for this model: {error}") from error


def plan_stages(model: PreTrainedModel, recipe: Recipe, ranks: int) -> list[range]:
    """The blocks of each stage of the recipe's pipeline."""
    settings, train = recipe.parallel, recipe.train
    try:
        placement = _C.stage_placement(settings.schedule, settings.pipeline, None)
        stages = blocks_by_stage(Anatomy.of(model), placement)
    except (TypeError, ValueError) as error:
        raise InputError(f"parallel.pipeline cannot be {settings.pipeline}: {error}") from error

    sizes = settings.sizes(ranks)
    batches = sizes["replicate"] * sizes["shard"]
    count = count_microbatches(train.global_batch, train.micro_batch, batches)
    if count < (fewest := _C.fewest_microbatches(settings.schedule, settings.pipeline)):
        smaller = (math.ceil(train.global_batch / batches) - 1) // (fewest - 1)
        raise InputError(
            f"parallel.schedule {settings.schedule} on {settings.pipeline} ranks needs {fewest} or "
            f"more microbatches a step, but has {count}; raise train.global_batch to "
            f"{fewest * train.micro_batch * batches}, "
            + (f"lower train.micro_batch to {smaller}, " if smaller else "")
            + "or choose gpipe"
        )
    return stages


class Layout(NamedTuple):
    data_mesh: sw.DeviceMesh  # The ranks whose data differ.
    stages: Sequence[sw.pipeline.Stage]  # This rank's, if there is a pipeline.


def parallelize(
    model: PreTrainedModel, settings: Parallel, dtype: torch.dtype, device_type: str
) -> Layout:
    """Applies every kind that is asked for."""
    sizes = settings.sizes(torch.distributed.get_world_size())
    sizes = {name: size for name, size in sizes.items() if size > 1 or name == "shard"}
    mesh = sw.init_device_mesh(device_type, [*sizes.values()], mesh_dim_names=[*sizes])
    stages = []
    if "pipeline" in sizes:
        stages = sw.pipeline.split(model, mesh["pipeline"], settings.schedule)
    if settings.expert > 1:
        with expert_adapters.without_adapters(model):
            sw.expert_parallel(model, _expert_mesh(mesh, settings))
    if "tensor" in sizes:
        sw.parallelize_module(model, mesh["tensor"], sequence_parallel=settings.sequence)
    if "context" in sizes:
        sw.context_parallel(model, mesh["context"])
    data_mesh = mesh[[name for name in sizes if name in ("replicate", "shard")]]
    shard(model, data_mesh, dtype, settings.pooled)
    if settings.expert > 1:
        expert_adapters.connect_adapters(model, data_mesh.size() // settings.expert)
    return Layout(data_mesh, stages)


def _expert_mesh(mesh: sw.DeviceMesh, settings: Parallel) -> sw.DeviceMesh:
    """The nearest of the ranks whose data differ."""
    if settings.expert == mesh.size("shard"):
        return mesh["shard"]
    ranks = mesh.mesh.view(-1, settings.expert, settings.context * settings.tensor)
    names = "copies", "expert", "batch"
    return sw.DeviceMesh(mesh.device_type, ranks, mesh_dim_names=names)["expert"]


def shard(
    model: PreTrainedModel, mesh: sw.DeviceMesh, dtype: torch.dtype, may_pool: bool = True
) -> None:
    """Makes each block a unit, and the rest one more. Shards stay in fp32."""
    # The model's own code casts between its layers where it means to.
    policy = sw.MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    # With this setting, a forward clamps weights in place, which needs private copies.
    writes_weights = getattr(model.config.get_text_config(), "altup_coef_clip", None) is not None
    pooled = None if may_pool and not writes_weights else False
    exact = float32_weights_of(model) if dtype != torch.float32 else []
    for module in dict.fromkeys([*blocks_of(model).values(), model]):
        sw.fully_shard(
            module,
            mesh=mesh,
            mp_policy=policy,
            reshard_after_forward=module is not model,
            ignored_params=exact,
            pooled=pooled,
        )
        assert isinstance(module, sw.FSDPModule)
        # Each rank's loss is already divided by the tokens of the whole batch.
        module.set_gradient_divide_factor(1)
    if exact:
        shard_in_float32(model, exact, mesh, pooled).set_gradient_divide_factor(1)
