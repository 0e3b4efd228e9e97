"""Which batch each rank gets.

The ranks take the batches of one process in turn, as its steps of accumulation would. Where an
epoch has too few for a last round, accelerate would learn some records twice. Here a rank without
a batch runs a *filler*, since all must run the model, and that counts for nothing.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from accelerate.data_loader import BatchSamplerShard
from accelerate.utils import send_to_device

from shardwise._distributed.mesh import DeviceMesh


class BatchesInTurn(BatchSamplerShard):  # type: ignore[misc]
    def __len__(self) -> int:
        rounds, rest = divmod(len(self.batch_sampler), self.num_processes)
        return int(rounds + bool(rest and not self.drop_last))

    def __iter__(self) -> Iterator[list[int]]:
        batches = iter(self.batch_sampler)
        while dealt := list(itertools.islice(batches, self.num_processes)):
            if len(dealt) == self.num_processes or not self.drop_last:
                yield dealt[self.process_index if self.process_index < len(dealt) else 0]

    @property
    def fillers(self) -> int:
        """The number of ranks, from the last, that get a filler in the last round."""
        return int(max(len(self) * self.num_processes - len(self.batch_sampler), 0))


def deal_in_turn(loader: Any) -> None:
    """Changes a loader that accelerate has prepared, unless that splits batches or streams them."""
    sampler = loader.batch_sampler
    if type(sampler) is BatchSamplerShard and not sampler.split_batches:
        sampler.__class__ = BatchesInTurn


def fillers_in_latest_round(loader: Any) -> int:
    if loader is None or not loader.end_of_dataloader:
        return 0
    sampler = loader
    while sampler is not None and not isinstance(sampler, BatchesInTurn):
        sampler = getattr(sampler, "batch_sampler", None)  # A resumed run wraps it.
    return 0 if sampler is None else sampler.fillers


def from_first_rank(batches: Any, mesh: DeviceMesh | None, device: torch.device) -> Any:
    """A collator may draw random numbers, such as masks, so equal records are not enough."""
    if mesh is None:
        return batches
    shared = [send_to_device(batches, "cpu")]
    dist.broadcast_object_list(shared, group=mesh.get_group(), group_src=0)
    return send_to_device(shared[0], device)
