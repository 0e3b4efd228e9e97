import os
import pickle
import signal
import subprocess
import sys
import threading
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
    "short send": (
        lambda rank: dist.recv(torch.ones(8), 0) if rank else dist.send(torch.ones(4), 1),
        "send(4 x float32, to rank 1, tag 0)",
        "recv(8 x float32, from rank 0, tag 0)",
    ),
    "splits": (
        lambda rank: dist.all_to_all_single(
            torch.ones(4), torch.ones(4), [2, 2], [2, 2] if rank else [1, 3]
        ),
        "sending [1, 3]",
        "expecting [2, 2]",
    ),
    "coalesced": (
        lambda rank: dist.group.WORLD.allreduce_coalesced([torch.ones(1)] * (2 + rank)).wait(),
        "one of 2 tensors",
        "one of 3 tensors",
    ),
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
@pytest.mark.parametrize("hosts", [2, "ab"])
def test_ranks_that_disagree_all_see_both_calls(ranks, hosts, case):
    ranks.run(hosts, disagree, case)


def fork_then_die():
    if os.fork() == 0:
        time.sleep(20)
        os._exit(0)
    os.kill(os.getpid(), signal.SIGKILL)


ENDS = {
    "killed": (lambda: os.kill(os.getpid(), signal.SIGKILL), "exited or was killed"),
    "exits": (lambda: os._exit(0), "exited or was killed"),
    "destroys its group": (dist.destroy_process_group, "left the process group"),
    "leaves a child behind": (fork_then_die, "exited or was killed"),
    "stopped": (lambda: os.kill(os.getpid(), signal.SIGSTOP), "within the timeout of 3 s"),
}


WAITS = {
    "collective": lambda: dist.all_reduce(torch.ones(1000)),
    "future": lambda: dist.barrier(async_op=True).wait(),
    "message": lambda: dist.send(torch.ones(1), 1),
    # Rank 2 waits for rank 0, and learns of rank 1 from that.
    "chain": lambda: dist.recv(torch.ones(1), 0 if dist.get_rank() else 1),
}


def lose_rank_one(how, wait):
    end, cause = ENDS[how]
    dist.barrier()
    if dist.get_rank() == 1:
        end()
        return
    with pytest.raises(sw.RankFailedError, match=f"rank 1 .*{cause}") as caught:
        WAITS[wait]()
    assert caught.value.ranks == pickle.loads(pickle.dumps(caught.value)).ranks == [1]
    with pytest.raises(sw.RankFailedError, match="rank 1"):
        dist.barrier()


@pytest.mark.parametrize("hosts", [3, "aab", "aba"])
@pytest.mark.parametrize("how", ENDS)
def test_every_survivor_names_the_lost_rank(ranks, hosts, how):
    ranks.run(
        hosts, lose_rank_one, how, "collective", victim=1, timeout=3 if how == "stopped" else 15
    )


@pytest.mark.parametrize("hosts", [3, "abc"])
@pytest.mark.parametrize(
    ("wait", "how"),
    [("future", "killed"), ("future", "stopped"), ("message", "stopped"), ("chain", "killed")],
)
def test_in_other_waits_too(ranks, hosts, wait, how):
    ranks.run(hosts, lose_rank_one, how, wait, victim=1, timeout=3 if how == "stopped" else 15)


def die_before_a_new_group():
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(0)
    with pytest.raises(sw.RankFailedError, match=r"rank 1 failed: exited.* in new_group"):
        dist.new_group()


@pytest.mark.parametrize("hosts", [3, "aba"])
def test_a_death_ends_the_making_of_a_group(ranks, hosts):
    ranks.run(hosts, die_before_a_new_group, victim=1)


def leave_with_an_unmet_call():
    if dist.get_rank() == 1:
        dist.barrier(async_op=True)
        dist.destroy_process_group()
        return
    with pytest.raises(sw.RankFailedError, match="rank 1 failed: left"):
        dist.recv(torch.ones(1), 1)


def test_a_call_in_flight_does_not_hide_a_teardown(ranks):
    ranks.run(2, leave_with_an_unmet_call)


def vanish_after(call):
    message = torch.full((2**22,), float(dist.get_rank()))
    calls = {
        "all_reduce": lambda: dist.all_reduce(message),
        "send": lambda: dist.send(message, 0) if dist.get_rank() else dist.recv(message, 1),
        "recv": lambda: dist.recv(message, 0) if dist.get_rank() else dist.send(message + 1, 1),
    }
    calls[call]()
    if dist.get_rank() == 1:
        os._exit(0)
    return message.sum().item()


@pytest.mark.parametrize("call", ["all_reduce", "send", "recv"])
def test_a_rank_on_another_host_may_vanish_once_its_call_returns(ranks, call):
    assert ranks.run("ab", vanish_after, call, victim=1)[0] == (0 if call == "recv" else 2**22)


def die_amid_traffic(sender, delay):
    def keep_busy():
        while True:  # In pieces that are larger than a socket's buffer.
            dist.broadcast(message, sender)

    message = torch.ones(2**24)
    dist.barrier()
    if dist.get_rank() == 1:
        threading.Timer(delay, ENDS["killed"][0]).start()
    with pytest.raises(sw.RankFailedError, match=r"rank 1 .*exited or was killed"):
        keep_busy()


@pytest.mark.parametrize("sender", [0, 1])
def test_a_death_amid_a_transfer_between_hosts_hangs_neither_the_call_nor_teardown(ranks, sender):
    for trial in range(10):
        ranks.run("ab", die_amid_traffic, sender, 0.05 + trial / 300, victim=1, timeout=15)


def behind_a_stuck_call():
    dist.barrier(async_op=True)
    dist.barrier()


def interrupt_rank_zero(wait):
    heap, side = sw.shmem.Heap(), dist.new_group()
    flag = heap.zeros(1, torch.int64)
    waits = WAITS | {"signal": lambda: heap.wait(flag, 1), "queue": behind_a_stuck_call}
    if dist.get_rank() == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            waits[wait]()
    dist.barrier(side)
    with pytest.raises(sw.Error, match="rank 0 was interrupted"):
        dist.recv(torch.ones(1), 1 - dist.get_rank(), tag=1)


@pytest.mark.parametrize("wait", ["collective", "future", "message", "signal", "queue"])
def test_ctrl_c_interrupts_a_wait(ranks, wait):
    ranks.run(2, interrupt_rank_zero, wait)


def destroy_in_a_handler():
    side = dist.new_group()
    if dist.get_rank() == 1:
        with pytest.raises(sw.RankFailedError):
            dist.barrier(side)
        return
    previous = signal.signal(signal.SIGUSR1, lambda *_: dist.destroy_process_group())
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    with pytest.raises(sw.Error, match="destroyed during a collective"):
        dist.barrier()
    signal.signal(signal.SIGUSR1, previous)


def test_a_signal_handler_may_destroy_the_group_that_it_interrupts(ranks):
    ranks.run(2, destroy_in_a_handler)


def fork_a_child_that_exits():
    total = torch.ones(1)
    dist.all_reduce(total, async_op=True).wait()
    if (child := os.fork()) == 0:
        try:
            with pytest.raises(sw.Error, match="a forked child cannot use"):
                dist.barrier()
            dist.destroy_process_group()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    if dist.get_rank() == 0:
        time.sleep(0.2)
    dist.all_reduce(total)
    return total.item()


@pytest.mark.parametrize("hosts", [2, "ab"])
def test_a_forked_child_does_not_disturb_the_group(ranks, hosts):
    assert ranks.run(hosts, fork_a_child_that_exits) == [4, 4]


IN_FLIGHT = """
import os, sys, torch, torch.distributed as dist, shardwise

def end_with_calls_in_flight(store, rank, host):
    os.environ["SHARDWISE_HOST_ID"] = host
    dist.init_process_group("shardwise", f"file://{store}", rank=rank, world_size=2)
    for _ in range(10):
        work = dist.all_reduce(torch.ones(1 << 14), async_op=True)
        work.get_future().then(lambda future: future.value())
    dist.isend(torch.ones(1 << 14), 1 - rank)
    dist.irecv(torch.ones(1 << 14), 1 - rank)
    sys.exit()

for run in range(24):
    for rank in range(2):
        if os.fork() == 0:  # Each finalises its interpreter, but need not import torch anew.
            end_with_calls_in_flight(f"{sys.argv[1]}/{run}", rank, "ab"[rank * (run % 4 == 0)])
    print(os.wait()[1], os.wait()[1])
"""


def test_a_script_may_end_with_calls_in_flight(tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", IN_FLIGHT, tmp_path], capture_output=True, text=True
    )
    assert (result.stdout, result.stderr) == ("0 0\n" * 24, "")
