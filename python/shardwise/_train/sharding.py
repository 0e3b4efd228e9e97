"""Applies a recipe's recomputation, precision and sharding to a model on the meta device."""

from collections.abc import Iterator

import torch
from torch import nn
from transformers import PreTrainedModel

import shardwise as sw
from shardwise._precision import fastest_dtype
from shardwise._train.problems import InputError


def compute_dtype(name: str, device_type: str) -> torch.dtype:
    if name == "auto":
        return fastest_dtype(device_type)
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]


def enable_recomputation(model: PreTrainedModel) -> None:
    if not model.supports_gradient_checkpointing:
        raise InputError(f"{type(model).__name__} cannot recompute; set memory.recompute to false")
    model.gradient_checkpointing_enable({"use_reentrant": False})


def check_no_layer_drop(model: PreTrainedModel) -> None:
    for key, rate in model.config.get_text_config().to_dict().items():
        if key in ("layerdrop", "decoder_layerdrop") and rate:
            raise InputError(
                f"the model's {key} is {rate}, so ranks would skip different layers; set it to 0 "
                "in config.json, or train on one rank"
            )


def shard(
    model: PreTrainedModel, mesh: sw.DeviceMesh, dtype: torch.dtype, may_pool: bool = True
) -> None:
    """Makes each block a unit, and the rest one more. Shards stay in fp32."""
    # The model's own code casts between its layers where it means to.
    policy = sw.MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in dict.fromkeys([*_blocks(model, set(model._no_split_modules or ())), model]):
        sw.fully_shard(
            module,
            mesh=mesh,
            mp_policy=policy,
            reshard_after_forward=module is not model,
            pooled=None if may_pool else False,
        )
        assert isinstance(module, sw.FSDPModule)
        # Each rank's loss is already divided by the tokens of the whole batch.
        module.set_gradient_divide_factor(1)


def _blocks(module: nn.Module, block_classes: set[str]) -> Iterator[nn.Module]:
    """The repeated layers: those in a list whose class the model declares, if it declares any."""
    for child in module.children():
        is_declared = not block_classes or type(child).__name__ in block_classes
        is_callable = type(child).forward is not nn.Module.forward
        if isinstance(module, nn.ModuleList) and is_declared and is_callable:
            yield child
        else:
            yield from _blocks(child, block_classes)
