"""On CPUs the weights and the optimizer's state lie in the launcher's memory, with no copy.

A step has two records. The first comes between the two phases of its update, and no rank changes a
weight until all have written it. So the ranks either repeat the step or can finish it. A record's
details are the parameters whose weights are yet to be changed.
"""

from dataclasses import replace
from typing import cast

import torch
import torch.distributed as dist
from torch import nn

from shardwise import _C
from shardwise._distributed.agreement import all_gather_values
from shardwise._distributed.groups import native_group
from shardwise._nn.buffers import to_empty_without_writes
from shardwise._optim import journaled
from shardwise._train.position import Position
from shardwise._train.recovery.attempt import HeldMemory
from shardwise._train.recovery.keeper import LedgerKeeper, describe_damage
from shardwise._train.trainer import Trainer
from shardwise.errors import DamageError
from shardwise.moe._experts import pool_experts


class InPlaceKeeper(LedgerKeeper):
    """Where a forward may write to the weights, a checksum that is wrong is no sign of damage.

    Args:
        has_writing_forward: None if that is not known, and then the first step shows it.
    """

    def __init__(self, memory: HeldMemory, has_writing_forward: bool | None) -> None:
        super().__init__(memory)
        self._has_writing_forward = has_writing_forward

    def materialise(self, model: nn.Module, device: torch.device) -> None:
        def make_pools() -> None:
            to_empty_without_writes(model, device)
            pool_experts(model)

        self._arena.with_pools(make_pools)
        weights = list(model.parameters())
        self._arena.keep(weights, has_values=[False] * len(weights))

    def take_over(self, trainer: Trainer) -> Position | None:
        super().take_over(trainer)
        if (record := self._newest_record()) is None:
            return None
        self._keep_optimizer()
        self._verify()
        self._restore(record)
        if (metrics := record.position.unreported) is not None:
            trainer.set_rate(metrics.lr)
            self._journal.begin(metrics.step)
        # Even with nothing to finish, this frees what a first phase has left in the redo log.
        journaled.update_weights(trainer.optimizer, self._journal, cast(list[int], record.details))
        return replace(record.position, source="memory")

    def begin(self, position: Position) -> None:
        self._keep_optimizer()
        self._journal.seal()
        self._record(position, [])
        native_group(None).barrier()  # No rank may get two records ahead of another.

    def update(self, position: Position) -> None:
        assert position.unreported is not None
        optimizer, is_skipped = self.trainer.optimizer, position.unreported.skipped
        self._journal.begin(position.unreported.step)
        updated = [] if is_skipped else journaled.update_state(optimizer, self._journal)
        self._record(position, updated)
        native_group(None).barrier()
        journaled.update_weights(optimizer, self._journal, updated)

    def note(self, position: Position, takes_snapshot: bool) -> None:
        if self._has_writing_forward is None:
            self._has_writing_forward = not all(all_gather_values(self._journal.is_intact()))
        self._record(position, [])

    def is_between_updates(self, position: Position) -> bool:
        return max(all_gather_values(self._journal.latest_step())) <= position.progress.step

    def check_saved(self) -> None:
        """A checkpoint is what the run falls back to, so a stray write must not get into it."""
        if self._has_writing_forward is False and not self._journal.is_intact():
            raise DamageError(describe_damage([dist.get_rank()]))

    def _keep_optimizer(self) -> None:
        optimizer = self.trainer.optimizer
        loaded = set(journaled.state_of(optimizer))
        journaled.complete_state(optimizer, torch.empty_like)  # New memory in the arena is zeroed.
        state = journaled.state_of(optimizer)
        self._arena.keep(state, has_values=[tensor in loaded for tensor in state])
        self._journal = _C.Journal(self._arena, [*self.trainer.model.parameters(), *state])
