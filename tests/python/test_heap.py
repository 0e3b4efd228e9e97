import gc
import operator
import os
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import renamed
import shardwise as sw


def one_sided():
    rank, size = dist.get_rank(), dist.get_world_size()
    before, after = (rank - 1) % size, (rank + 1) % size
    heap = sw.shmem.Heap()
    table, flags = heap.zeros((5, 3)), heap.zeros(2, torch.int32)
    heap.put(table[1:, 2], torch.full((4,), rank + 1.0), after)
    heap.signal(flags[0], 7, after)
    assert heap.wait(flags[0], 7) == 7
    assert table.sum(0).tolist() == [0, 0, 4 * (before + 1)]

    for other in range(size):
        heap.signal(flags[1], rank + 1, other, op="add")
    heap.wait(flags[1], size * (size + 1) // 2)
    heap.get(fetched := torch.empty(3), table[4], after)
    assert fetched.tolist() == [0, 0, rank + 1]
    heap.barrier()
    heap.peer(table.T, after)[0, 1] = -1
    heap.barrier()
    assert table[1, 0] == -1


@pytest.mark.parametrize("size", [1, 2, 5])
def test_put_get_peer_and_signals(ranks, size):
    ranks.run(size, one_sided)


def comparisons():
    heap = sw.shmem.Heap()
    flag = heap.empty((), torch.int64).fill_(-3)
    for cmp in ["eq", "ne", "lt", "le", "gt", "ge"]:
        for value in [-4, -3, 2**40]:
            if getattr(operator, cmp)(-3, value):
                assert heap.wait(flag, value, cmp, timeout=0) == -3
            else:
                with pytest.raises(sw.Error, match=rf"flag {cmp} {value}\), with the flag at -3"):
                    heap.wait(flag, value, cmp, timeout=0.01)
    heap.barrier()


def test_every_comparison_and_a_timeout_that_the_group_survives(ranks):
    ranks.run(2, comparisons)


def growth():
    heap = sw.shmem.Heap()
    first = heap.empty(1000).fill_(dist.get_rank())
    address = first.data_ptr()
    others = [heap.empty(count, torch.uint8).fill_(9) for count in [0, 2**20, 3, 2**25 + 1]]
    assert first.data_ptr() == address
    assert heap.peer(first, 1).eq(1).all()
    grown = heap.stats()
    assert (grown["allocations"], grown["allocated_bytes"]) == (5, 4004 + 2**20 + 2**25)
    assert grown["segments"] > 1

    for _ in range(3):
        heap.free(others.pop())
        others.append(heap.empty(2**25 + 1, torch.uint8))
    assert heap.stats() == grown


def test_it_grows_around_live_tensors_and_reuses_freed_ones(ranks):
    ranks.run(2, growth)


def collectives_on_symmetric_tensors(is_symmetric):
    rank, count = dist.get_rank(), 3 * 100_001
    heap = sw.shmem.Heap()
    mine, other = heap.empty(count), heap.empty(count)
    if not is_symmetric[rank]:
        mine, other = mine.clone(), other.clone()
    parts = torch.randn(3, count)
    total = parts[0] + parts[1] + parts[2]
    mine.copy_(parts[rank])
    renamed.reduce_scatter_single(other[: count // 3], mine)
    assert torch.equal(other[: count // 3], total.chunk(3)[rank])
    dist.all_to_all_single(other, mine)
    assert torch.equal(other, parts.view(3, 3, -1)[:, rank].flatten())
    dist.broadcast(other.copy_(mine), 1)
    assert torch.equal(other, parts[1])
    dist.all_reduce(mine)
    assert torch.equal(mine, total)


@pytest.mark.parametrize("is_symmetric", [[True] * 3, [True, False, True]])
def test_collectives_give_the_same_bits_on_them(ranks, is_symmetric):
    ranks.run(3, collectives_on_symmetric_tensors, is_symmetric)


def mistakes():
    rank = dist.get_rank()
    heap = sw.shmem.Heap()
    kept, freed, flag = heap.zeros(4), heap.empty(4), heap.zeros(1, torch.int32)
    heap.free(freed)
    reused = heap.empty(4)
    assert reused.data_ptr() == freed.data_ptr()
    before = heap.stats()
    refused = {
        "already been freed": lambda: heap.free(freed),
        "on rank 1, this tensor of shape .4. is not from": lambda: heap.free(
            [kept, torch.ones(4)][rank]
        ),
        "not from this heap": lambda: heap.peer(sw.shmem.Heap().empty(4), 0),
        "a view of 8 of its 16 bytes": lambda: heap.free(kept[:2]),
        "on rank 0, a shape cannot have a negative size": lambda: heap.empty(rank - 1),
        "from 0 to 1, got rank 2": lambda: heap.put(kept, kept, 2),
        "from 0 to 1, got rank -1": lambda: heap.peer(kept, -1),
        r"one shape and dtype, got \[4\] float and \[1\] float": lambda: heap.put(
            kept, kept[:1], 0
        ),
        "a flag is one int32 or int64": lambda: heap.signal(kept[0], 1, 0),
        "does not fit a flag of int32": lambda: heap.signal(flag, 2**31, 0),
        "op must be one of 'set', 'add', got 'or'": lambda: heap.signal(flag, 1, 0, op="or"),
        "cmp must be one of 'eq', .* got '=='": lambda: heap.wait(flag, 0, "=="),
        "on the shardwise backend": lambda: sw.shmem.Heap(dist.new_group(backend="gloo")),
    }
    for message, call in refused.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(sw.CollectiveMismatchError, match=r"\[4\], float\).*\n.*\[5\], float\)"):
        heap.empty(4 + rank)
    with pytest.raises(sw.CollectiveMismatchError, match=r"allocation 0.*\n.*allocation 3"):
        heap.free([kept, reused][rank])
    other = sw.shmem.Heap()
    with pytest.raises(sw.CollectiveMismatchError, match="on heap"):
        [heap, other][rank].empty(4)
    if rank == 1:
        other.close()
    with pytest.raises(ValueError, match="on rank 1, this heap is closed"):
        other.empty(4)
    for shape in [(2**42,), (2**40, 2**40)]:
        with pytest.raises(sw.Error, match=r"cannot have .* TiB of shared memory .* is free"):
            heap.empty(shape)
    assert heap.stats() == before
    heap.free(kept)


def test_mistakes_raise_on_every_rank_and_lose_nothing(ranks):
    ranks.run(2, mistakes)


def across_hosts():
    with pytest.raises(ValueError, match="spans 2; make a group for each host"):
        sw.shmem.Heap()
    heap = sw.shmem.Heap([dist.new_group([0, 2]), dist.new_group([1, 3])][dist.get_rank() % 2])
    mine = heap.empty(1).fill_(dist.get_rank())
    heap.barrier()
    return heap.peer(mine, 1).item()


def test_each_host_has_its_own(ranks):
    assert ranks.run("abab", across_hosts) == [2, 3, 2, 3]


def mapped_segments():
    gc.collect()
    return Path("/proc/self/maps").read_text().count("memfd:shardwise")


def outlive():
    before = mapped_segments()
    group = dist.new_group()
    heap = sw.shmem.Heap(group)
    mine = heap.empty(2**20).fill_(dist.get_rank() + 1)
    theirs = heap.peer(mine, 1 - dist.get_rank())
    heap.barrier()
    dist.destroy_process_group(group)
    with pytest.raises(sw.Error, match="closed"):
        heap.empty(1)
    del heap, group
    assert mapped_segments() == before + 1
    assert (mine + theirs).eq(3).all()
    del mine, theirs
    assert mapped_segments() == before


def test_a_tensor_outlives_its_heap_and_then_the_memory_goes(ranks):
    ranks.run(2, outlive)


def wait_for_the_dead():
    heap = sw.shmem.Heap()
    flag = heap.zeros(1, torch.int64)
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(sw.RankFailedError) as caught:
        heap.wait(flag, 1)
    assert caught.value.ranks == [1]


def test_a_death_ends_a_wait_for_a_signal(ranks):
    ranks.run(3, wait_for_the_dead, victim=1)
