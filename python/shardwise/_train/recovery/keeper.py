"""A *keeper* makes each update, in such a way that the state can outlive a rank."""

import contextlib
import pickle
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from shardwise import _C
from shardwise._distributed.agreement import all_gather_values
from shardwise._train.position import (
    Buffers,
    Position,
    RandomState,
    as_tensors,
    random_state,
    set_random_state,
)
from shardwise._train.recovery.attempt import DamagedStateError, HeldMemory
from shardwise._train.recovery.replica import Replica
from shardwise._train.trainer import Trainer
from shardwise._utils.text import listed


class Keeper:
    """This one keeps nothing itself. Its methods are in the order of a run, and collective."""

    trainer: Trainer
    replica: Replica | None = None

    def materialise(self, model: nn.Module, device: torch.device) -> None:
        """Gives memory to a model that is on the meta device."""
        model.to_empty(device=device)

    def take_over(self, trainer: Trainer) -> Position | None:
        """Gives the trainer the state that earlier ranks have left, if any."""
        self.trainer = trainer
        return None

    def begin(self, position: Position) -> None:
        """Starts to keep a state that has been loaded, and not taken over."""

    def update(self, position: Position) -> None:
        """Applies the gradients of the step that `position` has yet to report."""
        assert position.unreported is not None
        with self.replica.updating(position) if self.replica else contextlib.nullcontext():
            if not position.unreported.skipped:
                self.trainer.optimizer.step()  # The host goes on while a device does this.

    def wants_snapshot(self) -> bool:
        """It is not collective."""
        return False

    def note(self, position: Position, takes_snapshot: bool) -> None:
        """The step has been reported."""

    def is_between_updates(self, position: Position) -> bool:
        """Whether the state that was taken over is all that of `position`, and so can be saved."""
        return True

    def check_saved(self) -> None:
        """A save calls this in its own thread once it has read the state. It is not collective."""


class Record(NamedTuple):
    """What a rank writes in its ledger."""

    position: Position
    random: RandomState
    buffers: list[torch.Tensor]
    # The probe has found these two, and ranks that take over do not repeat it.
    batching: _C.Batching
    is_head_fused: bool
    details: object  # This is the keeper's own.


class LedgerKeeper(Keeper):
    """What the keepers that use the launcher's memory have in common."""

    _journal: _C.Journal

    def __init__(self, memory: HeldMemory) -> None:
        self._arena = memory.arena_of(dist.get_rank())
        self._ledger = memory.ledger_of(dist.get_rank())

    def take_over(self, trainer: Trainer) -> Position | None:
        self._model_buffers = Buffers(trainer.model)
        return super().take_over(trainer)

    def _record(self, position: Position, details: object) -> None:
        random, buffers = random_state(self.trainer.device), self._model_buffers.copies("cpu")
        findings = self.trainer.batching, self.trainer.head_loss.is_fused
        self._ledger.append(pickle.dumps(Record(position, random, buffers, *findings, details)))

    def _newest_record(self) -> Record | None:
        return pickle.loads(written) if (written := self._ledger.newest()) else None

    def _verify(self) -> None:
        verdicts = all_gather_values(self._journal.is_intact())
        if damaged := [rank for rank, is_intact in enumerate(verdicts) if not is_intact]:
            raise DamagedStateError(describe_damage(damaged))

    def _restore(self, record: Record) -> None:
        set_random_state(self.trainer.device, as_tensors(record.random))
        self._model_buffers.restore(record.buffers)
        self.trainer.batching = record.batching
        self.trainer.head_loss.is_fused = record.is_head_fused


def describe_damage(ranks: list[int]) -> str:
    return f"the state of rank {listed(map(str, ranks))} in memory does not match its checksums"
