import functools
import re
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.testing import assert_close

import renamed
import shardwise as sw

# Around the size of one round, and of several pieces with a remainder.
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


def check_every_collective(hosts):
    def total(parts):
        """In rank order on each host, and then in the order of the hosts."""
        on_each = [
            [part for part, its in zip(parts, hosts, strict=True) if its == host]
            for host in dict.fromkeys(hosts)
        ]
        return functools.reduce(torch.add, [functools.reduce(torch.add, p) for p in on_each])

    rank, size = dist.get_rank(), dist.get_world_size()
    for count in COUNTS:
        parts = everyones(count)
        summed = parts[rank].clone()
        dist.all_reduce(summed)
        assert torch.equal(summed, total(parts))

        gathered = torch.empty(size * count)
        renamed.all_gather_single(gathered, parts[rank])
        assert torch.equal(gathered, torch.cat(parts))

        wholes = everyones(size * count)
        scattered = torch.empty(count)
        renamed.reduce_scatter_single(scattered, wholes[rank])
        assert torch.equal(scattered, total(wholes).view(size, count)[rank])

        shared = parts[rank].clone()
        dist.broadcast(shared, size - 1)
        assert torch.equal(shared, parts[-1])

        root = size // 2
        reduced = parts[rank].clone()
        dist.reduce(reduced, root)
        assert torch.equal(reduced, summed if rank == root else parts[rank])

        at_root = [torch.empty(count) for _ in parts] if rank == root else None
        dist.gather(parts[rank], at_root, root)
        if hasattr(dist, "gather_single"):
            dist.gather_single(parts[rank], gathered.zero_() if rank == root else None, root)
        assert rank != root or torch.equal(torch.cat(at_root), torch.cat(parts))
        assert rank != root or torch.equal(gathered, torch.cat(parts))

        dist.scatter(scattered, at_root, root)
        assert torch.equal(scattered, parts[rank])

        dist.all_to_all_single(gathered, wholes[rank])
        assert torch.equal(gathered, torch.cat([w.view(size, count)[rank] for w in wholes]))
        dist.barrier()
        dist.group.WORLD.monitored_barrier(timedelta(minutes=1))


@pytest.mark.parametrize("hosts", [1, 2, 3, 4, 7, "ab", "aab", "abcab"])
def test_collectives_give_the_bits_of_a_serial_sum(ranks, hosts):
    ranks.run(hosts, check_every_collective, "a" * hosts if isinstance(hosts, int) else hosts)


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


FLOAT8 = [torch.float8_e5m2, torch.float8_e4m3fn, torch.float8_e5m2fnuz, torch.float8_e4m3fnuz]


def check_rarer_dtypes():
    rank = dist.get_rank()
    codes = torch.arange(256, dtype=torch.uint8)
    for dtype in FLOAT8:
        pairs = [
            grid.contiguous().view(dtype) for grid in torch.meshgrid(codes, codes, indexing="ij")
        ]
        for op, combine in {ReduceOp.SUM: torch.add, ReduceOp.PRODUCT: torch.mul}.items():
            mine = pairs[rank].clone()
            dist.all_reduce(mine, op)
            exact = combine(pairs[0].float(), pairs[1].float())
            # It has no infinity, and only newer versions of torch saturate it themselves.
            expected = (exact.clamp(-448, 448) if dtype == torch.float8_e4m3fn else exact).to(dtype)
            assert_close(mine.float(), expected.float(), rtol=0, atol=0, equal_nan=True)

    for dtype in [torch.uint16, torch.uint32, torch.uint64]:
        mine = torch.tensor([torch.iinfo(dtype).max if rank else 1], dtype=dtype)
        dist.all_reduce(mine, ReduceOp.MAX)
        assert mine.item() == torch.iinfo(dtype).max

    opaque = torch.tensor([rank + 7], dtype=torch.uint8).view(torch.float8_e8m0fnu)
    dist.broadcast(opaque, 1)
    assert opaque.view(torch.uint8) == 8

    halves = dist._make_nccl_premul_sum(0.5)
    mine, part = torch.tensor([2.0, 4.0]) * (rank + 1), torch.empty(1)
    renamed.reduce_scatter_single(part, mine, halves)
    dist.reduce(mine, 0, halves)
    assert (part.item(), mine.tolist()) == [(3, [3, 6]), (6, [4, 8])][rank]

    sparse = torch.tensor([[0.0, 0], [1, 2], [rank, 0]]).to_sparse(1)
    dist.all_reduce(sparse)
    assert sparse.to_dense().tolist() == [[0, 0], [2, 4], [1, 0]]


def test_float8_unsigned_premultiplied_and_sparse(ranks):
    ranks.run(2, check_rarer_dtypes)


def check_uneven_lists():
    rank = dist.get_rank()
    counts = [200_000, 0, 5]
    gathered = [torch.empty(count) for count in counts]
    dist.all_gather(gathered, values(rank, counts[rank]))
    assert all(torch.equal(part, values(r, counts[r])) for r, part in enumerate(gathered))

    mine = torch.empty(counts[rank])
    dist.reduce_scatter(mine, [values(rank, count) for count in counts])
    assert_close(mine, functools.reduce(torch.add, everyones(counts[rank])))

    def rows(source, destination):
        return values(3 * source + destination, 2 * counts[(source + destination) % 3]).view(-1, 2)

    sent, expected = [rows(rank, r) for r in range(3)], [rows(r, rank) for r in range(3)]
    received = [torch.empty_like(part) for part in expected]
    dist.all_to_all(received, sent)
    assert_close(received, expected, rtol=0, atol=0)
    whole = torch.empty(sum(counts), 2)
    dist.all_to_all_single(whole, torch.cat(sent), [*map(len, expected)], [*map(len, sent)])
    assert torch.equal(whole, torch.cat(expected))


def check_objects():
    rank = dist.get_rank()
    objects = [None] * 3
    dist.all_gather_object(objects, "x" * rank)
    assert objects == ["", "x", "xx"]
    dist.gather_object({rank}, objects if rank == 1 else None, dst=1)
    mine = [None]
    dist.scatter_object_list(mine, objects, src=1)
    assert mine == [{rank}]
    dist.broadcast_object_list(mine, src=2)
    if rank == 0:
        dist.send_object_list([mine], dst=2)
    if rank == 2:
        assert dist.recv_object_list(mine, src=0) == 0
    assert mine == ([[{2}]] if rank == 2 else [{2}])


def check_coalesced():
    rank, world = dist.get_rank(), dist.group.WORLD
    tensors = [torch.full((3,), rank + 1.0), torch.full((6,), rank + 1)]
    wholes = [tensor.new_empty(3 * len(tensor)) for tensor in tensors]
    parts = [tensor.new_empty(len(tensor) // 3) for tensor in tensors]
    with dist._coalescing_manager():
        for whole, tensor in zip(wholes, tensors, strict=True):
            renamed.all_gather_single(whole, tensor)
    with dist._coalescing_manager(async_ops=True) as manager:
        for part, tensor in zip(parts, tensors, strict=True):
            renamed.reduce_scatter_single(part, tensor)
    manager.wait()
    lists = [[torch.empty(1), torch.empty(2)] for _ in range(3)]
    world.allgather_coalesced(lists, [torch.ones(1) * rank, torch.ones(2) * -rank]).wait()
    with dist._coalescing_manager():
        for tensor in tensors:
            dist.all_reduce(tensor)
    assert wholes[1].tolist() == [1] * 6 + [2] * 6 + [3] * 6
    assert [part.tolist() for part in parts] == [[6], [6, 6]]
    assert [part.tolist() for part in lists[2]] == [[2], [-2, -2]]
    assert [tensor.tolist() for tensor in tensors] == [[6] * 3, [6] * 6]


@pytest.mark.parametrize("hosts", [3, "aba"])
@pytest.mark.parametrize("check", [check_uneven_lists, check_objects, check_coalesced])
def test_other_forms(ranks, hosts, check):
    ranks.run(hosts, check)


def peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def check_over_two_gibibytes():
    rank = dist.get_rank()
    huge = torch.full((2**31 + 7,), rank + 1, dtype=torch.uint8)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = peak_bytes()
    dist.all_reduce(huge)
    assert huge.min() == huge.max() == 3
    huge[-1] = 9 * rank
    dist.send(huge, 0) if rank == 1 else dist.recv(huge, 1)
    assert huge[-2:].tolist() == [3, 9]
    assert peak_bytes() - before < 2**28


@pytest.mark.parametrize("hosts", [2, "ab"])
def test_tensors_over_two_gibibytes_take_little_staging(ranks, hosts):
    ranks.run(hosts, check_over_two_gibibytes)


def check_column():
    b = torch.arange(12.0).view(4, 3) * (dist.get_rank() + 1)
    expected = b.clone()
    expected[:, 0] = torch.arange(0.0, 12, 3) * 3
    dist.all_reduce(b[:, 0])
    assert torch.equal(b, expected)

    wide = torch.zeros(2, 4)
    dist.all_to_all_single(wide[:, ::2], torch.arange(4.0).view(2, 2).T + 10 * dist.get_rank())
    assert (
        wide.tolist()
        == [[[0, 0, 2, 0], [10, 0, 12, 0]], [[1, 0, 3, 0], [11, 0, 13, 0]]][dist.get_rank()]
    )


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

    for _ in range(300):
        work = dist.all_reduce(tensors[0][:1], async_op=True)
        future = work.get_future()
        work.wait()
        assert future.done()

    time.sleep(0.2 * dist.get_rank())  # Rank 0 adds its callback while both calls are queued.
    first, second = (dist.barrier(async_op=True) for _ in range(2))
    assert first.get_future().then(lambda _: second.wait() and first.wait()).wait()


@pytest.mark.parametrize("hosts", [2, "ab"])
def test_asynchronous_and_synchronous_calls_keep_their_order(ranks, hosts):
    ranks.run(hosts, check_asynchronous)


def check_subgroups():
    rank = dist.get_rank()
    group = [dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2]
    total = torch.tensor([rank])
    dist.all_reduce(total, group=group)
    assert total == [2, 4][rank % 2]
    with pytest.raises(sw.CollectiveMismatchError, match=f"rank {rank % 2 + 2}: all_reduce"):
        dist.all_reduce(torch.ones(rank + 1), group=group)
    dist.barrier()


@pytest.mark.parametrize("hosts", [4, "aaab"])
def test_subgroups_are_independent_and_name_ranks_of_the_job(ranks, hosts):
    ranks.run(hosts, check_subgroups)


def check_bad_arguments():
    with pytest.raises(ValueError, match="AVG is not defined for int64"):
        dist.all_reduce(torch.ones(2, dtype=torch.long), ReduceOp.AVG)
    with pytest.raises(ValueError, match="needs 6, but it has 5"):
        renamed.all_gather_single(torch.empty(5), torch.ones(3))
    with pytest.raises(TypeError, match="one dtype"):
        renamed.reduce_scatter_single(torch.empty(2), torch.ones(4).double())
    with pytest.raises(
        ValueError, match=r"2 counts that add up to the tensor's 4 rows, got \[1, 2\]"
    ):
        dist.all_to_all_single(torch.empty(4), torch.ones(4), [2, 2], [1, 2])
    with pytest.raises(ValueError, match="expanded tensor"):
        dist.all_reduce(torch.ones(1).expand(3))
    with pytest.raises(ValueError, match="from 0 to 1, got rank 2"):
        dist.isend(torch.ones(1), group_dst=2)
    with pytest.raises(ValueError, match=r"rows of a tensor of shape \[3, 2\] do not divide"):
        dist.all_to_all_single(torch.empty(3, 2), torch.ones(3, 2))
    if dist.get_rank() == 1:
        with pytest.raises(ValueError, match="needs 4, but it has 3"):
            renamed.all_gather_single(torch.empty(3), torch.ones(2), async_op=True)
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
