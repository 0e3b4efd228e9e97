"""PyTorch's own stack, unchanged, on the shardwise backend."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import renamed
import shardwise as sw
from models import Stack, backward_both, square_loss


def check_ddp():
    reference = Stack()
    model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(reference))
    for seed in range(3):  # It rebuilds its buckets after the first.
        backward_both(reference, model, square_loss, seed)
    assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])

    table = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(5, 1, sparse=True))
    table(torch.tensor([dist.get_rank()])).sum().backward()
    assert table.module.weight.grad.to_dense().flatten().tolist() == [0.25] * 4 + [0]


def check_fsdp2():
    for shape, names in [((4,), ("shard",)), ((2, 2), ("replicate", "shard"))]:
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        reference = Stack()
        model = copy.deepcopy(reference)
        for module in [*model.blocks, model]:
            fully_shard(module, mesh=mesh)
        backward_both(reference, model, square_loss)
        gradients = [p.grad.full_tensor() for p in model.parameters()]
        assert_close(gradients, [p.grad for p in reference.parameters()])


def check_dtensor():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    whole = torch.randn(5, 7)
    x = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])
    assert_close(x.redistribute(mesh, [Shard(1), Replicate()]).full_tensor(), whole)
    product = x @ x.T
    assert Partial() in product.placements
    assert_close(product.redistribute(mesh, [Shard(0), Shard(1)]).full_tensor(), whole @ whole.T)

    reference = torch.nn.Sequential(torch.nn.Linear(7, 8), torch.nn.Linear(8, 3))
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    assert_close(
        parallelize_module(copy.deepcopy(reference), mesh["tp"], plan)(whole), reference(whole)
    )


def check_functional_collectives():
    rank, world = dist.get_rank(), dist.group.WORLD
    x = torch.arange(4.0) + 10 * rank
    assert functional.all_reduce(x, "avg", world).tolist() == [15, 16, 17, 18]
    assert functional.broadcast(x, 2, world).tolist() == [20, 21, 22, 23]
    assert renamed.functional_all_gather(x, 0, world)[::4].tolist() == [0, 10, 20, 30]
    assert renamed.functional_reduce_scatter(x, "sum", 0, world).tolist() == [60 + 4 * rank]
    assert (functional.all_to_all_single(x, None, None, world) - rank).tolist() == [0, 10, 20, 30]
    assert functional.permute_tensor(x, [1, 2, 3, 0], world)[0] == 10 * ((rank - 1) % 4)
    assert functional.all_reduce_coalesced([x, x[:1]], "max", world)[1].tolist() == [30]


@pytest.mark.parametrize("hosts", [4, "aabb"])
@pytest.mark.parametrize(
    "check", [check_ddp, check_fsdp2, check_dtensor, check_functional_collectives]
)
def test_it_runs_unchanged(ranks, hosts, check):
    ranks.run(hosts, check)


def check_beside_another_backend():
    ones = torch.ones(2)
    dist.all_reduce(ones)
    dist.barrier()
    assert ones.tolist() == [2, 2]
    assert dist.group.WORLD._get_backend(torch.device("cpu")).name() == "shardwise"
    assert sw.shmem.Heap().zeros(1) == 0
    if torch.cuda.device_count() >= 2:
        ones = ones.cuda(dist.get_rank())
        dist.all_reduce(ones)
        assert ones.tolist() == [4, 4]


def test_it_serves_the_cpu_beside_a_backend_for_cuda(ranks):
    other = "nccl" if torch.cuda.is_available() else "gloo"  # NCCL refuses to start without a GPU.
    ranks.run(2, check_beside_another_backend, backend=f"cpu:shardwise,cuda:{other}")
