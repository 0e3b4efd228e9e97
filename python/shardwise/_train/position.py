"""Where a run is, and what else it needs to go on besides its weights and its optimizer."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn

from shardwise._compat import non_persistent_buffers
from shardwise._dtensor.tensor import to_local
from shardwise._train.events import Reply
from shardwise._train.progress import Progress
from shardwise._train.report import StepMetrics

Source = Literal["start", "memory", "replica", "snapshot", "checkpoint"]
RandomState = list[bytes]  # A rank has one for the CPU, and one for any accelerator.


@dataclass
class Position:
    """A point between two steps, or between a step's update and its evaluation.

    Attributes:
        source: Where this attempt has got its state from.
        unreported: The last step, if it has yet to be evaluated and reported.
        is_save_due: Whether the last step is to have a checkpoint.
        lowest_loss: That of the evaluations so far, for `export.which: best`.
        signal, reply: What has asked the run to stop here, if anything has.
    """

    progress: Progress = field(default_factory=Progress)
    source: Source = "start"
    unreported: StepMetrics | None = None
    is_save_due: bool = False
    lowest_loss: float = math.inf
    signal: int = 0
    reply: Reply = Reply.GO_ON

    @property
    def reported_steps(self) -> int:
        return self.progress.step - (self.unreported is not None)


def generators_for(device: torch.device) -> list[Any]:
    has_own = device.type != "cpu" and hasattr(torch.get_device_module(device), "get_rng_state")
    return [torch, torch.get_device_module(device)] if has_own else [torch]


def random_state(device: torch.device) -> RandomState:
    return [generator.get_rng_state().numpy().tobytes() for generator in generators_for(device)]


def as_tensors(state: RandomState) -> list[torch.Tensor]:
    return [torch.frombuffer(bytearray(part), dtype=torch.uint8) for part in state]


def set_random_state(device: torch.device, state: list[torch.Tensor]) -> None:
    for generator, part in zip(generators_for(device), state, strict=True):
        generator.set_rng_state(part)


class Buffers:
    """A model's persistent buffers. A forward may change them, as it does running statistics."""

    def __init__(self, model: nn.Module) -> None:
        self._places = [
            (module, name)
            for module in model.modules()
            for name, _ in module.named_buffers(recurse=False)
            if name not in non_persistent_buffers(module)
        ]

    def copies(self, device: str | None = None) -> list[torch.Tensor]:
        return [buffer.detach().to(device, copy=True) for buffer in self._shards()]

    @torch.no_grad()
    def restore(self, copies: list[torch.Tensor]) -> None:
        for buffer, copy in zip(self._shards(), copies, strict=True):
            buffer.copy_(copy)

    def _shards(self) -> list[torch.Tensor]:
        return [to_local(module.get_buffer(name)) for module, name in self._places]
