from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from shardwise._compat import (
    INITIALISER,
    IS_INITIALISED,
    ConversionAware,
    buffer_table,
    non_persistent_buffers,
    parameter_table,
)
from shardwise._nn.changes import Patch


class RecomputingBuffers(ConversionAware):
    def to_empty(self, *, device: Any, recurse: bool = True) -> Self:
        """As `nn.Module`'s, but a Hugging Face model gets back the buffers that no file holds."""
        super().to_empty(device=device, recurse=recurse)
        if recurse:
            _recompute_buffers(self)
        return self


def to_empty_without_writes(model: nn.Module, device: torch.device) -> None:
    """As that `to_empty`, for weights whose new memory has values that must stay.

    The initialiser that fills a buffer may also draw the weights beside it, so it gets stand-ins.
    """
    nn.Module.to_empty(model, device=device)
    with Patch() as patch:
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                stand_in = nn.Parameter(torch.empty_like(weight), weight.requires_grad)
                setattr(stand_in, IS_INITIALISED, True)  # So its pages are seldom even touched.
                patch.set(module, name, stand_in, parameter_table)
        _recompute_buffers(model)


@torch.no_grad()
def _recompute_buffers(
    module: nn.Module, initialise: Callable[[nn.Module], None] | None = None
) -> bool:
    """Runs transformers' initialiser, as its loader does, on non-persistent buffers.

    It may fill one from the buffer's owner or from an ancestor. Returns whether `module` is either.
    """
    initialise = getattr(module, INITIALISER, initialise)
    below = [_recompute_buffers(child, initialise) for child in module.children()]
    own = [buffer_table(module).get(name) for name in non_persistent_buffers(module)]
    if initialise is not None and (own or any(below)):
        for buffer in own:
            if buffer is not None and buffer.is_floating_point():
                buffer.fill_(torch.nan)  # So that one that is overlooked shows.
        initialise(module)
    return bool(own) or any(below)
