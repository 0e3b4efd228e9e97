"""An *attempt* is one start of all ranks. This is what it gets from whoever has started it."""

import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from multiprocessing.reduction import DupFd
from typing import Any

from shardwise import _C
from shardwise._train.events import Listener
from shardwise.errors import Error


class DamagedStateError(Error):
    """The state in the launcher's memory does not match its checksums."""


class _MemoryFile:
    """It has no name, so it is gone with the last process that has it."""

    def __init__(self, sent: Any = None) -> None:
        self.descriptor: int = sent.detach() if sent else os.memfd_create("shardwise-state")

    def __reduce__(self) -> tuple[Any, ...]:
        return _MemoryFile, (DupFd(self.descriptor),)


class HeldMemory:
    """Each rank's arena and ledger. The launcher holds them, so they outlive the ranks."""

    def __init__(self, ranks: int) -> None:
        self._arenas = [_MemoryFile() for _ in range(ranks)]
        self._ledgers = [_MemoryFile() for _ in range(ranks)]
        self.has_state = False

    def hand_over(self) -> None:
        """Keeps the newest state that all ranks have recorded, if any. None may be alive."""
        self.has_state = _C.Ledger.agree([file.descriptor for file in self._ledgers])
        if not self.has_state:
            self.clear()

    def clear(self) -> None:
        self.has_state = False
        for file in (*self._arenas, *self._ledgers):
            os.ftruncate(file.descriptor, 0)

    def arena_of(self, rank: int) -> _C.Arena:
        return _C.Arena([file.descriptor for file in self._arenas], rank, self.has_state)

    def ledger_of(self, rank: int) -> _C.Ledger:
        return _C.Ledger(self._ledgers[rank].descriptor)


@dataclass(frozen=True)
class Attempt:
    """The defaults are those of a rank that torchrun or a user's program has started.

    Attributes:
        listener: Only the first rank tells it anything.
        has_launcher: Whether `shardwise train` has started the ranks, and records their failures.
        restarts: That launcher has made so many.
        memory: This is where state outlives a rank.
        only_saves: Whether the run is over, but for a checkpoint of what `memory` has.
        while_rescuing: It keeps this rank alive while it saves for one that is lost. Without it,
            the rank does not watch for losses.
        began: The time at which the command began.
    """

    listener: Listener | None = None
    has_launcher: bool = False
    restarts: int = 0
    memory: HeldMemory | None = None
    only_saves: bool = False
    while_rescuing: Callable[[], AbstractContextManager[None]] | None = None
    began: float = field(default_factory=time.time)

    @property
    def inherits_state(self) -> bool:
        return self.memory is not None and self.memory.has_state
