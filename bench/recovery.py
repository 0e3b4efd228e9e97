"""What a lost rank costs a run, and what the readiness for one costs.

Exits with 1 if a target is missed. docs/performance.md has the method.
"""

import argparse
import contextlib
import functools
import hashlib
import json
import math
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import commands
from commands import MODEL, TEXT
from jobs import verdict

MOST_PAUSE_SECONDS = 2
MOST_TIME, MOST_MEMORY = 1.01, 1.05  # Of a run with recovery off.
MOST_GROWTH = 1.02  # In memory, from the first kills of a run to its last.
UNTIMED_STEPS, TIMED_SECONDS, TURN_SECONDS = 2, 40, 0.05

_MUON, _LORA = "--optimizer.name=muon", "--model.lora={rank: 4, dropout: 0.1}"
# These run a small mixture of experts with dropout, so that kills fall in every phase of a step.
LAYOUTS = {
    "one rank": (1, []),
    "shard 2, Muon": (2, [_MUON]),
    "shard 3, gathered": (3, ["--parallel.pooled=false"]),
    "replicate 2, LoRA": (2, ["--parallel.replicate=2", _LORA]),
    "tensor 2, Muon": (2, ["--parallel.tensor=2", _MUON]),
    "context 2": (2, ["--parallel.context=2"]),
    "expert 2, Muon": (2, ["--parallel.expert=2", _MUON]),
    "pipeline 2, shard 2": (4, ["--parallel.pipeline=2"]),
}
KILLS_FOR_LAYOUT, KILLS_FOR_REAL_MODEL, KILLS_UNDER_TORCHRUN = 23, 16, 3

Status = dict[str, Any]
TRAIN = ["-m", "shardwise", "train"]


class Run:
    """A command that trains until it is stopped."""

    def __init__(self, process: psutil.Popen, output: Path) -> None:
        self.process, self.output = process, output

    def wait_until(self, holds: Callable[[Status], bool]) -> Status:
        while self.process.poll() is None:
            with contextlib.suppress(FileNotFoundError):
                status: Status = json.loads((self.output / "status.json").read_bytes())
                if status["state"] == "training" and holds(status):
                    return status
            time.sleep(0.005)
        raise RuntimeError(f"the run has ended:\n{self.output.with_suffix('.log').read_text()}")

    def wait_for_steps(self, count: int) -> Status:
        last = self.wait_until(lambda _: True)["step"] + count
        return self.wait_until(lambda now: now["step"] >= last)

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self, status: Status, count: int, chance: random.Random) -> float:
        """Kills some ranks, and returns the seconds until new ones begin to step."""
        pids = [rank["pid"] for rank in status["ranks"]]
        start = time.perf_counter()
        for pid in chance.sample(pids, count):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGSEGV]))
        self.wait_until(lambda now: now["ranks"][0]["pid"] != pids[0])
        return time.perf_counter() - start

    def held(self) -> tuple[int, int]:
        """The summed PSS of all its processes, and the descriptors that new ranks would inherit."""
        ranks = self.process.children()
        for rank in ranks:
            rank.suspend()
        size = sum(one.memory_full_info().pss for one in [self.process, *ranks])
        for rank in ranks:
            rank.resume()
        return size, self.process.num_fds()

    def failures(self) -> list[dict[str, Any]]:
        return [json.loads(path.read_bytes()) for path in sorted(self.output.glob("failures/*"))]


@contextlib.contextmanager
def running(arguments: Sequence[object], output: Path) -> Iterator[Run]:
    with output.with_suffix(".log").open("wb") as log:
        command = [sys.executable, *map(str, arguments), f"--output={output}"]
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, process_group=0)
        run = Run(process, output)
        try:
            yield run
        finally:
            process.terminate()
            run.signal(signal.SIGCONT)
            process.wait()


def recipe_file(folder: Path, model: str, seq_len: int, rows: int, **more: object) -> Path:
    recipe = {
        "model": {"name": model},
        "data": {"path": "text.txt", "seq_len": seq_len},
        "train": {"steps": 1_000_000, "global_batch": rows},
        "checkpoint": {"every": None},
    }
    (path := folder / f"{Path(model).name}-{seq_len}.yaml").write_text(json.dumps(recipe | more))
    return path


def write_small_model(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer = tokenizer.train_new_from_iterator([TEXT], 2000, show_progress=False)
    config = AutoConfig.for_model(
        "qwen3_moe",
        vocab_size=len(tokenizer),
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        attention_dropout=0.1,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=256,
    )
    torch.manual_seed(0)
    for part in (tokenizer, AutoModelForCausalLM.from_config(config)):
        part.save_pretrained(folder / "small")
    (folder / "eval.txt").write_text(TEXT[:600])


def results_in(output: Path) -> tuple[list[object], str]:
    lines = map(json.loads, (output / "metrics.jsonl").read_bytes().splitlines())
    keys = "step", "loss", "grad_norm", "eval_loss"
    weights = (output / "model" / "model.safetensors").read_bytes()
    return [[line.get(key) for key in keys] for line in lines], hashlib.sha256(weights).hexdigest()


def kill_at_random(
    name: str, arguments: list[object], kills: int, folder: Path, chance: random.Random
) -> tuple[bool, float]:
    """Returns whether nothing was lost, changed or leaked, and the median pause."""
    broken, whole = (folder / f"{name} {kind}" for kind in ("broken", "whole"))
    pauses, held = [], []
    with running(arguments, broken) as run:
        status = run.wait_until(lambda now: now["step"] >= 2)
        seconds = status["useful_seconds"] / status["step"]
        for number in range(kills):
            # Some kills come at once, but a run that gets no further at all would rightly stop.
            if number % 3 == 0:
                run.wait_for_steps(2)
                held.append(run.held())
            time.sleep(chance.uniform(0, 2 * seconds))
            status = run.wait_until(lambda _: True)
            count = chance.randint(1, len(status["ranks"]))
            pauses.append(run.kill(status, count, chance))
    steps = len((broken / "metrics.jsonl").read_bytes().splitlines()) + 1
    for output, options in [(broken, []), (whole, ["--max-restarts=0"])]:
        command = [*arguments, f"--train.steps={steps}", f"--output={output}", *options]
        subprocess.run([sys.executable, *map(str, command)], check=True, capture_output=True)

    is_same = results_in(broken) == results_in(whole)
    lost = sum(one["steps_lost"] + (one["state_from"] != "memory") for one in run.failures())
    (early, first), (late, last) = (
        [max(figures) for figures in zip(*half, strict=True)]
        for half in (held[: len(held) // 2], held[len(held) // 2 :])
    )
    print(
        f"{name}: {kills} kills in {steps} steps, {'the same' if is_same else 'OTHER'} bits, "
        f"{lost} steps lost; pause {statistics.median(pauses):.2f} s, at most {max(pauses):.2f}; "
        f"descriptors {first} then {last}; memory {late / early:.3f} of what it was"
        f"{verdict(late / early, MOST_GROWTH)}",
        flush=True,
    )
    is_sound = is_same and lost == 0 and last <= first and late <= MOST_GROWTH * early
    return is_sound, statistics.median(pauses)


def kill_on_every_layout(folder: Path, chance: random.Random) -> bool:
    write_small_model(folder)
    recipe = recipe_file(folder, "small", 32, 4, checkpoint={"every": 5})
    often = [f"--data.eval_path={folder / 'eval.txt'}", "--train.eval_every=3"]
    verdicts = []
    for name, (ranks, options) in LAYOUTS.items():
        arguments = [*TRAIN, recipe, f"--nproc={ranks}", *often, *options]
        verdicts.append(kill_at_random(name, arguments, KILLS_FOR_LAYOUT, folder, chance)[0])
    return all(verdicts)


def time_pauses(folder: Path, chance: random.Random) -> bool:
    """The steps are short, since their length does not change a pause."""
    recipe = recipe_file(folder, MODEL, 32, 2)
    arguments: list[object] = [*TRAIN, recipe, "--nproc=2"]
    is_sound, ours = kill_at_random("SmolLM2-135M", arguments, KILLS_FOR_REAL_MODEL, folder, chance)

    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    arguments = [*torchrun, "--max-restarts=9", *TRAIN, recipe, "--checkpoint.every=3"]
    pauses = []
    with running(arguments, folder / "torchrun") as run:
        for _ in range(KILLS_UNDER_TORCHRUN):
            pauses.append(run.kill(run.wait_for_steps(4), 1, chance))
    print(
        f"The median pause is {ours:.2f} s{verdict(ours, MOST_PAUSE_SECONDS)}. torchrun's restart "
        f"from a checkpoint takes {statistics.median(pauses):.1f} s, and repeats the steps since",
        flush=True,
    )
    return is_sound and ours <= MOST_PAUSE_SECONDS


def seconds_in_turns(runs: list[Run], steps: int) -> list[float]:
    """Times the same steps of each run. They take short turns, so all see the same machine."""
    seconds, left = [0.0] * len(runs), set(range(len(runs)))
    while left:
        for index in sorted(left):
            start = time.perf_counter()
            runs[index].signal(signal.SIGCONT)
            time.sleep(TURN_SECONDS)
            runs[index].signal(signal.SIGSTOP)
            seconds[index] += time.perf_counter() - start
            if runs[index].wait_until(lambda _: True)["step"] >= UNTIMED_STEPS + steps:
                left.remove(index)
    return [total / steps for total in seconds]


def measure_cost(name: str, options: Sequence[str], folder: Path) -> bool:
    recipe = recipe_file(folder, MODEL, 1024, 2)
    on_and_off = [[*TRAIN, recipe, *options, *more] for more in ([], ["--max-restarts=0"])]
    with contextlib.ExitStack() as stack:
        runs = []
        for number, arguments in enumerate(on_and_off):
            runs.append(stack.enter_context(running(arguments, folder / f"{name} {number}")))
            status = runs[-1].wait_until(lambda now: now["step"] == UNTIMED_STEPS)
            runs[-1].signal(signal.SIGSTOP)
        steps = math.ceil(TIMED_SECONDS * UNTIMED_STEPS / status["useful_seconds"])
        on, off = seconds_in_turns(runs, steps)
    peaks = [
        commands.run(
            functools.partial(_for_two_steps, arguments), folder / f"{name} {number} peak", range(0)
        ).peak_bytes
        for number, arguments in enumerate(on_and_off)
    ]
    slower, larger = on / off, peaks[0] / peaks[1]
    print(
        f"{name}: a step takes {on:.2f} s, which is {slower:.3f} of that with "
        f"recovery off{verdict(slower, MOST_TIME)}; the peak is {peaks[0] / 2**30:.2f} GiB, or "
        f"{larger:.3f}{verdict(larger, MOST_MEMORY)}",
        flush=True,
    )
    return slower <= MOST_TIME and larger <= MOST_MEMORY


def _for_two_steps(arguments: list[object], output: Path) -> list[object]:
    return [*arguments, "--train.steps=2", f"--output={output}"]


def main() -> int:
    parts = ["layouts", "pause", "cost"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    verdicts, chance = [], random.Random(0)
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("text.txt").write_text(TEXT)
        if "layouts" in arguments.parts:
            verdicts.append(kill_on_every_layout(folder, chance))
        if "pause" in arguments.parts:
            verdicts.append(time_pauses(folder, chance))
        if "cost" in arguments.parts:
            cases = {"one rank": [], "two ranks": ["--nproc=2"], "Muon": ["--nproc=2", _MUON]}
            verdicts += [measure_cost(*case, folder) for case in cases.items()]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
