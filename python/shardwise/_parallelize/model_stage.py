"""A stage of an unchanged model of transformers.

It runs the model's own forward, which thus makes the masks and the positions, with stubs for
the modules of all other stages. What passes between stages is what a block returned.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from shardwise._distributed.mesh import DeviceMesh
from shardwise._models.families import PIXELS
from shardwise._models.pipeline_parts import Parts
from shardwise._models.stubs import Stub, placeholders_like, refuse_placeholders, shapes_from
from shardwise._nn.changes import Patch
from shardwise._pipeline.stage import Arguments, Stage, Values, as_values
from shardwise._utils.containers import tensors_in
from shardwise.errors import Error


class ModelStage(Stage):
    """Some consecutive blocks of a split model, which run within the model's own forward.

    Attributes:
        blocks: The indices of its blocks.
        takes_pixels: Whether it has the vision encoder, if the model has one.
    """

    _is_language_model = True

    def __init__(
        self,
        model: nn.Module,
        index: int,
        mesh: DeviceMesh,
        parts: Parts,
        blocks: range,
        tied: Mapping[str, str],
    ) -> None:
        super().__init__(model, index, mesh, tied=tied)
        self.blocks = blocks
        self.takes_pixels = blocks.start < parts.fed
        self._parts = parts
        self._paths = parts.paths_of(blocks)
        self._backbone = model.get_submodule(parts.description.backbone)
        self._on_this_rank = [self]
        self._has_run = False

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """The names are the model's. A weight that stages of one rank share goes with the first."""
        users = {
            weight: stage
            for stage in reversed(self._on_this_rank)
            for path in stage._paths
            for weight in self.module.get_submodule(path).parameters()
        }
        for name, weight in self.module.named_parameters():
            if users.get(weight, self._on_this_rank[0]) is self:
                yield name, weight

    def __repr__(self) -> str:
        blocks = f"blocks {self.blocks[0]} to {self.blocks[-1]}"
        return f"Stage({self.index}, {blocks} of {type(self.module).__name__})"

    def _forward(self, received: Values, arguments: Arguments) -> Any:
        args, kwargs = arguments
        if not self.takes_pixels:
            kwargs = {name: value for name, value in kwargs.items() if not PIXELS.search(name)}
        has_pixels = any(PIXELS.search(name) and kwargs[name] is not None for name in kwargs)
        forward = _Forward(self, received, has_pixels)
        own = {path: self.module.get_submodule(path) for path in self._paths}
        with Patch() as patch:
            if not self._has_run:
                refuse_placeholders(patch, own, (received, arguments))
            patch.replace(self.module, forward.stubs())
            patch.hook(self._backbone, forward.leave_backbone, prepend=True)
            patch.set(self.module, "forward", functools.partial(_ending_early, self.module.forward))
            output = self.module(*args, **kwargs | {"use_cache": False})
        self._has_run = True
        return output


class _Ended(Exception):  # noqa: N818 (not an error)
    """Ends a forward after the stage's last block. Its arguments go to the next stage."""


def _ending_early(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Takes the place of `forward`, so that hooks and `fully_shard` see an ordinary return."""
    try:
        return forward(*args, **kwargs)
    except _Ended as end:
        return end.args


class _Forward:
    """Runs one microbatch through one stage, with stubs in place of other stages' modules.

    The router logits of all earlier blocks travel too, for the model's balancing loss. A None
    follows them, and another ends a block's output if that is a tuple.
    """

    def __init__(self, stage: ModelStage, received: Values, has_pixels: bool) -> None:
        self._stage = stage
        self._has_pixels = has_pixels
        self._device = stage._mesh._native.device
        gap = next((at for at, value in enumerate(received) if value is None), 0)
        self._router_logits, rest = tuple(received[:gap]), tuple(received[gap + 1 :])
        self._input: Any = rest[0] if len(rest) == 1 else rest[:-1]
        self._dtype = rest[0].dtype if rest and rest[0] is not None else None
        self._placeholders = placeholders_like(self._input, self._device)
        self._output: Values | None = None

    def stubs(self) -> dict[str, Stub]:
        stage, parts = self._stage, self._stage._parts
        behaviours: dict[str, Any] = dict.fromkeys(
            parts.blocks, lambda *_, **__: self._placeholders
        )
        for path in parts.blocks[max(stage.blocks.stop, parts.fed) :] if self._has_pixels else ():
            behaviours[path] = functools.partial(self._skip_unfed, path)
        for path in parts.prologue:
            behaviours[path] = functools.partial(
                self._skip_prologue, parts.meta_model.get_submodule(path)
            )
        for path in parts.epilogue:
            behaviours[path] = functools.partial(self._skip_epilogue, path)
        for path in stage._paths:
            del behaviours[path]
        if stage.blocks.start > 0:
            behaviours[parts.blocks[stage.blocks.start - 1]] = lambda *_, **__: self._input
        if stage.blocks.stop < len(parts.blocks):
            last = parts.blocks[stage.blocks.stop - 1]
            behaviours[last] = functools.partial(self._end, stage.module.get_submodule(last))
        return {
            path: Stub(stage.module.get_submodule(path), behaviour)
            for path, behaviour in behaviours.items()
        }

    def leave_backbone(self, _backbone: object, _args: object, output: Any) -> None:
        router_logits = (*self._router_logits, *(getattr(output, "router_logits", None) or ()))
        if self._output is not None:
            raise _Ended(*router_logits, None, *self._output)
        if router_logits:
            output["router_logits"] = router_logits

    def _skip_unfed(self, path: str, hidden_states: Any = None, *_: object, **__: object) -> Any:
        """The stage that has this block gets no pixels, so none may reach it here."""
        if all(hidden_states is not one for one in tensors_in(self._placeholders)):
            raise Error(
                f"the model adds the features of pictures again before {path}, so split cannot cut "
                "it; use tensor parallelism or fully_shard"
            )
        return self._placeholders

    def _skip_prologue(self, on_meta: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return placeholders_like(shapes_from(on_meta, args, kwargs), self._device, self._dtype)

    def _end(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        output = block(*args, **kwargs)
        values = as_values(output, f"a {type(block).__name__}")
        self._output = values if isinstance(output, torch.Tensor) else [*values, None]
        self._placeholders = placeholders_like(output, self._device)
        return self._placeholders

    def _skip_epilogue(
        self, path: str, placeholders: Any = None, *_args: object, **_kwargs: object
    ) -> Any:
        if self._output is None:
            raise Error(
                f"{path} runs before the model's last block, but split has given it to the last "
                "stage; make a Stage of each part of this model yourself"
            )
        return placeholders
