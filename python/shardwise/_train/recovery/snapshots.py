"""An accelerator's memory dies with its process, so now and then the launcher gets a copy."""

import os
import time
from dataclasses import replace
from pathlib import Path

import torch

from shardwise import _C
from shardwise._distributed.agreement import on_every_rank
from shardwise._distributed.groups import native_group
from shardwise._dtensor.tensor import to_local
from shardwise._optim import journaled
from shardwise._train import output
from shardwise._train.console import print_once
from shardwise._train.position import Position
from shardwise._train.recovery.attempt import HeldMemory
from shardwise._train.recovery.keeper import LedgerKeeper
from shardwise._train.trainer import Trainer
from shardwise.errors import Error

_SHARE_OF_TIME = 0.01
_GUESSED_BYTES_PER_SECOND = 2e9  # This times the first snapshot. Later ones go by the last.


class SnapshotKeeper(LedgerKeeper):
    """It has room for one snapshot. A loss while that is being taken falls back to a checkpoint.

    Args:
        identity: What the run is of. Ranks open their inputs anew, and those may have changed.
    """

    def __init__(self, memory: HeldMemory, folder: Path, identity: object) -> None:
        super().__init__(memory)
        self._folder, self._identity = folder, identity
        self._copies: list[torch.Tensor] = []
        self._due_at = 0.0

    def take_over(self, trainer: Trainer) -> Position | None:
        super().take_over(trainer)
        record = self._newest_record()
        if record is None or record.position.progress.step <= output.newest_step(self._folder):
            return None
        if record.details != self._identity:
            print_once("note    the model or the data has changed, so the snapshot is not used")
            return None
        self._allocate()
        self._verify()
        with torch.no_grad():
            for tensor, copy in zip(self._tensors(), self._copies, strict=True):
                to_local(tensor).copy_(copy)
        self._restore(record)
        self.begin(record.position)
        return replace(record.position, source="snapshot")

    def begin(self, position: Position) -> None:
        size = sum(to_local(weight).nbytes for weight in self.trainer.model.parameters())
        self._schedule(3 * size / _GUESSED_BYTES_PER_SECOND)  # AdamW has two more of each weight.

    def wants_snapshot(self) -> bool:
        return time.monotonic() >= self._due_at

    @torch.no_grad()
    def note(self, position: Position, takes_snapshot: bool) -> None:
        if not takes_snapshot:
            return
        try:
            with on_every_rank(Error):
                self._allocate()
        except Error as error:
            print_once(f"note    the run takes no snapshots, since it {error}")
            self._schedule(float("inf"))
            return
        start = time.monotonic()
        self._ledger.append(b"")  # The old snapshot ends here, for all ranks at once.
        native_group(None).barrier()
        for tensor, copy in zip(self._tensors(), self._copies, strict=True):
            copy.copy_(to_local(tensor))
        self._journal.seal()
        self._record(position, self._identity)
        self._schedule(time.monotonic() - start)

    def _schedule(self, seconds_for_one: float) -> None:
        self._due_at = time.monotonic() + seconds_for_one / _SHARE_OF_TIME

    def _tensors(self) -> list[torch.Tensor]:
        return [*self.trainer.model.parameters(), *journaled.state_of(self.trainer.optimizer)]

    def _allocate(self) -> None:
        if self._copies:
            return
        journaled.complete_state(self.trainer.optimizer, torch.zeros_like)
        shards = map(to_local, self._tensors())
        copies = [torch.empty(shard.shape, dtype=shard.dtype, device="cpu") for shard in shards]
        # Every rank of the host needs as much, and as much again while it saves a checkpoint.
        needed = 2 * int(os.environ["LOCAL_WORLD_SIZE"]) * sum(copy.nbytes for copy in copies)
        self._arena.check_room_for(needed)
        self._arena.keep(copies, has_values=[False] * len(copies))
        self._journal, self._copies = _C.Journal(self._arena, copies), copies
