import random
import resource

import psutil
import pytest
import torch

import shardwise as sw


def check_blocks_stay_apart():
    sw.fully_shard(torch.nn.Linear(1, 1))
    draw = random.Random(0)
    live = {}
    for mark in range(300):
        if live and draw.random() < 0.45:
            old = draw.choice(list(live))
            assert (live.pop(old) == old).all()
        live[mark] = torch.full(
            (draw.randrange(1 << draw.randrange(12, 25)),), mark, dtype=torch.int16
        )
    assert all((tensor == mark).all() for mark, tensor in live.items())
    with pytest.raises(RuntimeError, match="allocate"):
        torch.empty(1 << 50)


def test_tensors_never_overlap_and_too_large_a_one_raises(ranks):
    ranks.run(1, check_blocks_stay_apart)


def faults_for_a_second_large_tensor():
    sw.fully_shard(torch.nn.Linear(1, 1))
    torch.ones(1 << 25)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    torch.ones(1 << 25)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


def test_freed_memory_is_used_again(ranks):
    assert ranks.run(1, faults_for_a_second_large_tensor)[0] < 1000  # Of 32,768 pages.


def growth_past_holes():
    sw.fully_shard(torch.nn.Linear(1, 1))
    sw.accelerator.empty_cache()
    before = psutil.Process().memory_info().rss
    blocks = [torch.ones(16 << 20, dtype=torch.uint8) for _ in range(16)]
    del blocks[::2]
    blocks.append(torch.ones(128 << 20, dtype=torch.uint8))
    return (psutil.Process().memory_info().rss - before) >> 20


def test_holes_that_are_too_small_are_given_back(ranks):
    assert 200 < ranks.run(1, growth_past_holes)[0] < 320  # MiB, of which 256 are in use.


def check_the_top_is_used_last():
    sw.fully_shard(torch.nn.Linear(1, 1))
    hole, kept, top = (torch.empty(size << 20, dtype=torch.uint8) for size in (900, 900, 600))
    del hole, top
    assert torch.empty(500 << 20, dtype=torch.uint8).data_ptr() < kept.data_ptr()


def test_a_hole_is_filled_before_a_top_that_fits_better(ranks):
    ranks.run(1, check_the_top_is_used_last)
