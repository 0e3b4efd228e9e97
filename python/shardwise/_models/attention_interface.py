"""Context-parallel attention and its masks, in the form that transformers calls."""

import copy
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import nn

from shardwise import _C
from shardwise._compat import ATTENTION_IMPLEMENTATION
from shardwise._models.families import HARMLESS_ARGUMENTS
from shardwise._nn.changes import Patch

IMPLEMENTATION = "shardwise_context"
CONTEXT = "_shardwise_context"  # The attribute in which a module has the mesh and the method.


class _MaskIsNoTensorError(ValueError, AttributeError):
    """An `AttributeError` too, for the code that only asks whether it is one."""


@dataclass
class ContextMask:
    """What the model passes from its mask function to its attention."""

    native: _C.AttentionMask

    def __getattr__(self, name: object) -> NoReturn:
        raise _MaskIsNoTensorError(
            f"context parallelism cannot honour a model that reads or changes its attention mask, "
            f"as this one does with `{name}`; use tensor parallelism or fully_shard"
        )

    __getitem__ = __getattr__


def install(model: nn.Module, backbone: Any, patch: Patch) -> None:
    """Makes `backbone` call this attention."""
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

    AttentionInterface.register(IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(IMPLEMENTATION, _mask)
    # Other models may have been built from the same config, and must keep their attention.
    copies: dict[int, Any] = {}
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            patch.set(module, "config", copy.deepcopy(config, copies))
    setattr(config_of(backbone), ATTENTION_IMPLEMENTATION, IMPLEMENTATION)


def config_of(backbone: Any) -> Any:
    """That of the language model, since a vision encoder keeps its own attention."""
    return backbone.config.get_text_config()


def sdpa_function() -> Any:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    return sdpa_attention_forward


def uses_cache(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> bool:
    """A forward that fills or reads a cache, as `generate` makes them, is not split."""
    from transformers import Cache

    has_cache = any(isinstance(value, Cache) for value in (*args, *kwargs.values()))
    return has_cache or bool(kwargs.get("use_cache") and not module.training)


def _mask(
    batch_size: int,
    q_length: int,
    mask_function: Any,
    attention_mask: torch.Tensor | None = None,
    **options: Any,
) -> ContextMask:
    from transformers import masking_utils

    def rows(start: int, stop: int) -> torch.Tensor:
        arguments: dict[str, Any] = options | {
            "allow_is_causal_skip": False,
            "allow_is_bidirectional_skip": False,
            "mask_function": mask_function,
            "q_offset": start,
        }
        dense = masking_utils.sdpa_mask(batch_size, stop - start, **arguments)
        assert dense is not None
        return dense[:, 0]

    is_causal = mask_function is masking_utils.causal_mask_function
    mask = (
        _C.AttentionMask.causal(q_length, None)
        if is_causal
        else _C.AttentionMask.of_rows(q_length, rows)
    )
    return ContextMask(mask if attention_mask is None else mask.padded(attention_mask))


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    def refuse(what: str) -> NoReturn:
        raise ValueError(f"context parallelism cannot honour {what} in {type(module).__name__}")

    for name, other in others.items():
        if isinstance(other, torch.Tensor) and name not in HARMLESS_ARGUMENTS:
            refuse(f"the attention argument `{name}`")
    if others.get("output_attentions"):
        refuse("output_attentions, since no rank has the weights,")
    if attention_mask is None:
        length = query.shape[2]
        if getattr(module, "is_causal", True) if is_causal is None else is_causal:
            attention_mask = ContextMask(_C.AttentionMask.causal(length, sliding_window))
        elif sliding_window is None:
            attention_mask = ContextMask(_C.AttentionMask.everything(length))
    if not isinstance(attention_mask, ContextMask):
        refuse(
            "a ready-made mask (pass a 2-D attention_mask, or position_ids for packed documents)"
        )

    context = getattr(module, CONTEXT)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    method = _C.ContextMethod.__members__[context.method]
    output = _C.context_attention(
        query,
        key,
        value,
        attention_mask.native,
        scale,
        dropout,
        softcap,
        context.mesh._native,
        method,
    )
    return output.transpose(1, 2), None
