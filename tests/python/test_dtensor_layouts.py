import itertools
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import shardwise as sw
from shardwise import DTensor, Partial, Replicate, Shard, StridedShard

PLACEMENTS = [Replicate(), Shard(0), Shard(1), StridedShard(0, 2), Partial(), Partial("avg")]


def check_shards_are_chunks():
    size = dist.get_world_size()
    mesh = sw.init_device_mesh("cpu", (size,))
    for rows, dim in itertools.product([0, 1, 5, 6], [0, 1, -1]):
        whole = torch.randn(rows, 7)
        x = sw.distribute_tensor(whole + dist.get_rank(), mesh, [Shard(dim)])
        chunks = [*whole.chunk(size, dim), *[whole.narrow(dim, 0, 0)] * size]
        assert type(x) is DTensor
        assert x.placements == (Shard(dim % 2),)
        assert torch.equal(x.to_local(), chunks[dist.get_rank()])
        assert torch.equal(x.full_tensor(), whole)
        assert torch.equal(
            DTensor.from_local(x.to_local(), mesh, x.placements).full_tensor(), whole
        )


@pytest.mark.parametrize("size", [1, 3, 4])
def test_shards_are_torch_chunks_of_rank_zeros_tensor(ranks, size):
    ranks.run(size, check_shards_are_chunks)


def check_every_redistribution(shape):
    mesh = sw.init_device_mesh("cpu", shape)
    whole = torch.arange(15.0).view(5, 3).requires_grad_()
    weights = torch.arange(15.0).view(5, 3).flip(0)
    layouts = list(itertools.product(PLACEMENTS, repeat=len(shape)))
    for source, target in itertools.product(layouts, layouts):
        x = sw.distribute_tensor(whole, mesh, source)
        y = x.redistribute(mesh, target)
        assert y.placements == target
        assert torch.equal(y.full_tensor(), whole), (source, target)
        (y.full_tensor() * weights).sum().backward()
        assert torch.equal(x.grad.full_tensor(), weights), (source, target)


@pytest.mark.parametrize(("size", "shape"), [(3, (3,)), (4, (2, 2))])
def test_any_layout_leads_to_any_other_and_back(ranks, size, shape):
    ranks.run(size, check_every_redistribution, shape)


def test_redistribution_on_gloo(ranks):
    ranks.run(2, check_every_redistribution, (2,), backend="gloo")


def check_nested_order():
    mesh = sw.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    dp, tp = mesh.get_coordinate()
    for length in (5, 6):
        whole = torch.arange(length)
        x = sw.distribute_tensor(whole, mesh, [StridedShard(0, split_factor=2), Shard(0)])
        assert torch.equal(x.to_local(), whole.chunk(2)[tp].chunk(2)[dp])
        assert torch.equal(x.full_tensor(), whole)
        y = sw.distribute_tensor(whole, mesh["tp", "dp"], [Shard(0), Shard(0)])
        assert torch.equal(y.to_local(), whole.chunk(2)[tp].chunk(2)[dp])
        assert torch.equal(y.full_tensor(), whole)


def test_nested_splits_keep_the_order(ranks):
    ranks.run(4, check_nested_order)


def check_from_local():
    rank = dist.get_rank()
    mesh = sw.init_device_mesh("cpu", (2,))
    local = torch.full((1 + 3 * rank, 2), float(rank), requires_grad=True)
    x = DTensor.from_local(local, mesh, [Shard(0)])
    assert x.shape == (5, 2)
    assert x.to_local().data_ptr() == local.data_ptr()
    (x * torch.arange(5.0)[:, None]).sum().backward()
    assert local.grad[:, 0].tolist() == [[0], [1, 2, 3, 4]][rank]

    part = torch.ones(2, requires_grad=True)
    DTensor.from_local(part, mesh, [Partial("avg")]).sum().backward()
    assert_close(part.grad, torch.full((2,), 0.5))

    with pytest.raises(ValueError, match="do not make up one tensor"):
        DTensor.from_local(torch.ones(2, 2 + rank), mesh, [Shard(0)])
    with pytest.raises(ValueError, match=r"has shape \(3, 2\), got"):
        DTensor.from_local(local, mesh, [Shard(0)], shape=(6, 2))


def test_from_local_takes_shards_of_any_sizes(ranks):
    ranks.run(2, check_from_local)


def check_mesh():
    from torch.distributed.tensor import Shard as TorchShard, distribute_tensor, init_device_mesh

    rank = dist.get_rank()
    mesh = sw.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    assert (mesh.size(), mesh.size(0), mesh.get_local_rank("tp")) == (4, 2, rank % 2)
    assert mesh["dp"].mesh.tolist() == dist.get_process_group_ranks(mesh.get_group("dp"))
    assert mesh["tp"].mesh.tolist() == [[0, 1], [2, 3]][rank // 2]

    theirs = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
    x = sw.distribute_tensor(torch.ones(4), theirs["b"], [TorchShard(0)])
    y = sw.distribute_tensor(torch.ones(4), mesh["tp"], [Shard(0)])
    assert (x + y).tolist() == [2] * 4
    other = distribute_tensor(torch.ones(4), theirs["b"], [TorchShard(0)], src_data_rank=None)
    assert sw.is_dtensor(other)
    assert sw.to_local(other + 1).tolist() == [2, 2]

    with pytest.raises(ValueError, match="PyTorch's DTensor"):
        x + other
    with pytest.raises(ValueError, match="no dimension is named 'pp'"):
        mesh["pp"]
    with pytest.raises(ValueError, match="must multiply to 4"):
        sw.init_device_mesh("cpu", (3,))
    with pytest.raises(ValueError, match=r"needs 2 placement\(s\), got 1"):
        sw.distribute_tensor(torch.ones(4), mesh, [Shard(0)])
    with pytest.raises(ValueError, match="cannot shard dimension 1"):
        sw.distribute_tensor(torch.ones(4), mesh["tp"], [Shard(1)])


def test_meshes_ours_and_pytorchs(ranks):
    ranks.run(4, check_mesh)


def test_placements_are_values():
    assert pickle.loads(pickle.dumps(PLACEMENTS)) == PLACEMENTS
    assert len(set(PLACEMENTS)) == len(PLACEMENTS)
    assert repr(PLACEMENTS[:2] + PLACEMENTS[-1:]) == "[Replicate(), Shard(0), Partial('avg')]"
    with pytest.raises(ValueError, match="got 'mean'"):
        Partial("mean")
