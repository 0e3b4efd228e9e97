import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import shardwise as sw


def ring(reads_directly):
    os.environ["SHARDWISE_DIRECT_READS"] = reads_directly
    try:
        group = dist.new_group()
    finally:
        del os.environ["SHARDWISE_DIRECT_READS"]
    rank, size = dist.get_rank(), dist.get_world_size()
    before, after = (rank - 1) % size, (rank + 1) % size
    for count in [0, 1, 4097, 1_500_001]:
        received = torch.zeros(count, 2)
        operations = [
            dist.P2POp(dist.isend, torch.arange(count) + float(rank), after, group),
            dist.P2POp(dist.irecv, received[:, 1], before, group),
        ]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        assert torch.equal(received[:, 1], torch.arange(count) + float(before))
        assert not received[:, 0].any()


@pytest.mark.parametrize(("hosts", "reads_directly"), [(1, "1"), (3, "1"), (3, "0"), ("aab", "1")])
def test_batched_messages_round_a_ring(ranks, hosts, reads_directly):
    ranks.run(hosts, ring, reads_directly)


def out_of_order():
    if dist.get_rank() == 0:
        works = [dist.isend(torch.tensor([i]), 1, tag=i % 3) for i in range(60)]
        return all(work.wait() for work in works)
    received = []
    for tag in [2] * 20 + [0] * 20 + [1] * 20:
        dist.recv(number := torch.tensor([-1]), 0, tag=tag)
        received.append(number.item())
    return received


@pytest.mark.parametrize("hosts", [2, "ab"])
def test_tags_choose_and_order_holds_within_one(ranks, hosts):
    expected = [*range(2, 60, 3), *range(0, 60, 3), *range(1, 60, 3)]
    assert ranks.run(hosts, out_of_order) == [True, expected]


def from_anyone():
    rank = dist.get_rank()
    if rank > 0:
        time.sleep(0.3 * (rank == 3))  # The others have left by then.
        return dist.send(torch.full((10_000,), rank), 0)
    number = torch.empty(10_000, dtype=torch.long)
    pairs = sorted((dist.recv(number), number[-1].item()) for _ in range(3))
    with pytest.raises(sw.RankFailedError, match="rank 1, rank 2 and rank 3 failed: left"):
        dist.recv(number)
    return pairs


@pytest.mark.parametrize("hosts", [4, "abab"])
def test_any_source_waits_while_anyone_is_left(ranks, hosts):
    assert ranks.run(hosts, from_anyone)[0] == [(1, 1), (2, 2), (3, 3)]


def across_a_collective():
    message = torch.full((100_000,), float(dist.get_rank()))
    if dist.get_rank() == 1:
        dist.send(message, 0)
        dist.barrier()
        return None
    work = dist.irecv(message, 1)
    dist.barrier()
    return work.get_future().then(lambda future: future.value()[0].sum().item()).wait()


@pytest.mark.parametrize("hosts", [2, "ab"])
def test_a_message_moves_while_its_receiver_is_in_a_collective(ranks, hosts):
    assert ranks.run(hosts, across_a_collective)[0] == 100_000


def wait_twice():
    number = torch.tensor([float(dist.get_rank())])
    side = dist.new_group()
    if dist.get_rank() == 1:
        dist.barrier(side)
        dist.send(number, 0)
        dist.all_reduce(number.clone())
        return None
    works = [dist.irecv(number, 1), dist.all_reduce(number.clone(), async_op=True)]
    for work in works:
        with pytest.raises(sw.RankFailedError, match=r"rank 1 failed: .* of 0\.02 s"):
            work.wait(timedelta(milliseconds=20))
        assert not work.is_completed()
    dist.barrier(side)
    return all(work.wait() for work in works) and number.item()


def test_a_wait_with_a_timeout_can_be_tried_again(ranks):
    assert ranks.run(2, wait_twice)[0] == 1
