"""The *rescue*: when a rank is lost with its state, a replica that is whole saves its own.

That makes an ordinary checkpoint, so the run can go on from it on any number of ranks.
"""

import contextlib
import copy
import secrets
import time
from collections.abc import Callable, Collection, Iterator
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from shardwise._compat import FileStore
from shardwise._distributed import backend, teardown
from shardwise._distributed.agreement import all_gather_values
from shardwise._parallelize.settings import Parallel
from shardwise._train.position import Buffers, Position, RandomState, random_state
from shardwise._train.trainer import Trainer

# A replica's ranks learn of a loss at their next collective, which may be a microbatch away.
# torchrun kills them 30 s after it has learnt of it.
_TIME_TO_MEET = timedelta(seconds=20)
_SECONDS_FOR_UPDATE = 1.0

# It takes the position, and the random state of each rank of the whole job.
Save = Callable[[Position, list[RandomState]], None]


class _Updated(NamedTuple):
    """The state right after an update. The weights stay so until the next."""

    position: Position
    random: list[RandomState]
    buffers: list[torch.Tensor]
    is_done: Callable[[], bool]


def ranks_of_own_replica(parallel: Parallel) -> list[int] | None:
    """The ranks that hold the whole state once, with this one. None if the job has no others."""
    sizes = parallel.sizes(dist.get_world_size())
    ranks = torch.arange(dist.get_world_size()).view(*sizes.values())
    place = dict(zip(sizes, (ranks == dist.get_rank()).nonzero()[0].tolist(), strict=True))
    # Experts that are spread wider than a shard group are spread over its replicas.
    copied = ["context", *(["replicate"] if sizes["shard"] % parallel.expert == 0 else [])]
    own = ranks[tuple(place[name] if name in copied else slice(None) for name in sizes)]
    return own.flatten().tolist() if own.numel() < ranks.numel() else None


class Replica:
    def __init__(self, ranks: list[int], trainer: Trainer, folder: Path, save: Save) -> None:
        """Collective. The ranks meet again through a file in `folder`, which they must share."""
        self._ranks, self._device, self._save = ranks, trainer.device, save
        self._own_place = ranks.index(dist.get_rank())
        self._buffers = Buffers(trainer.model)
        self._store = folder / f".replica-{all_gather_values(secrets.token_hex(4))[0]}-{ranks[0]}"
        self._updated: _Updated | None = None

    @contextlib.contextmanager
    def updating(self, position: Position) -> Iterator[None]:
        """Collective. A lost rank's random state is the one thing that no replica has."""
        random = all_gather_values(random_state(self._device), stage="an update")
        self._updated = None
        yield
        is_done: Callable[[], bool] = lambda: True  # noqa: E731
        if self._device.type != "cpu":
            event = torch.Event(self._device)
            event.record()
            is_done = event.query
        self._updated = _Updated(copy.deepcopy(position), random, self._buffers.copies(), is_done)

    def rescue(self, lost: Collection[int], cause: str, announce: Callable[[], None]) -> None:
        """Leaves the job's groups, and saves if all ranks of this replica have the same step."""
        if not set(lost).isdisjoint(self._ranks):
            return
        # An update that waits for the lost rank on a device would go on with garbage from here.
        updated = self._updated if self._has_finished_update() else None
        announce()
        teardown.give_up(cause)
        try:
            self._meet()
            steps = set(all_gather_values(updated and updated.position.progress.step))
            if updated is not None and len(steps) == 1:
                self._buffers.restore(updated.buffers)
                self._save(updated.position, updated.random)
        finally:
            self._store.unlink(missing_ok=True)

    def _has_finished_update(self) -> bool:
        deadline = time.monotonic() + _SECONDS_FOR_UPDATE
        while self._updated is not None and time.monotonic() < deadline:
            if self._updated.is_done():
                return True
            time.sleep(0.01)
        return False

    def _meet(self) -> None:
        """Makes this replica the world."""
        size = len(self._ranks)
        store = FileStore(str(self._store), size)
        store.set(str(self._own_place), "here")
        store.wait(list(map(str, range(size))), _TIME_TO_MEET)
        dist.init_process_group(backend.NAME, store=store, rank=self._own_place, world_size=size)
