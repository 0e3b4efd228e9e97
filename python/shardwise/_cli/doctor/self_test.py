"""One rank of the self-test, as `python -m ... RANK RANKS STORE`. It prints a line of JSON."""

import copy
import json
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from shardwise._distributed.groups import native_group
from shardwise._distributed.mesh import init_device_mesh
from shardwise._dtensor.tensor import DTensor
from shardwise._fsdp.shard import fully_shard
from shardwise._optim.clip import clip_grad_norm_


def check_training(rank: int, ranks: int) -> None:
    torch.manual_seed(0)
    plain = torch.nn.Linear(5, 3)
    batches = torch.randn(ranks, 4, 5)
    sharded = fully_shard(copy.deepcopy(plain), mesh=init_device_mesh("cpu", (ranks,)))
    for model, batch in [(plain, batches), (sharded, batches[rank])]:
        model(batch).square().mean().backward()
        clip_grad_norm_(model.parameters(), 0.1)
        torch.optim.SGD(model.parameters(), lr=1).step()
    assert isinstance(sharded.weight, DTensor)
    torch.testing.assert_close(sharded.weight.full_tensor(), plain.weight)


def main(rank: int, ranks: int, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("shardwise", f"file://{store}", timedelta(seconds=60), ranks, rank)
    summed = torch.full((1 << 18,), rank + 1.0)
    dist.all_reduce(summed)
    torch.testing.assert_close(summed, torch.full_like(summed, ranks * (ranks + 1) / 2))
    check_training(rank, ranks)
    print(json.dumps({"direct_reads": native_group(None).can_read((rank + 1) % ranks)}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
