"""The *rescue*: when a rank is lost with its state, a replica that is whole saves its own.

That makes an ordinary checkpoint, so the run can go on from it on any number of ranks. It happens
in a thread and on a stream of its own, since the rank may be stuck in a wait for its device.
"""

import contextlib
import copy
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist

from shardwise._checkpoint.contents import Contents
from shardwise._checkpoint.failures import gather_results
from shardwise._checkpoint.save import save_contents
from shardwise._distributed import backend, teardown
from shardwise._distributed.agreement import all_gather_values
from shardwise._optim import journaled
from shardwise._train.checkpoints import FROM_REPLICA, Checkpoints
from shardwise._train.position import Position, RandomState, random_state
from shardwise._train.trainer import Trainer
from shardwise._utils.text import printable
from shardwise.errors import CheckpointError, Error

_SECONDS_FOR_UPDATE = 1.0
_SECONDS_FOR_EARLIER_SAVE = 1.0  # One that the loss has cut short may still hold the step's folder.


class _Updated(NamedTuple):
    """The state right after an update. The weights stay so until the next."""

    position: Position
    random: list[RandomState]
    on_device: torch.Event | None


class Replica:
    """Every rank of a job with replicas has one. Making it is collective."""

    def __init__(
        self, replicas: list[list[int]], trainer: Trainer, checkpoints: Checkpoints
    ) -> None:
        self._trainer, self._checkpoints = trainer, checkpoints
        own, _ = dist.new_subgroups_by_enumeration(replicas, backend=backend.NAME)
        self._group = own if isinstance(own, dist.ProcessGroup) else None
        if self._group is not None:
            teardown.background_groups.add(self._group)
        self._stream = None if trainer.device.type == "cpu" else torch.Stream(trainer.device)
        self._contents: Contents | None = None
        self._updated: _Updated | None = None
        self._lock = threading.Lock()  # An update and a rescue exclude each other.

    @contextlib.contextmanager
    def updating(self, position: Position) -> Iterator[None]:
        """Collective. A lost rank's random state is the one thing that no replica has."""
        device = self._trainer.device
        random = all_gather_values(random_state(device), stage="an update")
        with self._lock:
            self._updated = None
            yield
            if self._group is not None:
                self._find_contents(self._group.rank())
                event = None if device.type == "cpu" else torch.Event(device)
                if event is not None:
                    event.record()
                self._updated = _Updated(copy.deepcopy(position), random, event)

    def rescue(self, while_saving: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        """Saves if all ranks of this replica are there, and have the same step."""
        if self._group is None:
            return
        with self._last_update() as updated, contextlib.suppress(Error):
            steps = all_gather_values(updated and updated.position.progress.step, self._group)
            if updated is None or len(set(steps)) > 1:
                return
            with while_saving(), self._stream or contextlib.nullcontext(), torch.no_grad():
                self._save_or_explain(updated, self._group)

    @torch.no_grad()
    def _find_contents(self, rank: int) -> None:
        """A rescue cannot, since a forward may have put other tensors in the modules by then."""
        if self._contents is None or self._contents.buffers:
            journaled.complete_state(self._trainer.optimizer, torch.zeros_like)
            self._contents = Contents(self._trainer.model, self._trainer.optimizer, None, rank)
            self._contents.copy_buffers()

    @contextlib.contextmanager
    def _last_update(self) -> Iterator[_Updated | None]:
        """There is none if an update waits for the lost rank, on the host or on the device."""
        deadline = time.monotonic() + _SECONDS_FOR_UPDATE
        if not self._lock.acquire(timeout=_SECONDS_FOR_UPDATE):
            yield None
            return
        try:
            event = self._updated and self._updated.on_device
            while event is not None and not event.query() and time.monotonic() < deadline:
                time.sleep(0.01)
            yield self._updated if event is None or event.query() else None
        finally:
            self._lock.release()

    def _save_or_explain(self, updated: _Updated, group: dist.ProcessGroup) -> None:
        with contextlib.suppress(CheckpointError):
            return self._save_once(updated, group)
        time.sleep(_SECONDS_FOR_EARLIER_SAVE)
        try:
            self._save_once(updated, group)
        except CheckpointError as error:
            if group.rank() == 0:
                problem = f"the replica of rank {dist.get_rank()} has saved nothing: {error}"
                print(f"shardwise: {printable(problem)}", file=sys.stderr, flush=True)

    def _save_once(self, updated: _Updated, group: dist.ProcessGroup) -> None:
        assert self._contents is not None
        path = self._checkpoints.path_for(updated.position)
        if not gather_results(path.exists, group)[0]:
            extra = self._checkpoints.extra_for(updated.position, updated.random, group.rank() == 0)
            save_contents(path, self._contents.with_extra(extra | {FROM_REPLICA: True}), group)
