"""Lays out the models that a trainer has."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import DynamoBackend
from torch import nn

from shardwise import _C
from shardwise._attach import trl_head
from shardwise._attach.settings import Settings
from shardwise._checkpoint.naming import unwrapped
from shardwise._compat import pytree, unprepare
from shardwise._dtensor.tensor import DTensor
from shardwise._fsdp.generation import can_generate
from shardwise._models.description import Description
from shardwise._models.structure import describe
from shardwise._nn.changes import Change, Patch, changes_of, undo
from shardwise._nn.lazy import LazyTensor
from shardwise._nn.paths import is_within, parent_of
from shardwise._parallelize.compilation import compile_blocks
from shardwise._parallelize.fsdp import Sharding
from shardwise._parallelize.fusion.fuse import fuse
from shardwise._parallelize.layout import Layout, apply_layout, recompute_blocks

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_ATTACHED = Change("attach")


def models_of(trainer: Any) -> list[nn.Module]:
    """The model that is trained, and then any reference and reward models of TRL's."""
    others = [getattr(trainer, "ref_model", None), *getattr(trainer, "reward_funcs", ())]
    return list(dict.fromkeys([trainer.model, *(m for m in others if isinstance(m, nn.Module))]))


def drop_compiled_wrappers(trainer: Any) -> None:
    """With `torch_compile`, accelerate has wrapped the models that it has seen so far."""
    trainer.model = trainer.model_wrapped = unwrapped(trainer.model)
    if getattr(trainer, "ref_model", None) is not None:
        trainer.ref_model = unwrapped(trainer.ref_model)
    for index, reward in enumerate(getattr(trainer, "reward_funcs", ())):
        trainer.reward_funcs[index] = unwrapped(reward) if isinstance(reward, nn.Module) else reward


def lay_out(model: Any, accelerator: Any, settings: Settings) -> Layout | None:
    """In one process the weights stay plain, so whatever the script does with them still works."""
    unprepare(model)
    trl_head.adapt(model, settings.fuse)
    recompute = settings.recompute and any(one.requires_grad for one in model.parameters())
    layout = None
    if accelerator.state.num_processes > 1:
        layout = _distribute(model, accelerator, settings, recompute)
    else:
        if settings.fuse:
            fuse(model)
        if recompute:
            recompute_blocks(model)
    with Patch() as patch:
        if settings.tensor > 1:
            patch.hook(model, _with_whole_outputs)
        if layout is not None and can_generate(model):
            generate = functools.partial(_under_autocast, accelerator, model.generate)
            patch.set(model, "generate", generate)
        if layout is not None and hasattr(model, "merge_and_unload"):
            patch.set(model, "merge_and_unload", functools.partial(_merge_when_whole, model))
        patch.keep(model, _ATTACHED)
    if (compiler := accelerator.state.dynamo_plugin).backend != DynamoBackend.NO:
        compile_blocks(model, **compiler.to_kwargs())
    if accelerator.device.type == "cpu":
        _C.cache_cpu_memory()
    return layout


def is_laid_out(model: nn.Module) -> bool:
    return any(change.name == _ATTACHED.name for change in changes_of(model))


def _distribute(model: nn.Module, accelerator: Any, settings: Settings, recompute: bool) -> Layout:
    found = describe(model)
    sharding = Sharding(
        averages=True,
        exact_weights=_left_alone_by_autocast(model, found),
        optional_blocks=_optional_blocks(model, found),
    )
    return apply_layout(
        model,
        settings,
        _DTYPES.get(accelerator.mixed_precision),
        accelerator.device.type,
        recompute,
        is_fused=settings.fuse,
        sharding=sharding,
    )


def freeze(model: nn.Module, accelerator: Any, may_narrow: bool) -> None:
    """Weights that never change can be stored as autocast would make them."""
    model.requires_grad_(False)
    if may_narrow and (dtype := _DTYPES.get(accelerator.mixed_precision)):
        found = describe(model)
        exact = {*_left_alone_by_autocast(model, found), *found.float32_weights}
        for name, weight in model.named_parameters():
            if name not in exact and weight.dtype == torch.float32:
                weight.data = weight.data.to(dtype)


def _left_alone_by_autocast(model: nn.Module, found: Description) -> list[str]:
    """Only the weights of products are cast, so the results are those of autocast alone."""
    linears = [path for path, one in found.linears.items() if one.is_plain and not one.is_router]
    layers = map(model.get_submodule, [*linears, *found.experts])
    # A forward that has been replaced may ask for fp32, as TRL's `cast_lm_head_to_fp32` does.
    narrow = {one for layer in layers if "forward" not in vars(layer) for one in layer.parameters()}
    tables = {one for path in found.embeddings for one in model.get_submodule(path).parameters()}
    return [name for name, one in model.named_parameters() if one not in narrow or one in tables]


def _optional_blocks(model: Any, found: Description) -> list[str]:
    """Ranks may differ in whether they run these: dropped layers, or an encoder of pictures."""
    if found.layer_drop:
        return found.blocks
    tokens = found.token_embedding or ""
    language = [stack for stack in found.stacks if is_within(tokens, parent_of(stack))]
    if not language or getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return []
    return [block for block in found.blocks if parent_of(block) not in language]


def _merge_when_whole(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    undo(model)
    return model.merge_and_unload(*args, **kwargs)


def _under_autocast(
    accelerator: Any, generate: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """accelerate wraps only the outermost forward, which an encoder or peft's `generate` skips."""
    with accelerator.autocast():
        return generate(*args, **kwargs)


def _with_whole_outputs(_model: nn.Module, _args: object, output: Any) -> Any:
    """Metrics and losses expect plain tensors. Lazy logits stay, since they may never be read."""

    def whole(tensor: DTensor) -> torch.Tensor:
        return tensor if isinstance(tensor, LazyTensor) else tensor.full_tensor()

    return pytree.tree_map_only(DTensor, whole, output)
