"""The protocol by which `torch.distributed.checkpoint` writes and reads a DTensor's shards."""

import itertools
from typing import Any

import torch
import torch.distributed as dist

from shardwise import _C


class Checkpointable:
    """A shard may be several boxes of the whole tensor, each of which is a chunk."""

    def __create_chunk_list__(self: Any) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(offsets, box.shape) for offsets, box in _boxes(self).items()]

    def __create_write_items__(self: Any, fqn: str, _tensor: object) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        return [
            planner.WriteItem(
                metadata.MetadataIndex(fqn, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(
                    chunk, metadata.TensorProperties(self.dtype), self.shape
                ),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self: Any, index: Any) -> torch.Tensor:
        return _boxes(self)[index.offset]


def _boxes(tensor: Any) -> dict[torch.Size, torch.Tensor]:
    """Views of this rank's shard, by where each starts in the whole tensor."""
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError(
            f"a DTensor with the placements {tensor.placements} has no values of its own to save "
            "or load; redistribute it to Replicate() or Shard() first"
        )
    local = _C.local_tensor(tensor).detach()
    if tensor.numel() == 0:  # It needs an entry all the same.
        return {torch.Size([0] * tensor.dim()): local.new_empty(tensor.shape)}
    runs = []
    for ranges in _C.region_of(tensor, dist.get_rank()):
        ends = itertools.accumulate((stop - start for start, stop in ranges), initial=0)
        cuts = itertools.starmap(slice, itertools.pairwise(ends))
        runs.append([(start, cut) for (start, _), cut in zip(ranges, cuts, strict=True)])
    return {
        torch.Size(start for start, _ in box): local[tuple(cut for _, cut in box)]
        for box in itertools.product(*runs)
    }
