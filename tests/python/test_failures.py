import os
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

import shardwise as sw

DISAGREEMENTS = {
    "count": (lambda rank: dist.all_reduce(torch.ones(4 + 4 * rank)), "4 x float32", "8 x float32"),
    "empty": (lambda rank: dist.all_reduce(torch.ones(10**6 * rank)), "(0 x", "(1000000 x"),
    "dtype": (
        lambda rank: dist.all_reduce(torch.ones(4, dtype=[torch.float32, torch.int32][rank])),
        "float32",
        "int32",
    ),
    "op": (
        lambda rank: dist.all_reduce(torch.ones(4), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank]),
        "SUM",
        "MAX",
    ),
    "kind": (
        lambda rank: dist.barrier() if rank else dist.all_reduce(torch.ones(4)),
        "all_reduce",
        "barrier",
    ),
    "root": (lambda rank: dist.broadcast(torch.ones(4), rank), "from rank 0", "from rank 1"),
    "asynchronous": (
        lambda rank: dist.all_reduce(torch.ones(1 + rank), async_op=True).wait(),
        "1 x",
        "2 x",
    ),
}


def disagree(case):
    call, first, second = DISAGREEMENTS[case]
    with pytest.raises(sw.CollectiveMismatchError) as caught:
        call(dist.get_rank())
    lines = str(caught.value).splitlines()
    assert lines[1].startswith("  rank 0:")
    assert first in lines[1]
    assert lines[2].startswith("  rank 1:")
    assert second in lines[2]
    with pytest.raises(sw.CollectiveMismatchError):
        dist.barrier()


@pytest.mark.parametrize("case", DISAGREEMENTS)
def test_ranks_that_disagree_all_see_both_calls(ranks, case):
    ranks.run(2, disagree, case)


def fork_then_die():
    if os.fork() == 0:
        time.sleep(5)
        os._exit(0)
    os.kill(os.getpid(), signal.SIGKILL)


ENDS = {
    "killed": (lambda: os.kill(os.getpid(), signal.SIGKILL), "exited or was killed"),
    "exits": (lambda: os._exit(0), "exited or was killed"),
    "destroys its group": (dist.destroy_process_group, "left the process group"),
    "leaves a child behind": (fork_then_die, "exited or was killed"),
    "stopped": (lambda: os.kill(os.getpid(), signal.SIGSTOP), "within the timeout of 3 s"),
}


def lose_rank_one(how):
    end, cause = ENDS[how]
    dist.barrier()
    if dist.get_rank() == 1:
        end()
        return
    with pytest.raises(sw.RankFailedError, match=f"rank 1 .*{cause}") as caught:
        dist.all_reduce(torch.ones(1000))
    assert caught.value.ranks == [1]
    with pytest.raises(sw.RankFailedError, match="rank 1"):
        dist.barrier()


@pytest.mark.parametrize("how", ENDS)
def test_every_survivor_names_the_lost_rank(ranks, how):
    ranks.run(3, lose_rank_one, how, victim=1, timeout=3 if how == "stopped" else 60)


def fork_a_child_that_exits():
    if (child := os.fork()) == 0:
        dist.destroy_process_group()
        os._exit(0)
    os.waitpid(child, 0)
    if dist.get_rank() == 0:
        time.sleep(0.2)
    total = torch.ones(1)
    dist.all_reduce(total)
    return total.item()


def test_a_forked_child_does_not_disturb_the_group(ranks):
    assert ranks.run(2, fork_a_child_that_exits) == [2, 2]


def test_a_script_may_end_with_calls_in_flight(tmp_path):
    script = f"""
import sys, torch, torch.distributed as dist, shardwise
dist.init_process_group("shardwise", "file://{tmp_path}/store", rank=int(sys.argv[1]), world_size=2)
for _ in range(50):
    dist.all_reduce(torch.ones(1 << 20), async_op=True)
"""
    processes = [subprocess.Popen([sys.executable, "-c", script, str(rank)]) for rank in range(2)]
    assert [process.wait(120) for process in processes] == [0, 0]
