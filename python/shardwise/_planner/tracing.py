"""Traces a training step of a model, with one block of each kind and no weights."""

import contextlib
import copy
import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwise._models.description import Description
from shardwise._models.stubs import Stub
from shardwise._nn.changes import Patch
from shardwise._nn.missing import MissingLayer
from shardwise._parallelize.fusion.fuse import fuse
from shardwise._parallelize.fusion.head_loss import HeadLoss, loss_from
from shardwise._planner.recorder import Recorder, TooLongError
from shardwise._planner.shapes_only import ShapesOnly, tensors_of
from shardwise._planner.workload import Trace

PROLOGUE, EPILOGUE = "prologue", "epilogue"

_MOST_OPERATORS = 2500  # A forward of so many takes about a third of a second.
_SHORT_ROW = 64  # Chunked scans pad their rows to about this.


class Traces(NamedTuple):
    of_part: Mapping[str, Trace]  # A kind of block goes by the path of its first.
    has_fused_loss: bool
    changes_logits: bool = False  # Whether the model scales or caps them, and so makes a copy.


def first_of_each_kind(model: nn.Module, blocks: Sequence[str]) -> dict[str, str]:
    """Maps each block to the first that has the same modules, shapes and switches."""

    def signature_of(block: nn.Module) -> Hashable:
        weights = ((name, one.shape, one.requires_grad) for name, one in block.named_parameters())
        # Numbers are left out, since one of them is the block's index.
        switches = (
            value if isinstance(value, bool | str) else value is None
            for module in block.modules()
            for value in vars(module).values()
        )
        return *map(type, block.modules()), *weights, *switches

    firsts: dict[Hashable, str] = {}
    return {
        path: firsts.setdefault(signature_of(model.get_submodule(path)), path) for path in blocks
    }


class Tracer:
    """Has a fused copy of a model that is on the meta device.

    Args:
        firsts: What `first_of_each_kind` returns. A stub stands in for each of the other blocks.
        styles: For each weight that tensor parallelism splits, "column" or "row".
    """

    def __init__(
        self,
        model: nn.Module,
        found: Description,
        firsts: Mapping[str, str],
        styles: Mapping[str, str],
        dtype: torch.dtype,
    ) -> None:
        self._found, self._styles = found, styles
        self._mode = ShapesOnly()
        self._traced = list(dict.fromkeys(firsts.values()))
        self._outputs: dict[str, Any] = {}
        repeated = [path for path, first in firsts.items() if path != first]
        self._model: Any = fuse(self._copy_of(model, repeated, dtype)).train()
        for path in repeated:
            stub = Stub(model.get_submodule(path), functools.partial(self._repeat, firsts[path]))
            self._model.set_submodule(path, stub)
        for key, value in found.family.settings.items():
            setattr(self._model.config, key, value)

    def trace(self, length: int, is_packed: bool) -> Traces:
        """Runs forward and backward on one row, which has two documents if it `is_packed`.

        A model that loops over the positions would take too long, so it gets a shorter row.
        """
        if length > _SHORT_ROW:
            with contextlib.suppress(TooLongError):
                return self._trace(length, is_packed, _MOST_OPERATORS)
        return self._trace(min(length, _SHORT_ROW), is_packed, math.inf)

    def _trace(self, length: int, is_packed: bool, most_operators: float) -> Traces:
        model, found = self._model, self._found
        recorder = self._mode.observer = Recorder(self._mode, PROLOGUE, most_operators)
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            recorder.add_weight(tensor, self._styles.get(name))
        tokens = torch.full((1, length), 2)
        arguments = {"input_ids": tokens, "use_cache": False}
        if is_packed and "position_ids" in found.arguments:
            arguments["position_ids"] = torch.arange(length)[None] % max(length - 1, 1)
        head_loss = HeadLoss(model, found)
        head_loss.labels = tokens
        sources = [weight for weight in model.parameters() if weight.requires_grad]
        with Patch() as patch, torch.random.fork_rng([]), torch.enable_grad(), self._mode:
            self._watch_blocks(patch, recorder, sources)
            logits = self._watch_logits(patch)
            with head_loss.returned(1):
                loss = loss_from(model(**arguments).logits, tokens, 1)
            self._outputs.clear()
            recorder.begin_backward()
            gradients = torch.autograd.grad(loss, sources, allow_unused=True)
        final = tensors_of(gradients)
        parts = [PROLOGUE, *self._traced, EPILOGUE]
        return Traces(
            {one: recorder.trace_of(one, length, final, one in self._traced) for one in parts},
            recorder.has_fused_loss,
            changes_logits=len({*logits}) > 1,
        )

    def _copy_of(self, model: nn.Module, left_out: list[str], dtype: torch.dtype) -> nn.Module:
        missing = {path: MissingLayer(model.get_submodule(path)) for path in left_out}
        memo: dict[int, Any] = {id(layer): layer for layer in missing.values()}
        with Patch() as patch:
            patch.replace(model, missing)
            for name, weight in model.named_parameters():
                is_cast = weight.is_floating_point() and name not in self._found.float32_weights
                values = self._mode.tensor_like(weight, dtype if is_cast else None)
                memo[id(weight)] = nn.Parameter(values, weight.requires_grad)
            memo |= {id(buffer): self._mode.tensor_like(buffer) for buffer in model.buffers()}
            return copy.deepcopy(model, memo)

    def _watch_blocks(self, patch: Patch, recorder: Recorder, sources: list[torch.Tensor]) -> None:
        """Tells the recorder which part is running, in forward and in backward."""

        def enter(part: str, *_gradient: object) -> None:
            recorder.part = part

        def before(path: str, _block: object, args: Any, kwargs: Any) -> None:
            hidden = tensors_of((args, kwargs))[0]
            if path == self._traced[0]:
                # It stands for later blocks too, which pass a gradient on.
                if not hidden.requires_grad:
                    sources.append(hidden.requires_grad_())
                hidden.register_hook(functools.partial(enter, PROLOGUE))
            enter(path)

        def after(path: str, _block: object, _args: object, output: Any) -> None:
            self._outputs[path] = output
            tensors_of(output)[0].register_hook(functools.partial(enter, path))
            enter(EPILOGUE)

        for path in self._traced:
            block = self._model.get_submodule(path)
            patch.pre_hook(block, functools.partial(before, path), with_kwargs=True)
            patch.hook(block, functools.partial(after, path))

    def _watch_logits(self, patch: Patch) -> list[int]:
        """The list gets the ids of the head's output and of the model's logits."""
        ids: list[int] = []
        if self._found.head:
            head = self._model.get_submodule(self._found.head)
            patch.hook(head, lambda _, __, output: ids.append(id(output)))
            patch.hook(self._model, lambda _, __, output: ids.append(id(output.logits)))
        return ids

    def _repeat(self, first: str, *args: Any, **kwargs: Any) -> Any:
        hidden, output = tensors_of((args, kwargs))[0], self._outputs[first]
        return hidden if torch.is_tensor(output) else (hidden, *output[1:])
