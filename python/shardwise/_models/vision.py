"""The parts through which a language model sees pictures, and the positions that it gives them."""

import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwise._compat import Convolution
from shardwise._models import families
from shardwise._nn.paths import is_within, joined, parent_of


class Vision(NamedTuple):
    """Describes a model that puts the features of pictures in the places of one token.

    Attributes:
        token: The id of that token.
        language: The paths of the language model and its head.
        encoders: The modules that read pixels. A model may have none, and only project patches.
        projectors: Those that bring the features to the language model's width. One may lie within
            an encoder.
        patch_values: How many values of pixels make one position of the encoder.
        deepstack: After this many of the first blocks, more features are added.
        rope_index: The module that gives tokens positions in time, height and width, if any.
    """

    token: int
    language: list[str]
    encoders: list[str]
    projectors: list[str]
    patch_values: int | None
    deepstack: int
    rope_index: str | None

    def has(self, path: str) -> bool:
        """Whether the module or weight at `path` runs only for pictures."""
        return any(is_within(path, part) for part in (*self.encoders, *self.projectors))

    def part_of(self, path: str) -> str:
        """Returns "language", "vision" or "projector". The last has all that is in no other."""
        if any(is_within(path, part) for part in self.language):
            return "language"
        is_encoder = any(is_within(path, part) for part in self.encoders)
        is_projector = any(is_within(path, part) for part in self.projectors)
        return "vision" if is_encoder and not is_projector else "projector"


def find_vision(
    modules: Mapping[str, Any], pretrained: Collection[str], decoder: str | None, head: str | None
) -> Vision | None:
    """`pretrained` has the paths of the models of transformers, outermost first."""
    if decoder is None or not pretrained:
        return None
    outermost, *_ = pretrained
    config = modules[outermost].config
    token = getattr(config, "image_token_id", None)
    text_model = [path for path in pretrained if is_within(decoder, path)][-1]
    language = [text_model, *filter(None, [head])]
    parts = [p for p in _beside(language, modules, outermost) if not families.AUDIO.search(p)]
    if not (isinstance(token, int) and parts):
        return None

    encoders = [
        path
        for path in parts
        if not families.PROJECTOR.search(path.rpartition(".")[2])
        if any(isinstance(one, nn.ModuleList) for one in modules[path].modules())
    ]
    inner = (p for p in modules if parent_of(p) in encoders)
    projectors = [path for path in parts if path not in encoders]
    projectors += [path for path in inner if families.PROJECTOR.search(path.rpartition(".")[2])]
    layers = (one for path in encoders for one in modules[path].modules())
    patching = next((one for one in layers if isinstance(one, Convolution)), None)
    settings = getattr(config, "vision_config", None)
    return Vision(
        token,
        language,
        encoders,
        projectors,
        patch_values=None if patching is None else patching.weight.shape[1:].numel(),
        deepstack=len(getattr(settings, families.DEEPSTACK, None) or ()),
        rope_index=next((p for p in pretrained if hasattr(modules[p], families.ROPE_INDEX)), None),
    )


def _beside(language: list[str], modules: Mapping[str, Any], path: str) -> Iterator[str]:
    """Yields the largest modules with weights that are neither in nor around `language`."""
    for name, child in modules[path].named_children():
        if (inner := joined(path, name)) in language or inner not in modules:
            continue
        if any(is_within(part, inner) for part in language):
            yield from _beside(language, modules, inner)
        elif next(child.parameters(), None) is not None:
            yield inner


def packed_positions(
    owner: nn.Module, positions: torch.Tensor, inputs: Mapping[str, torch.Tensor]
) -> torch.Tensor:
    """Stacks `positions`, which start again with each document, on their three-part form.

    transformers finds the documents in the first of the four, and rotates by the others.

    Args:
        owner: The module at `Vision.rope_index`.
        inputs: The model's, if the rows have pictures.
    """
    if not inputs:
        return positions.expand(4, -1, -1)
    rope_index = getattr(owner, families.ROPE_INDEX)
    names = inspect.signature(rope_index).parameters
    of_row, _ = rope_index(**{name: inputs[name] for name in names if name in inputs})
    starts = torch.arange(positions.shape[1], device=positions.device) - positions
    return torch.cat([positions[None], of_row - of_row.gather(2, starts.expand_as(of_row))])
