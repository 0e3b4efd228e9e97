import gc
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed import destroy_process_group

import shardwise as sw
from models import Stack, sharded_twin
from shardwise import lifecycle

on_both_backends = pytest.mark.parametrize("backend", ["shardwise", "gloo"])


def exchange_and_call():
    rank = dist.get_rank()
    assert lifecycle.exchange({"x": "y" * 999 * rank}) == [{"x": "y" * 999 * r} for r in range(4)]
    odd = dist.new_group([1, 3])
    assert rank % 2 == 0 or lifecycle.exchange(rank, odd) == [1, 3]
    with pytest.raises(sw.Error, match=r"pickling .*\n  rank 2: TypeError: cannot pickle"):
        lifecycle.exchange(threading.Lock() if rank == 2 else None)
    assert lifecycle.collective_call(lambda: rank, stage="counting") == rank

    with pytest.raises(sw.Error) as caught:
        lifecycle.collective_call(lambda: [1][rank % 2] / rank, stage="loading")
    assert (caught.value.__cause__ is None) == (rank == 2)
    return str(caught.value)


@on_both_backends
def test_exchange_and_collective_call(ranks, backend):
    assert set(ranks.run(4, exchange_and_call, backend=backend)) == {
        "loading failed on 3 rank(s):\n"
        "  rank 0: ZeroDivisionError: division by zero\n"
        "  rank 1 and rank 3: IndexError: list index out of range"
    }


def test_a_process_with_no_group_is_a_job_of_one():
    assert lifecycle.exchange(3) == [3]
    with pytest.raises(sw.Error, match="rank 0: KeyError"):
        lifecycle.collective_call(lambda: {}[0])


def order_of_callbacks():
    first, second = dist.new_group(), dist.new_group()
    calls = []
    lifecycle.register(lambda: calls.append(("world", lifecycle.exchange(dist.get_rank(), second))))
    lifecycle.register(lambda: calls.append("first"), first)
    lifecycle.register(lambda: calls.append("second"), second)
    lifecycle.register(lambda: calls.append("removed")).remove()
    destroy_process_group(first)
    assert calls == ["first"]
    dist.barrier()
    destroy_process_group()
    return calls


@on_both_backends
def test_callbacks_run_once_while_their_groups_work(ranks, backend):
    results = ranks.run(2, order_of_callbacks, backend=backend)
    assert results == [["first", "second", ("world", [0, 1])]] * 2


def fail_once():
    group = dist.new_group()
    calls = []

    def flaky():
        calls.append("flaky")
        if len(calls) == 2:
            time.sleep(0.3 * dist.get_rank())  # Rank 0 is in its next collective by then.
            raise OSError("disk full")

    for callback in [lambda: calls.append("oldest"), flaky, lambda: calls.append("newest")]:
        lifecycle.register(callback)
    with pytest.raises(OSError, match="disk full"):
        dist.destroy_process_group()
    assert lifecycle.exchange(1, group) == lifecycle.exchange(1) == [1, 1]
    dist.destroy_process_group()
    return calls


@on_both_backends
def test_a_failed_callback_and_its_groups_survive_for_a_retry(ranks, backend):
    assert ranks.run(2, fail_once, backend=backend)[0] == ["newest", "flaky", "flaky", "oldest"]


def leave_early(callback_communicates, folder):
    group = dist.new_group()

    def linger():
        if callback_communicates:
            with pytest.raises(sw.CollectiveMismatchError, match="in a release callback"):
                dist.barrier(group)
        while not (folder / "noticed").exists():
            time.sleep(0.01)

    if dist.get_rank() == 1:
        lifecycle.register(linger)
        dist.destroy_process_group()
        return
    with pytest.raises(sw.RankFailedError, match="rank 1 failed: left"):
        dist.barrier(group)
    (folder / "noticed").touch()


@pytest.mark.parametrize("hosts", [2, "ab"])
@pytest.mark.parametrize("callback_communicates", [False, True])
def test_a_rank_counts_as_gone_from_before_its_callbacks(
    ranks, hosts, callback_communicates, tmp_path
):
    ranks.run(hosts, leave_early, callback_communicates, tmp_path)


def abort():
    calls = []
    lifecycle.register(lambda: calls.append(1))
    lifecycle.register(lambda: 1 / 0)
    dist.distributed_c10d._abort_process_group()
    return calls, dist.is_initialized()


def test_aborting_runs_them_too(ranks):
    assert ranks.run(2, abort) == [([1], False)] * 2


def many_lives(folder):
    rank, process = dist.get_rank(), psutil.Process()
    footprints = []
    for life in range(4):
        dist.destroy_process_group()
        dist.init_process_group("shardwise", f"file://{folder}/{life}", rank=rank, world_size=3)
        model = sharded_twin(Stack(), mesh=sw.init_device_mesh("cpu", (3,)))
        model(torch.ones(5)).sum().backward()
        dist.all_reduce(torch.ones(1), async_op=True)
        operations = [dist.isend(torch.ones(1), (rank + 1) % 3), dist.irecv(torch.ones(1))]
        assert all(operation.wait() for operation in operations)
        del operations
        gc.collect()
        footprints.append((process.num_fds(), process.num_threads()))
        dist.barrier()  # A rank that has gone on would have closed its connections.
    dist.destroy_process_group()
    assert footprints[-1] == footprints[1], footprints
    assert model.stem.weight.to_local().isfinite().all()
    with pytest.raises(sw.Error, match="destroyed"):
        model(torch.ones(5))


@pytest.mark.parametrize("hosts", [3, "aab"])
def test_a_new_group_starts_clean_and_nothing_piles_up(ranks, hosts, tmp_path):
    ranks.run(hosts, many_lives, tmp_path)


EXITING = """
import atexit, os, sys, torch.distributed as dist, shardwise as sw
dist.init_process_group(sys.argv[1], store=dist.HashStore(), rank=0, world_size=1)
sw.lifecycle.register(lambda: print("released", sw.lifecycle.exchange(1)))
sw.lifecycle.register(lambda: 1 / 0)
atexit.register(lambda pid=os.getpid(): pid == os.getpid() and print("device closed"))
if sys.argv[1] == "shardwise":
    os.wait() if os.fork() else sys.exit()
"""


@on_both_backends
def test_at_exit_they_run_before_later_handlers_and_failures_are_logged(backend):
    result = subprocess.run(
        [sys.executable, "-c", EXITING, backend], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (0, "released [1]\ndevice closed\n")
    assert result.stderr.count("ZeroDivisionError") == 1
