"""Contenders as sleeping processes that take turns."""

import multiprocessing
import os
import socket
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait

import psutil
import torch
import torch.distributed as dist

SAMPLING_SECONDS = 0.02

Step = Callable[[], float]  # Returns a number by which to compare results, such as the loss.
Contender = Callable[[], Step]  # Starts the process group too.


def _serve(contender: Contender, rank: int, ranks: int, port: int, connection: Connection) -> None:
    """Runs one step whenever it is told to, and answers with the seconds and the result."""
    os.environ.update(
        MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK=str(rank), WORLD_SIZE=str(ranks)
    )
    torch.set_num_threads(1)
    step = contender()
    connection.send(None)
    while connection.recv():
        dist.barrier()
        start = time.perf_counter()
        result = step()
        connection.send((time.perf_counter() - start, result))
    dist.destroy_process_group()


class Job:
    """The ranks of one contender, with one thread each."""

    def __init__(self, contender: Contender, ranks: int = 2) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        context = multiprocessing.get_context("spawn")
        self._connections = []
        self._processes = []
        for rank in range(ranks):
            ours, theirs = context.Pipe()
            arguments = (contender, rank, ranks, port, theirs)
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()  # So that a crash there is an error here.
            self._connections.append(ours)
            self._processes.append(process)
        for connection in self._connections:
            connection.recv()
        self.result = 0.0
        self.peak_bytes = 0

    def step(self, weigh: bool = False) -> float:
        """The slowest rank's seconds. Weighing the memory takes time from the ranks."""
        for connection in self._connections:
            connection.send(True)
        while weigh and len(wait(self._connections, timeout=0)) < len(self._connections):
            time.sleep(SAMPLING_SECONDS)
            pss = sum(psutil.Process(p.pid).memory_full_info().pss for p in self._processes)
            self.peak_bytes = max(self.peak_bytes, pss)
        seconds, results = zip(*(c.recv() for c in self._connections), strict=True)
        self.result = statistics.mean(results)
        return float(max(seconds))

    def close(self) -> None:
        for connection in self._connections:
            connection.send(False)
        for process in self._processes:
            process.join()


def race(ours: Job, peer: Job, warm_up: int, rounds: int) -> tuple[list[float], list[float]]:
    """Our seconds and a peer's. They take turns, so that the machine's moods hit both alike."""
    seconds: dict[Job, list[float]] = {ours: [], peer: []}
    for turn in range(warm_up + rounds):
        for job in (ours, peer) if turn % 2 else (peer, ours):
            seconds[job].append(job.step())
    return seconds[ours][warm_up:], seconds[peer][warm_up:]
