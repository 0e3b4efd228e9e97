"""Times a training step of the reference model beside PyTorch's own stack, and weighs its memory.

Exits with 1 if a target is missed. docs/performance.md has the method.
"""

import argparse
import contextlib
import statistics
import sys

from jobs import Job, race
from workloads import ALONE, ALONE_CACHED, CONTENDERS, DDP, FSDP2, GATHERED, OURS

WARM_UP_STEPS = 2
MEMORY_STEPS = 5

# The most that ours may take of each peer's, where there is a target.
TIME_LIMITS = {ALONE: 1.10, ALONE_CACHED: None, DDP: 1.0, FSDP2: 1 / 1.7, GATHERED: None}
MEMORY_LIMITS = {OURS: None, FSDP2: 0.8, DDP: None, GATHERED: None}


def weigh(name: str) -> tuple[int, float]:
    """Peak bytes and last loss. One job at a time: PSS divides libraries among their users."""
    with contextlib.closing(Job(CONTENDERS[name])) as job:
        for step in range(MEMORY_STEPS):
            job.step(weigh=step > 0)
        return job.peak_bytes, job.result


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
    with contextlib.closing(Job(CONTENDERS[OURS])) as ours:
        for name, limit in TIME_LIMITS.items():
            with contextlib.closing(Job(CONTENDERS[name])) as peer:
                our_seconds, their_seconds = race(ours, peer, WARM_UP_STEPS, rounds)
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
