"""What the trainer does for a vision-language model that it does not for others."""

import functools
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwise._C import PICTURE
from shardwise._data.batches import Microbatch
from shardwise._data.errors import LostPictureError
from shardwise._data.prefetching import Pixels, Request
from shardwise._data.processor import Processor, ProcessorSource
from shardwise._distributed.agreement import first_failure, on_every_rank
from shardwise._distributed.devices import host_copy_of, upload
from shardwise._models.description import Description
from shardwise._models.families import PIXELS
from shardwise._models.loading.source import Source
from shardwise._models.vision import packed_positions
from shardwise._nn.changes import Change, Patch
from shardwise._nn.missing import as_unsplit, present


def processor_source(source: Source, options: Mapping[str, Any] | None) -> ProcessorSource | None:
    if (token := source.image_token) is None:
        return None
    return ProcessorSource(
        token,
        source.is_only_for_pictures,
        (source.processor_settings(), options),
        functools.cache(lambda: Processor(source.open_processor(options or {}), token)),
    )


class Pictures(NamedTuple):
    """What the trainer needs for data that has any."""

    processor: Processor
    cost: float  # Of encoding one image token, in tokens of text.
    dtype: torch.dtype  # The model computes in this.


class VisionArguments:
    """Makes what a forward takes besides the tokens.

    Attributes:
        dtype: That of the pixels, which not all encoders cast by themselves.
    """

    def __init__(self, model: nn.Module, found: Description, pictures: Pictures | None) -> None:
        self.dtype = pictures.dtype if pictures else torch.float32
        path = found.vision.rope_index if found.vision else None
        self._rope_owner = None if path is None else model.get_submodule(path)
        self._types = pictures.processor.type_arguments if pictures else ()
        self._shapes = weakref.WeakKeyDictionary[Request, Pixels]()

    def of(self, microbatch: Microbatch, takes_pixels: bool) -> dict[str, torch.Tensor]:
        """A later stage of a pipeline needs only the pictures' shapes, and not their pixels."""
        pixels: Pixels = {}
        if (request := microbatch.pictures) is not None:
            if takes_pixels or request not in self._shapes:
                pixels = {
                    k: v.to(self.dtype) if v.is_floating_point() else v
                    for k, v in request.take().items()
                }
                self._shapes[request] = {k: v for k, v in pixels.items() if not PIXELS.search(k)}
            pixels = pixels if takes_pixels else self._shapes[request]
        is_picture = microbatch.rows & PICTURE != 0
        arguments = pixels | {name: is_picture.long() for name in self._types if request}
        if self._rope_owner is not None and microbatch.positions is not None:
            ids, positions = map(_on_host, (microbatch.inputs, microbatch.positions))
            inputs = arguments | {"input_ids": ids} if request else {}
            arguments["position_ids"] = packed_positions(self._rope_owner, positions, inputs)
        return {name: upload(one, microbatch.inputs.device) for name, one in arguments.items()}


def check_pictures(share: list[Microbatch]) -> None:
    """Raises on all ranks if any has run a microbatch without one of its pictures. Collective."""
    with on_every_rank(
        LostPictureError, merge=lambda *found: LostPictureError(first_failure(*found))
    ):
        for microbatch in share:
            if microbatch.pictures is not None and microbatch.pictures.failure is not None:
                raise microbatch.pictures.failure


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if (copy := host_copy_of(tensor)) is None else copy


def run_backward_without_pictures(model: nn.Module, found: Description) -> None:
    """Makes backward pass all blocks in every microbatch, as it does in those with pictures.

    Otherwise a rank without one might have no backward, and the others would wait for it.
    """

    def with_gradient(_table: object, _args: object, output: torch.Tensor) -> torch.Tensor:
        is_needed = torch.is_grad_enabled() and not output.requires_grad
        return output.requires_grad_().clone() if is_needed else output

    vision = found.vision
    with as_unsplit(model):
        trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    if vision is None or all(vision.part_of(name) == "language" for name in trained):
        return
    with Patch() as patch:
        for table in present(model, filter(None, [found.token_embedding])).values():
            patch.hook(table, with_gradient)
            patch.keep(table, Change("a gradient for its output"))
