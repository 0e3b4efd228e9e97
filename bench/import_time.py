"""Times `import shardwise` after `import torch`, in new processes. Exits with 1 if it is slow."""

import statistics
import subprocess
import sys

MOST_SECONDS = 0.2
ROUNDS = 9
SCRIPT = """
import time
start = time.perf_counter()
import torch
middle = time.perf_counter()
import shardwise
shardwise.DTensor
print(middle - start, time.perf_counter() - middle)
"""


def main() -> int:
    outputs = [subprocess.check_output([sys.executable, "-c", SCRIPT]) for _ in range(ROUNDS)]
    rounds = [map(float, output.split()) for output in outputs]
    torchs, ours = map(statistics.median, zip(*rounds, strict=True))
    verdict = "met" if ours < MOST_SECONDS else "MISSED"
    print(f"import torch {torchs:.2f} s; ours adds {ours:.3f} s (under {MOST_SECONDS}: {verdict})")
    return int(ours >= MOST_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
