"""Processes that run test functions as the ranks of a fresh process group."""

import contextlib
import itertools
import multiprocessing
import os
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

# Ranks are forked from a server that has imported these, so a new one costs milliseconds.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["shardwise", "torch._dynamo", "shardwise._train.run", "models", "pytest"]
)

DIED = "died"


def _serve(connection, prepare):
    torch.set_num_threads(1)
    while True:
        try:
            function, args, port, prefix, rank, size, backend, timeout, host = connection.recv()
        except EOFError:
            return
        os.environ["SHARDWISE_HOST_ID"] = host
        try:
            prepare(rank)
            store = dist.PrefixStore(prefix, dist.TCPStore("127.0.0.1", port))
            dist.init_process_group(
                backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout)
            )
            torch.manual_seed(0)
            reply = True, function(*args)
        except BaseException:
            reply = False, traceback.format_exc()
        if reply[0] and dist.is_initialized():  # After a failure, NCCL would wait for the others.
            dist.destroy_process_group()
        connection.send(reply)


class _Worker:
    def __init__(self, prepare):
        self.connection, theirs = CONTEXT.Pipe()
        self.process = CONTEXT.Process(target=_serve, args=(theirs, prepare), daemon=True)
        self.process.start()
        theirs.close()

    def kill(self):
        self.process.kill()
        self.process.join()
        self.connection.close()


class RankPool:
    def __init__(self, prepare=int):
        """Each process calls `prepare(rank)` before it joins a group."""
        self._prepare = prepare
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self._runs = itertools.count()
        self._workers = []

    def run(self, hosts, function, *args, backend="shardwise", timeout=60, victim=None, limit=240):
        """Returns each rank's result of `function(*args)`.

        `hosts` is a number of ranks, or a letter for the host of each, such as "aab".
        `timeout` is the group's, and `limit` the whole call's. A `victim` is a rank that is meant
        to die or freeze: it is not waited for, and its result is `DIED`.
        """
        hosts = "a" * hosts if isinstance(hosts, int) else hosts
        size = len(hosts)
        self._workers += [_Worker(self._prepare) for _ in range(size - len(self._workers))]
        workers = self._workers[:size]
        prefix = f"run{next(self._runs)}"
        for rank, worker in enumerate(workers):
            worker.connection.send(
                (
                    function,
                    args,
                    self._store.port,
                    prefix,
                    rank,
                    size,
                    backend,
                    timeout,
                    hosts[rank],
                )
            )

        replies = {} if victim is None else {victim: (True, DIED)}
        deadline = time.monotonic() + limit
        while len(replies) < size and time.monotonic() < deadline:
            waiting = {w.connection: rank for rank, w in enumerate(workers) if rank not in replies}
            for connection in wait(list(waiting), timeout=1):
                replies[waiting[connection]] = False, "the process died"
                with contextlib.suppress(EOFError, ConnectionError):
                    replies[waiting[connection]] = connection.recv()

        ordered = [replies.get(rank, (False, f"no reply in {limit} s")) for rank in range(size)]
        failures = [f"--- rank {rank}\n{text}" for rank, (ok, text) in enumerate(ordered) if not ok]
        if failures or victim is not None:
            self.close()
        assert not failures, "\n".join(failures)
        return [result for _, result in ordered]

    def close(self):
        while self._workers:
            self._workers.pop().kill()
