"""Which batch each rank gets.

The ranks take the batches of one process in turn, as its steps of accumulation would. Where an
epoch has too few for a last round, accelerate would learn some records twice. Here a rank without
a batch runs a *filler*, since all must run the model. That is a copy of another rank's batch, and
the copies of a batch together count once.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from accelerate.data_loader import BatchSamplerShard
from accelerate.utils import send_to_device

from shardwise._distributed.mesh import DeviceMesh


class Round(NamedTuple):
    """One batch for each rank, of which only the first few may be different."""

    batches: int
    ranks: int
    rank: int

    @property
    def has_filler(self) -> bool:
        return self.rank >= self.batches

    @property
    def weight(self) -> float:
        """A filler's is not zero, as a penalty on the weights reaches only a rank's own shard."""
        return 1 / len(range(self.rank % self.batches, self.ranks, self.batches))


WHOLE_ROUND = Round(1, 1, 0)  # This stands for any round without fillers.


class BatchesInTurn(BatchSamplerShard):  # type: ignore[misc]
    def __len__(self) -> int:
        rounds, rest = divmod(len(self.batch_sampler), self.num_processes)
        return int(rounds + bool(rest and not self.drop_last))

    def __iter__(self) -> Iterator[list[int]]:
        batches = iter(self.batch_sampler)
        while dealt := list(itertools.islice(batches, self.num_processes)):
            if len(dealt) == self.num_processes or not self.drop_last:
                yield dealt[self.process_index % len(dealt)]

    def last_round(self) -> Round:
        rest = 0 if self.drop_last else len(self.batch_sampler) % self.num_processes
        return Round(rest or self.num_processes, self.num_processes, self.process_index)


def deal_in_turn(loader: Any) -> None:
    """Changes a loader that accelerate has prepared, unless that splits batches or streams them."""
    sampler = loader.batch_sampler
    if type(sampler) is BatchSamplerShard and not sampler.split_batches:
        sampler.__class__ = BatchesInTurn


def last_round_of(loader: Any) -> Round | None:
    """Returns None unless `loader` deals in turn, and has just given its last batch."""
    sampler = loader if loader is not None and loader.end_of_dataloader else None
    while sampler is not None and not isinstance(sampler, BatchesInTurn):
        sampler = getattr(sampler, "batch_sampler", None)  # A resumed run wraps it.
    return None if sampler is None else sampler.last_round()


def from_first_rank(batches: Any, mesh: DeviceMesh | None, device: torch.device) -> Any:
    """A collator may draw random numbers, such as masks, so equal records are not enough."""
    if mesh is None:
        return batches
    shared = [send_to_device(batches, "cpu")]
    dist.broadcast_object_list(shared, group=mesh.get_group(), group_src=0)
    return send_to_device(shared[0], device)
