"""Watches `shardwise train` through a long run, and at ten times the data and the parameters.

Exits with 1 if a target is missed. docs/performance.md has the method.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import psutil
import transformers

from jobs import verdict

RANKS = 2
STEPS = 2000
WARM_UP_STEPS = 200
SAMPLING_SECONDS = 0.05
TEXTS = [text for topic in topics.values() for text in topic.split("\n\n")]

# The most that a rank may gain after warm-up.
GROWTH_LIMITS = {"mebibytes": 2.0, "descriptors": 0.0, "threads": 0.0}
# The most that ten times as much may cost. Timings have a fifth more, for noise.
TIME_LIMIT, MEMORY_LIMIT, FLAT_LIMIT = 12.0, 10.0, 1.1


class Usage(NamedTuple):
    mebibytes: float  # Resident.
    descriptors: int
    threads: int

    @classmethod
    def of(cls, rank: psutil.Process) -> "Usage":
        return cls(rank.memory_info().rss / 2**20, rank.num_fds(), rank.num_threads())


class Sample(NamedTuple):
    seconds: float
    step: int  # The last that is done.
    ranks: list[Usage]

    @property
    def mebibytes(self) -> float:
        return sum(rank.mebibytes for rank in self.ranks)


class Log:
    """Follows what a run prints."""

    def __init__(self, lines: Iterable[str]) -> None:
        self.step = 0
        self.is_working = False  # Imports and exits would hide what grows.
        self._reader = threading.Thread(target=self._read, args=(lines,), daemon=True)
        self._reader.start()

    def _read(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.is_working = not line.startswith("saved")
            if line.startswith("step "):
                self.step = int(line.split()[1].partition("/")[0])


def write_project(folder: Path, width: int, layers: int, megabytes: float) -> None:
    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator(
        TEXTS, 512, show_progress=False
    )
    config = transformers.LlamaConfig.from_dict(
        {
            "vocab_size": len(tokenizer),
            "hidden_size": width,
            "intermediate_size": 3 * width,
            "num_hidden_layers": layers,
            "num_attention_heads": 4,
        }
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    (folder / "eval.txt").write_text("\n\n".join(TEXTS[:4]))
    with (folder / "train.jsonl").open("w") as file:
        texts = itertools.cycle(TEXTS)
        while file.tell() < megabytes * 1e6:
            file.write(json.dumps({"text": next(texts)}) + "\n")


def watch(steps: int, width: int = 32, layers: int = 2, megabytes: float = 0.1) -> list[Sample]:
    """Samples a run from its first line of output, when it starts to tokenise, to its export."""
    recipe = {
        "model": {"name": "base", "dtype": "float32"},
        "data": {"path": "train.jsonl", "eval_path": "eval.txt", "seq_len": 32},
        "train": {"steps": steps, "global_batch": 4, "eval_every": 20},
        "checkpoint": {"every": 20},
        "output": "out",
    }
    samples = []
    with tempfile.TemporaryDirectory() as folder:
        write_project(Path(folder), width, layers, megabytes)
        Path(folder, "recipe.yaml").write_text(json.dumps(recipe))
        with subprocess.Popen(
            [sys.executable, "-m", "shardwise", "train", "recipe.yaml", f"--nproc={RANKS}"],
            cwd=folder,
            env=os.environ | {"XDG_CACHE_HOME": folder, "CUDA_VISIBLE_DEVICES": ""},
            stdout=subprocess.PIPE,
            text=True,
        ) as launcher:
            log = Log(launcher.stdout or ())
            while launcher.poll() is None and not log.is_working:
                time.sleep(SAMPLING_SECONDS)
            with contextlib.suppress(psutil.Error):  # The exit code tells why a rank has gone.
                children = psutil.Process(launcher.pid).children()
                ranks = sorted(children, key=lambda child: child.create_time())[-RANKS:]
                while launcher.poll() is None and log.is_working:
                    samples.append(Sample(time.monotonic(), log.step, list(map(Usage.of, ranks))))
                    time.sleep(SAMPLING_SECONDS)
            if launcher.wait() != 0:
                sys.exit(f"shardwise train exited with {launcher.returncode}")
    return samples


def seconds_of(samples: list[Sample]) -> float:
    return samples[-1].seconds - samples[0].seconds


def peak_of(samples: list[Sample]) -> float:
    return max(sample.mebibytes for sample in samples)


def compare(name: str, small: float, large: float, limit: float) -> bool:
    ratio = large / small
    print(f"{name:44}{small:9.1f}{large:9.1f}{ratio:7.2f} times{verdict(ratio, limit)}", flush=True)
    return ratio <= limit


def is_flat(samples: list[Sample]) -> bool:
    """By medians, since a checkpoint has a thread, files and a copy while it is written."""
    windows = [range(start, start + 200) for start in (WARM_UP_STEPS, STEPS - 200)]
    is_met = True
    for rank, (name, limit) in itertools.product(range(RANKS), GROWTH_LIMITS.items()):
        early, late = (
            statistics.median(getattr(s.ranks[rank], name) for s in samples if s.step in window)
            for window in windows
        )
        is_met &= late - early <= limit
        print(
            f"{f'rank {rank}, {name} after warm-up and at the end':44}{early:9.1f}{late:9.1f}"
            f"{late - early:+7.2f}      {verdict(late - early, limit)}"
        )
    return is_met


def more_steps() -> list[bool]:
    samples = watch(STEPS)
    short, long = ([s for s in samples if 0 < s.step < last] for last in (STEPS // 10, STEPS))
    name = f"{STEPS // 10} and {STEPS} steps"
    return [
        is_flat(samples),
        compare(f"{name}, seconds", seconds_of(short), seconds_of(long), TIME_LIMIT),
        compare(f"{name}, peak MiB", peak_of(short), peak_of(long), FLAT_LIMIT),
    ]


def more_data() -> list[bool]:
    small, large = (watch(5, megabytes=size) for size in (2, 20))
    return [
        compare("2 and 20 MB of text, seconds", seconds_of(small), seconds_of(large), TIME_LIMIT),
        compare("2 and 20 MB of text, peak MiB", peak_of(small), peak_of(large), FLAT_LIMIT),
    ]


def more_parameters() -> list[bool]:
    runs = [watch(10, width=512, layers=layers) for layers in (2, 21)]
    small, large = (peak_of(samples) - samples[0].mebibytes for samples in runs)
    name = "7M and 72M parameters"
    return [
        compare(f"{name}, seconds", seconds_of(runs[0]), seconds_of(runs[1]), TIME_LIMIT),
        compare(f"{name}, MiB gained", small, large, MEMORY_LIMIT),
    ]


PARTS = {"steps": more_steps, "data": more_data, "parameters": more_parameters}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, help="what to multiply; by default each in turn")
    only = parser.parse_args().only
    transformers.logging.disable_progress_bar()
    results = [is_met for name in ([only] if only else PARTS) for is_met in PARTS[name]()]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
