import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close

import shardwise as sw
from shardwise import collectives

RANKS = 3
REDUCTIONS = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin}
SPLITS = [[1, 0, 2], [3, 0, 0], [1, 1, 1]]  # The rows that each rank sends to each.


def splits(rank):
    return [row[rank] for row in SPLITS], SPLITS[rank]


def sent_rows(inputs, rank):
    return torch.cat([x.split(row)[rank] for x, row in zip(inputs, SPLITS, strict=True)])


# The call on one rank's input, and its serial twin on all inputs.
CASES = {
    "all_gather": (
        lambda x, rank: collectives.all_gather(x, -1, None),
        lambda inputs, rank: torch.cat(list(inputs), -1),
    ),
    "all_to_all": (
        lambda x, rank: collectives.all_to_all(x, 0, 1, None),
        lambda inputs, rank: torch.cat([x.chunk(RANKS)[rank] for x in inputs], 1),
    ),
    "all_to_all_single": (
        lambda x, rank: collectives.all_to_all_single(x, *splits(rank)),
        sent_rows,
    ),
    "all_to_all_single_async": (
        lambda x, rank: collectives.all_to_all_single_async(x, *splits(rank)).wait(),
        sent_rows,
    ),
}
for op, reduce in REDUCTIONS.items():
    CASES[f"all_reduce {op}"] = (
        lambda x, rank, op=op: collectives.all_reduce(x, None, op),
        lambda inputs, rank, reduce=reduce: reduce(inputs, 0),
    )
    CASES[f"reduce_scatter {op}"] = (
        lambda x, rank, op=op: collectives.reduce_scatter(x.T, 1, None, op),
        lambda inputs, rank, reduce=reduce: reduce(inputs, 0).T.chunk(RANKS, 1)[rank],
    )


def compare_with_serial(name):
    ours, serial = CASES[name]
    rank = dist.get_rank()
    inputs = torch.randint(3, (RANKS, 3, 2)).double().requires_grad_()  # With ties.
    mine = inputs[rank].detach().clone().requires_grad_()
    output = ours(mine, rank)
    assert_close(output, serial(inputs, rank))
    assert torch.equal(mine, inputs[rank])
    output.mul_(rank + 1).sin().sum().backward()
    sum((serial(inputs, r) * (r + 1)).sin().sum() for r in range(RANKS)).backward()
    assert_close(mine.grad, inputs.grad[rank])


class Own(torch.autograd.Function):
    """This rank's entry of a tensor that all ranks have. Its adjoint is `Everyones`."""

    @staticmethod
    def forward(ctx, whole):
        return whole[dist.get_rank()].clone()

    @staticmethod
    def backward(ctx, gradient):
        return Everyones.apply(gradient)


class Everyones(torch.autograd.Function):
    @staticmethod
    def forward(ctx, part):
        return torch.stack(sw.lifecycle.exchange(part.detach().clone()))

    @staticmethod
    def backward(ctx, gradient):
        return Own.apply(gradient)


def check_gradients(name):
    def whole_job(inputs):
        """One function of all ranks' inputs, which every rank checks in step with the others."""
        output = CASES[name][0](Own.apply(inputs).sin(), dist.get_rank()).square().flatten()
        return Everyones.apply(torch.nn.functional.pad(output, (0, 18 - len(output))))

    inputs = torch.randn(RANKS, 3, 2, dtype=torch.double, requires_grad=True)
    assert gradcheck(whole_job, inputs, fast_mode=True)
    assert gradgradcheck(whole_job, inputs, fast_mode=True)


@pytest.mark.parametrize("backend", ["shardwise", "gloo"])
@pytest.mark.parametrize("check", [compare_with_serial, check_gradients])
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(ranks, backend, check, name):
    ranks.run(RANKS, check, name, backend=backend)


def average_halves():
    large = torch.full((2,), 40000, dtype=torch.half)
    assert torch.equal(collectives.all_reduce(large, None, "avg"), large)
    assert torch.equal(collectives.reduce_scatter(large, 0, None, "avg"), large[:1])


@pytest.mark.parametrize("backend", ["shardwise", "gloo"])
def test_an_average_of_halves_does_not_overflow(ranks, backend):
    ranks.run(2, average_halves, backend=backend)


def bad_arguments():
    x = torch.ones(3, 2)
    mesh = sw.init_device_mesh("cpu", (2,))
    refused = {
        "got 'prod'": lambda: collectives.all_reduce(x, mesh, "prod"),
        "has no dimension 2": lambda: collectives.all_gather(x, 2, mesh),
        "does not divide among 2 ranks": lambda: collectives.reduce_scatter(x, 0, mesh),
        "avg is not defined for Long": lambda: collectives.all_reduce(x.long(), mesh, "avg"),
        "do not add up to the rows": lambda: collectives.all_to_all_single(x, [1, 1], [1, 1], mesh),
    }
    for message, call in refused.items():
        with pytest.raises(ValueError, match=message):
            call()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        collectives.all_reduce(forward_ad.make_dual(x, x), mesh)
    with pytest.raises(TypeError, match="to_local"):
        collectives.all_reduce(sw.distribute_tensor(x, mesh, [sw.Replicate()]), mesh)
    with pytest.raises(sw.CollectiveMismatchError, match=r"\[3, 2\].*\n.*\[2, 3\]"):
        collectives.all_gather(x.T if dist.get_rank() else x, 0, mesh)


def test_bad_arguments(ranks):
    ranks.run(2, bad_arguments)
