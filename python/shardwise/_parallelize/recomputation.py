"""Recomputes a model's blocks in backward, all of them or only some."""

from typing import Any

from torch import nn

from shardwise import _C
from shardwise._compat import recomputation_switch
from shardwise._models.description import Description
from shardwise._models.structure import describe
from shardwise._nn.changes import Change, Patch
from shardwise.errors import InputError

_SWITCH = "gradient_checkpointing"  # A module of transformers is recomputed if this is true.


def can_recompute(model: nn.Module) -> bool:
    return bool(getattr(model, "supports_gradient_checkpointing", False))


def can_recompute_by_block(model: nn.Module, found: Description) -> bool:
    """Older models have one switch for all their blocks."""
    return all(hasattr(model.get_submodule(path), _SWITCH) for path in found.text_blocks)


def count_recomputed(setting: bool | int, found: Description) -> int:
    """How many of the language model's blocks a recipe's `memory.recompute` asks for."""
    return len(found.text_blocks) if setting is True else int(setting)


def check_recomputation(model: nn.Module, found: Description, setting: bool | int) -> None:
    count, blocks = count_recomputed(setting, found), len(found.text_blocks)
    if setting and not can_recompute(model):
        raise InputError(f"{found.name} cannot recompute; set memory.recompute to false")
    if count > blocks:
        raise InputError(
            f"memory.recompute is {count}, but this {found.name} has {blocks} blocks; "
            "set it to true for all of them"
        )
    if 0 < count < blocks and not can_recompute_by_block(model, found):
        raise InputError(
            f"{found.name} recomputes all its blocks or none; set memory.recompute to true or false"
        )


def recompute_blocks(model: Any, setting: bool | int = True) -> None:
    """A vision encoder is recomputed only if all blocks are."""
    found = describe(model)
    count, blocks = count_recomputed(setting, found), found.text_blocks
    with Patch() as patch:
        recomputation_switch(model, "enable")({"use_reentrant": False})
        if found.vision is not None:
            # Only the reentrant kind needs those, and they would give a frozen encoder a backward.
            model.disable_input_require_grads()
        detail = ""
        if count < len(blocks):
            detail = f"{count} of {len(blocks)} blocks"
            chosen = {
                path for at, path in enumerate(blocks) if _C.is_recomputed(at, len(blocks), count)
            }
            for path, module in model.named_modules():
                is_for_pictures = found.vision is not None and found.vision.has(path)
                if (path in blocks or is_for_pictures) and hasattr(module, _SWITCH):
                    setattr(module, _SWITCH, path in chosen)
        patch.on_undo(model, lambda owner: recomputation_switch(owner, "disable")())
        patch.keep(model, Change("recomputation", detail))
