"""Lays out the models that a trainer has."""

import functools
from typing import Any

import torch
from accelerate.utils import DynamoBackend
from torch import nn

from shardwise import _C
from shardwise._attach import trl_head
from shardwise._attach.calls import allow_calls
from shardwise._attach.settings import Settings
from shardwise._checkpoint.naming import unwrapped
from shardwise._compat import unprepare
from shardwise._models.description import Description
from shardwise._models.structure import describe
from shardwise._nn.changes import Change, Patch, changes_of, undo
from shardwise._nn.paths import is_within, parent_of
from shardwise._parallelize.compilation import compile_blocks
from shardwise._parallelize.fsdp import Sharding
from shardwise._parallelize.fusion.fuse import fuse
from shardwise._parallelize.layout import Layout, apply_layout
from shardwise._parallelize.recomputation import recompute_blocks
from shardwise.errors import InputError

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
        if layout is not None:
            allow_calls(model, patch, has_split_outputs=settings.tensor > 1)
        patch.on_undo(model, unprepare)
        patch.keep(model, _ATTACHED)
    if (compiler := accelerator.state.dynamo_plugin).backend != DynamoBackend.NO:
        compile_blocks(model, **compiler.to_kwargs())
    if accelerator.device.type == "cpu":
        _C.cache_cpu_memory()
    return layout


def undo_earlier_attach(model: nn.Module) -> None:
    """A script may give one model to several trainers, as for SFT and then DPO."""
    if (earlier := next(filter(is_laid_out, model.modules()), None)) is None:
        return
    try:
        undo(earlier)
    except ValueError as error:
        raise InputError(
            f"the {type(earlier).__name__} has been changed since an earlier trainer was attached, "
            "as by peft's modules_to_save; call sw.undo on it before you change it or make this "
            "trainer"
        ) from error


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
    """Weights that never change are stored as autocast would make them, if that loses nothing."""
    dtype = _DTYPES.get(accelerator.mixed_precision)
    narrowed = []
    if may_narrow and dtype is not None:
        found = describe(model)
        exact = {*_left_alone_by_autocast(model, found), *found.float32_weights}
        for name, weight in model.named_parameters():
            is_cast = name not in exact and weight.dtype == torch.float32
            if is_cast and torch.equal(narrow := weight.data.to(dtype), weight):
                weight.data = narrow
                narrowed.append(name)
    trainable = [name for name, weight in model.named_parameters() if weight.requires_grad]
    model.requires_grad_(False)
    with Patch() as patch:
        patch.on_undo(model, functools.partial(_thaw, narrowed, trainable))
        patch.keep(model, Change("freezing", f"{len(narrowed)} weights narrowed"))


def _thaw(narrowed: list[str], trainable: list[str], model: nn.Module) -> None:
    for weight in map(model.get_parameter, narrowed):
        weight.data = weight.data.float()
    for weight in map(model.get_parameter, trainable):
        weight.requires_grad_()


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
