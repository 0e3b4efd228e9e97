"""Moving DTensors within and between meshes."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import shardwise as sw
from shardwise import Partial, Replicate, Shard, StridedShard

PLACEMENTS = [Replicate(), Shard(0), Shard(1), StridedShard(0, 2), Partial()]


def check_collectives():
    mesh = sw.init_device_mesh("cpu", (2, 2))
    whole = torch.randn(8, 8)
    for source, target, expected in [
        ([Shard(0), Replicate()], [Shard(1), Replicate()], ["all_to_all"]),
        ([Partial(), Shard(1)], [Shard(0), Shard(1)], ["reduce_scatter"]),
        ([Replicate(), Replicate()], [Shard(0), Shard(1)], []),
        ([Shard(0), Shard(1)], [Shard(1), Shard(0)], ["all_to_all"] * 2),
        ([Partial(), Partial()], [Replicate(), Shard(0)], ["reduce_scatter", "all_reduce"]),
        ([Shard(0), Shard(0)], [Shard(0), Replicate()], ["all_gather"]),
    ]:
        x = sw.distribute_tensor(whole, mesh, source)
        events = []
        with sw.debug.CollectiveTracer(events.append):
            y = x.redistribute(mesh, target)
        assert [event.name for event in events] == expected, (source, target)
        assert all(out.numel() < whole.numel() for event in events for out in event.outputs)
        assert torch.equal(y.full_tensor(), whole)


def test_redistribution_takes_the_cheapest_collectives(ranks):
    ranks.run(4, check_collectives)


def check_other_meshes():
    grid = sw.init_device_mesh("cpu", (2, 3), mesh_dim_names=("dp", "tp"))
    flat = grid.flatten()
    assert (flat.shape, flat.mesh_dim_names) == ((6,), ("dp_tp",))
    meshes = [grid, flat, sw.init_device_mesh("cpu", (3, 2))]
    pairs = [*itertools.permutations(meshes, 2), (grid["dp"], grid["tp"]), (grid, grid["tp"])]
    whole = torch.arange(35.0).view(5, 7).requires_grad_()
    weights = whole.detach().flip(0)
    for start, end in pairs:
        sources, targets = (itertools.product(PLACEMENTS, repeat=m.ndim) for m in (start, end))
        for source, target in list(itertools.product(sources, targets))[::7]:
            x = sw.distribute_tensor(whole, start, source)
            y = x.redistribute(end, target)
            assert (y.device_mesh, y.placements) == (end, target)
            assert torch.equal(y.full_tensor(), whole), (start, source, end, target)
            (y * weights).sum().backward()
            assert x.grad.device_mesh == start
            assert torch.equal(x.grad.full_tensor(), weights)

    pair = sw.init_device_mesh("cpu", (3, 2), mesh_dim_names=("a", "b"))["b"]
    x = sw.distribute_tensor(whole, grid["tp"], [Shard(0)])
    with pytest.raises(ValueError, match="must have the same ranks"):
        x.redistribute(pair, [Shard(0)])
    with pytest.raises(ValueError, match="different meshes"):
        x + sw.distribute_tensor(whole, pair, [Shard(0)])


def test_redistribution_between_meshes(ranks):
    ranks.run(6, check_other_meshes)


def check_sub_mesh_operands():
    mesh = sw.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    x, weight = torch.randn(5, 3, requires_grad=True), torch.randn(7, 3, requires_grad=True)
    expected = (x @ weight.t()).tanh()
    expected.sum().backward()

    rows = sw.distribute_tensor(x, mesh["dp"], [Shard(0)])
    columns = sw.distribute_tensor(weight, mesh["tp"], [Shard(0)])
    y = (rows @ columns.t()).tanh()
    assert (y.device_mesh, y.placements) == (mesh, (Shard(0), Shard(1)))
    assert_close(y.full_tensor(), expected)
    y.sum().backward()
    for ours, plain in [(rows, x), (columns, weight)]:
        assert ours.grad.device_mesh == ours.device_mesh
        assert_close(ours.grad.full_tensor(), plain.grad)

    with torch.no_grad():
        assert rows.add_(columns[:5]) is rows
    assert rows.device_mesh == mesh["dp"]
    assert_close(rows.full_tensor(), x + weight[:5])


def test_operands_on_slices_of_one_mesh_meet_on_it(ranks):
    ranks.run(4, check_sub_mesh_operands)


def check_conversion():
    from torch.distributed.tensor import DTensor as TorchDTensor

    whole = torch.randn(5, 6, requires_grad=True)
    for shape, placements in [
        ((4,), [Shard(0)]),
        ((2, 2), [Partial(), Shard(1)]),
        ((2, 2), [StridedShard(1, 2), Shard(1)]),
    ]:
        x = sw.distribute_tensor(whole, sw.init_device_mesh("cpu", shape), placements)
        theirs = sw.to_torch(x)
        back = sw.from_torch(theirs)
        assert type(theirs) is TorchDTensor
        assert back.placements == x.placements
        assert len({one.to_local().data_ptr() for one in (x, theirs, back)}) == 1
        assert torch.equal(theirs.full_tensor(), whole)
        sw.from_torch(theirs * 3).square().sum().backward()
        assert_close(x.grad.full_tensor(), 18 * whole)
    assert torch.equal(sw.to_torch(x[:, 1:]).full_tensor(), whole[:, 1:])
    with pytest.raises(TypeError, match="takes PyTorch's DTensor, got a DTensor"):
        sw.from_torch(x)


def test_conversion_to_and_from_pytorchs_dtensor_copies_nothing(ranks):
    ranks.run(4, check_conversion)


def check_replicas():
    mesh = sw.init_device_mesh("cpu", (3,))
    x = sw.ones(4, device_mesh=mesh, placements=[Shard(0)])
    own = torch.full((4,), float(dist.get_rank() == 2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDWISE_CHECK", "1")
        assert (x * torch.full((4,), 2.0) + 1).tolist() == [3] * 4
        with pytest.raises(sw.Error, match=r"`other` of aten::mul.*on rank 2 it differs"):
            x * own
        with pytest.raises(sw.Error, match="from_local"):
            sw.DTensor.from_local(own, mesh, [Replicate()])
    assert x.sum().item() == 4


def test_the_check_catches_a_plain_tensor_that_differs(ranks):
    ranks.run(3, check_replicas)
