"""Refuses torch's own gradient clipping where it would see only one stage of a pipeline."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardwise._compat import wrap
from shardwise._nn.missing import MissingLayer
from shardwise._nn.paths import is_within
from shardwise.errors import Error

_stage_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def guard_clipping(module: nn.Module) -> None:
    """Call this with the module of each stage, if the pipeline has other ranks too."""
    _stage_modules.add(module)
    wrap("scale gradients", _scale_unless_split)


def _scale_unless_split(
    scale: Callable[..., None], parameters: Any, max_norm: float, *rest: Any, **options: Any
) -> None:
    """Only `clip_grad_norm_` comes here. `clip_grads_with_norm_` takes a norm that may be right."""
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    given = set(parameters)
    if max_norm != math.inf and any(_reaches_beyond(given, one) for one in _stage_modules):
        raise Error(
            "torch's clip_grad_norm_ sees only this rank's stages of the pipeline, so each "
            "rank would scale by another norm; call sw.clip_grad_norm_(model.parameters(), "
            "max_norm), which takes the norm over all stages"
        )
    scale(parameters, max_norm, *rest, **options)


def _reaches_beyond(given: set[torch.Tensor], stage: nn.Module) -> bool:
    """Clipping a single tensor, layer or block that lies wholly in `stage` is right as it is."""
    own = dict(stage.named_parameters())
    names = [name for name, weight in own.items() if weight in given]
    if not names:
        return False
    if given.issuperset(weight for weight in own.values() if weight.grad is not None):
        return True
    if len(names) == 1:
        return False
    paths = (path for path, _ in stage.named_modules())
    common = [path for path in paths if path and all(is_within(name, path) for name in names)]
    return not common or any(
        isinstance(one, MissingLayer) for one in stage.get_submodule(common[-1]).modules()
    )
