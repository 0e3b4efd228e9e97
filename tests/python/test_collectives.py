import copy
import functools
import os
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import shardwise as sw
from models import Stack, backward_both, relative_error, square_loss

# Around the size of one round, and of several outboxes with a remainder.
COUNTS = [0, 1, 3, 4097, 300_001]


def values(rank, count, dtype=torch.float32):
    generator = torch.Generator().manual_seed(rank)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(count, generator=generator, dtype=dtype)
    return torch.randint(0, 2 if dtype == torch.bool else 100, (count,), generator=generator).to(
        dtype
    )


def everyones(count, dtype=torch.float32):
    return [values(rank, count, dtype) for rank in range(dist.get_world_size())]


def check_every_collective():
    rank, size = dist.get_rank(), dist.get_world_size()
    for count in COUNTS:
        parts = everyones(count)
        summed = parts[rank].clone()
        dist.all_reduce(summed)
        assert torch.equal(summed, functools.reduce(torch.add, parts))

        gathered = torch.empty(size * count)
        dist.all_gather_single(gathered, parts[rank])
        assert torch.equal(gathered, torch.cat(parts))

        wholes = everyones(size * count)
        scattered = torch.empty(count)
        dist.reduce_scatter_single(scattered, wholes[rank])
        assert torch.equal(scattered, functools.reduce(torch.add, wholes).view(size, count)[rank])

        shared = parts[rank].clone()
        dist.broadcast(shared, size - 1)
        assert torch.equal(shared, parts[-1])
        dist.barrier()


@pytest.mark.parametrize("size", [1, 2, 3, 4, 7])
def test_collectives_give_the_bits_of_a_serial_sum(ranks, size):
    ranks.run(size, check_every_collective)


def check_ops_and_dtypes():
    arithmetic = {
        ReduceOp.SUM: torch.add,
        ReduceOp.PRODUCT: torch.mul,
        ReduceOp.MIN: torch.minimum,
        ReduceOp.MAX: torch.maximum,
    }
    bitwise = {
        ReduceOp.BAND: torch.bitwise_and,
        ReduceOp.BOR: torch.bitwise_or,
        ReduceOp.BXOR: torch.bitwise_xor,
    }
    integers = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
    for dtype in [*integers, torch.float16, torch.bfloat16, torch.float32, torch.float64]:
        parts = everyones(9001, dtype)
        wide = [
            part.float() if dtype in (torch.float16, torch.bfloat16) else part for part in parts
        ]
        expected = {op: functools.reduce(combine, wide) for op, combine in arithmetic.items()}
        if dtype in integers:
            expected |= {op: functools.reduce(combine, wide) for op, combine in bitwise.items()}
        else:
            expected[ReduceOp.AVG] = expected[ReduceOp.SUM] / torch.tensor([3.0]).expand(9001)
        for op, result in expected.items():
            mine = parts[dist.get_rank()].clone()
            dist.all_reduce(mine, op)
            assert torch.equal(mine, result.to(dtype)), (dtype, op)

    parts = everyones(5, torch.complex64)
    mine = parts[dist.get_rank()].clone()
    dist.all_reduce(mine)
    assert torch.equal(mine, functools.reduce(torch.add, parts))


def test_every_op_and_dtype_with_halves_accumulated_in_fp32(ranks):
    ranks.run(3, check_ops_and_dtypes)


def check_uneven_lists():
    rank = dist.get_rank()
    counts = [200_000, 0, 5]
    gathered = [torch.empty(count) for count in counts]
    dist.all_gather(gathered, values(rank, counts[rank]))
    assert all(torch.equal(part, values(r, counts[r])) for r, part in enumerate(gathered))

    mine = torch.empty(counts[rank])
    dist.reduce_scatter(mine, [values(rank, count) for count in counts])
    assert torch.equal(mine, functools.reduce(torch.add, everyones(counts[rank])))

    objects = [None] * 3
    dist.all_gather_object(objects, "x" * rank)
    assert objects == ["", "x", "xx"]


def test_lists_of_uneven_tensors(ranks):
    ranks.run(3, check_uneven_lists)


def check_column():
    b = torch.arange(12.0).view(4, 3) * (dist.get_rank() + 1)
    expected = b.clone()
    expected[:, 0] = torch.arange(0.0, 12, 3) * 3
    dist.all_reduce(b[:, 0])
    assert torch.equal(b, expected)


def test_reducing_a_column_leaves_the_rest_alone(ranks):
    ranks.run(2, check_column)


def check_asynchronous():
    tensors = [torch.full((100_000,), float(i)) for i in range(6)]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors[:5]]
    doubled = works[4].get_future().then(lambda future: future.value()[0] * 2)
    dist.all_reduce(tensors[5])
    assert all(work.wait() for work in works)
    assert [tensor[-1].item() for tensor in tensors] == [0, 2, 4, 6, 8, 10]
    assert doubled.wait()[0] == 16


def test_asynchronous_and_synchronous_calls_keep_their_order(ranks):
    ranks.run(2, check_asynchronous)


def check_subgroups():
    rank = dist.get_rank()
    group = [dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2]
    total = torch.tensor([rank])
    dist.all_reduce(total, group=group)
    assert total == [2, 4][rank % 2]
    with pytest.raises(sw.CollectiveMismatchError, match=f"rank {rank % 2 + 2}: all_reduce"):
        dist.all_reduce(torch.ones(rank + 1), group=group)
    dist.barrier()


def test_subgroups_are_independent_and_name_ranks_of_the_job(ranks):
    ranks.run(4, check_subgroups)


def check_ddp():
    reference = Stack()
    model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(reference))
    backward_both(reference, model, square_loss)
    for p, q in zip(model.parameters(), reference.parameters(), strict=True):
        assert relative_error(p.grad, q.grad) < 1e-5


def test_stock_ddp_runs_on_it(ranks):
    ranks.run(2, check_ddp)


def check_bad_arguments():
    with pytest.raises(ValueError, match="AVG is not defined for int64"):
        dist.all_reduce(torch.ones(2, dtype=torch.long), ReduceOp.AVG)
    with pytest.raises(ValueError, match="needs 6, but it has 5"):
        dist.all_gather_single(torch.empty(5), torch.ones(3))
    with pytest.raises(TypeError, match="one dtype"):
        dist.reduce_scatter_single(torch.empty(2), torch.ones(4).double())
    survivor = torch.ones(1)
    dist.all_reduce(survivor)
    assert survivor == 2


def test_a_bad_argument_leaves_the_group_usable(ranks):
    ranks.run(2, check_bad_arguments)


def cpu_seconds_while_waiting():
    dist.barrier()
    start = time.process_time()
    for _ in range(20):
        if dist.get_rank() == 0:
            time.sleep(0.05)
        dist.barrier()
    return time.process_time() - start


def test_waiting_ranks_sleep(ranks):
    # Three spinning ranks would burn most of a second each.
    assert max(ranks.run(4, cpu_seconds_while_waiting)) < 0.2


def check_two_hosts():
    os.environ["SHARDWISE_HOST_ID"] = f"host{dist.get_rank()}"
    try:
        with pytest.raises(sw.Error, match=r"host of rank 1 is not that of rank 0.*gloo"):
            dist.new_group()
    finally:
        del os.environ["SHARDWISE_HOST_ID"]


def test_a_group_across_hosts_is_refused(ranks):
    ranks.run(2, check_two_hosts)
