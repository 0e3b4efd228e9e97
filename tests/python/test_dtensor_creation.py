"""Factories and random numbers."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from shardwise import Partial, Replicate, Shard, StridedShard

PLACEMENTS = [Replicate(), Shard(0), Shard(1), StridedShard(1, 2), Partial(), Partial("max")]


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if sw.DTensor in types:
            return NotImplemented
        result = op(*args, **(kwargs or {}))
        self.elements = max(self.elements, result.numel() if torch.is_tensor(result) else 0)
        return result


def check_factories():
    mesh = sw.init_device_mesh("cpu", (3,))
    for placement in PLACEMENTS:
        where = {"device_mesh": mesh, "placements": [placement]}
        for made, expected in [
            (sw.zeros(2, 5, **where), torch.zeros(2, 5)),
            (sw.ones((2, 5), dtype=torch.bfloat16, **where), torch.ones(2, 5).bfloat16()),
            (sw.full((2, 5), 7, **where), torch.full((2, 5), 7)),
        ]:
            assert made.placements == (placement,)
            assert_close(made.full_tensor(), expected)
    assert sw.randn(4, requires_grad=True).is_leaf
    assert sw.empty(4, 0).placements == (Replicate(),)
    with pytest.raises(ValueError, match=r"negative size, got \(2, -1\)"):
        sw.zeros(2, -1)

    for factory in [sw.empty, sw.zeros, sw.ones, sw.rand, sw.randn]:
        with LargestTensor() as largest:
            factory(300, 300, device_mesh=mesh, placements=[Shard(1)])
        assert largest.elements == 300 * 100


def test_factories_build_only_the_shard(ranks):
    ranks.run(3, check_factories)


DRAWS = {
    "normal": lambda x: torch.nn.init.normal_(x),
    "dropout": lambda x: F.dropout(x.fill_(1), 0.5),
    "fused dropout": lambda x: torch.native_dropout(x.fill_(1), 0.25, True)[0],
    "kaiming": lambda x: torch.nn.init.kaiming_uniform_(x),
    "truncated": lambda x: torch.nn.init.trunc_normal_(x, a=-1, b=1),
    "transposed": lambda x: x.t().uniform_(-2, 2),
    "slice": lambda x: x.zero_()[1:5, 3:].exponential_(),
    "row": lambda x: x.zero_()[4].cauchy_(),
    "like": lambda x: torch.rand_like(x) + torch.randn_like(x) + torch.randint_like(x, 3, 9),
    "others": lambda x: x.geometric_(0.3) + x.clone().log_normal_() + x.clone().random_(5),
    "by tensor": lambda x: torch.normal(torch.bernoulli(x.uniform_()), x),
    "own generator": lambda x: x.normal_(generator=torch.Generator().manual_seed(3)),
    "without a rule": lambda x: torch.poisson(x.fill_(4)),
}


def draw_everything(shape):
    mesh = sw.init_device_mesh("cpu", shape)
    drawn = []
    for index, placement in enumerate(PLACEMENTS):
        placements = [placement, PLACEMENTS[index % 3]][: mesh.ndim]
        sw.manual_seed(7)
        x = sw.empty(6, 10, device_mesh=mesh, placements=placements)
        drawn.append({name: draw(x).full_tensor().tolist() for name, draw in DRAWS.items()})
        assert drawn[-1] == drawn[0], placements
    return drawn[0]


def test_a_seed_gives_one_tensor_on_any_layout_and_rank_count(ranks):
    (alone,) = ranks.run(1, draw_everything, (1,))
    for shape in [(2,), (4,), (2, 2)]:
        size = torch.Size(shape).numel()
        assert ranks.run(size, draw_everything, shape) == [alone] * size


def check_distributions():
    x = sw.empty(400, 500, dtype=torch.double, placements=[Shard(1)])
    plain = torch.empty(x.shape, dtype=x.dtype)
    points = torch.tensor([0.05, 0.3, 0.5, 0.7, 0.95], dtype=x.dtype)
    for name, arguments in [
        ("uniform_", (-1, 3)),
        ("normal_", (2, 3)),
        ("log_normal_", (0, 0.5)),
        ("cauchy_", (1, 2)),
        ("exponential_", (2,)),
        ("geometric_", (0.2,)),
        ("bernoulli_", (0.4,)),
        ("random_", (-3, 4)),
    ]:
        ours = getattr(x, name)(*arguments).full_tensor()
        theirs = getattr(plain, name)(*arguments)
        for bound in theirs.quantile(points):
            assert abs((ours <= bound).double().mean() - (theirs <= bound).double().mean()) < 0.01

    first, second = (x.normal_().full_tensor().flatten() for _ in range(2))
    pairs = torch.stack([first, second, first.roll(1), first.roll(500)])
    assert (pairs.corrcoef() - torch.eye(4)).abs().max() < 0.01
    assert sw.rand(100_000, dtype=torch.bfloat16).max().item() < 1
    with pytest.raises(RuntimeError, match="std >= 0"):
        x.normal_(0, -1)


def test_draws_have_torchs_distributions_and_are_independent(ranks):
    ranks.run(2, check_distributions)


def check_replicas_and_recomputation():
    torch.manual_seed(dist.get_rank())
    x = sw.ones(5, 8, placements=[Shard(0)], requires_grad=True)
    dropped = checkpoint(F.dropout, x, use_reentrant=False)
    dropped.sum().backward()
    assert torch.equal(x.grad.full_tensor(), dropped.full_tensor())
    return sw.rand(4).to_local().tolist()


def test_draws_agree_across_differently_seeded_ranks_and_on_recomputation(ranks):
    first, second = ranks.run(2, check_replicas_and_recomputation)
    assert first == second
