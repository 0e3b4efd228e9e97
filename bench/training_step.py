"""Times a training step of the reference model beside PyTorch's own stack, and weighs its memory.

Exits with 1 if a target is missed. docs/performance.md has the method.
"""

import argparse
import contextlib
import multiprocessing
import os
import socket
import statistics
import sys
import time
from multiprocessing.connection import Connection, wait

import psutil
import torch
import torch.distributed as dist

from workloads import ALONE, ALONE_CACHED, CONTENDERS, DDP, FSDP2, GATHERED, OURS

RANKS = 2
WARM_UP_STEPS = 2
MEMORY_STEPS = 5
SAMPLING_SECONDS = 0.02

# The most that ours may take of each peer's, where there is a target.
TIME_LIMITS = {ALONE: 1.10, ALONE_CACHED: None, DDP: 1.0, FSDP2: 1 / 1.7, GATHERED: None}
MEMORY_LIMITS = {OURS: None, FSDP2: 0.8, DDP: None, GATHERED: None}


def serve(name: str, rank: int, port: int, connection: Connection) -> None:
    """Runs one step whenever it is told to, and answers with the seconds and the loss."""
    os.environ.update(
        MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK=str(rank), WORLD_SIZE=str(RANKS)
    )
    torch.set_num_threads(1)
    step = CONTENDERS[name]()
    while connection.recv():
        dist.barrier()
        start = time.perf_counter()
        loss = step()
        connection.send((time.perf_counter() - start, loss))
    dist.destroy_process_group()


class Job:
    """The ranks of one contender. They sleep between steps."""

    def __init__(self, name: str) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        context = multiprocessing.get_context("spawn")
        self._connections = []
        self._processes = []
        for rank in range(RANKS):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(name, rank, port, theirs), daemon=True)
            process.start()
            theirs.close()  # So that a crash there is an error here.
            self._connections.append(ours)
            self._processes.append(process)
        self.loss = 0.0
        self.peak_bytes = 0

    def step(self, weigh: bool = False) -> float:
        """The slower rank's seconds. Weighing the memory takes time from the ranks."""
        for connection in self._connections:
            connection.send(True)
        while weigh and len(wait(self._connections, timeout=0)) < RANKS:
            time.sleep(SAMPLING_SECONDS)
            pss = sum(psutil.Process(p.pid).memory_full_info().pss for p in self._processes)
            self.peak_bytes = max(self.peak_bytes, pss)
        seconds, losses = zip(*(c.recv() for c in self._connections), strict=True)
        self.loss = statistics.mean(losses)
        return float(max(seconds))

    def close(self) -> None:
        for connection in self._connections:
            connection.send(False)
        for process in self._processes:
            process.join()


def race(ours: Job, name: str, rounds: int) -> tuple[list[float], list[float]]:
    """Our seconds and a peer's. They take turns, so that the machine's moods hit both alike."""
    with contextlib.closing(Job(name)) as peer:
        seconds: dict[Job, list[float]] = {ours: [], peer: []}
        for turn in range(WARM_UP_STEPS + rounds):
            for job in (ours, peer) if turn % 2 else (peer, ours):
                seconds[job].append(job.step())
        return seconds[ours][WARM_UP_STEPS:], seconds[peer][WARM_UP_STEPS:]


def weigh(name: str) -> tuple[int, float]:
    """Peak bytes and last loss. One job at a time: PSS divides libraries among their users."""
    with contextlib.closing(Job(name)) as job:
        for step in range(MEMORY_STEPS):
            job.step(weigh=step > 0)
        return job.peak_bytes, job.loss


def verdict(ratio: float, limit: float | None) -> str:
    return (
        "" if limit is None else f"  (at most {limit:.2f}: {'met' if ratio <= limit else 'MISSED'})"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="timed steps beside each peer")
    rounds = parser.parse_args().rounds
    is_missed = False

    print(f"{'Seconds a step, median':36}{'peer':>6}{'ours':>7}{'ours / peer':>13}{'range':>15}")
    with contextlib.closing(Job(OURS)) as ours:
        for name, limit in TIME_LIMITS.items():
            our_seconds, their_seconds = race(ours, name, rounds)
            ratios = [a / b for a, b in zip(our_seconds, their_seconds, strict=True)]
            ratio = statistics.median(ratios)
            is_missed |= limit is not None and ratio > limit
            print(
                f"{name:36}{statistics.median(their_seconds):6.2f}"
                f"{statistics.median(our_seconds):7.2f}{ratio:13.2f}"
                f"{min(ratios):7.2f} to {max(ratios):.2f}{verdict(ratio, limit)}",
                flush=True,
            )

    print(f"\n{'Peak PSS over all ranks':36}{'GiB':>6}{'loss':>10}{'ours / peer':>13}")
    peaks = {}
    for name, limit in MEMORY_LIMITS.items():
        peaks[name], loss = weigh(name)
        ratio = peaks[OURS] / peaks[name]
        is_missed |= limit is not None and ratio > limit
        print(
            f"{name:36}{peaks[name] / 2**30:6.2f}{loss:10.4f}{ratio:13.2f}{verdict(ratio, limit)}",
            flush=True,
        )
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
