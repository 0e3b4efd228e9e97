"""The planner's estimates beside real runs, and its choice beside every other layout."""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

import commands
import planner_cases
import planner_clusters
from jobs import verdict
from planner_cases import HELD_OUT, TUNED, Case
from shardwise._cli import launch, plan_command
from shardwise._train import choosing, preparation
from shardwise._train.recipe_file import load_recipe

MEAN_MEMORY_ERROR, MOST_UNDER, MEAN_TIME_ERROR, MOST_SLOWER = 0.05, 0.05, 0.10, 0.05
MOST_START_SECONDS = 2
MIB = 1 << 20
TIMED = range(2, 4)  # The first two steps still take new memory.
RACES = [
    Case("llama", 256, 4),
    Case("gpt_neox", 1024, 1),
    Case("mixtral", 256, 4),
    Case("olmoe", 512, 2),
]
STARTS = [
    Case("smollm2", 1024, 8, data="chats"),
    Case("qwen3_moe", 1024, 8, data="chats"),
]
# With these, `plan` has no layout to choose but the one that `train` takes.
_DEFAULT_LAYOUT = [
    *(f"--parallel.{key}=1" for key in ("pipeline", "replicate", "context", "tensor", "expert")),
    "--parallel.schedule=1f1b",
    "--parallel.sequence=false",
    "--memory.activation_budget=null",
]


class Errors(NamedTuple):
    """Each is the estimate over the measurement, less one."""

    memory: float
    time: float
    is_over_limit: bool


def recipe_file(case: Case, folder: Path) -> Path:
    path = folder / "recipe.yaml"
    path.write_text(json.dumps({**case.recipe(folder), "output": "unused"}))
    return path


def plan(case: Case, folder: Path, overrides: Sequence[str], nproc: int | None) -> Any:
    recipe = recipe_file(case, folder)
    request = plan_command.Request(recipe, overrides, nproc, as_json=True, layouts=20)
    return json.loads(plan_command.report_for(request))


def measure(
    case: Case, folder: Path, arguments: Sequence[str], unsampled: range = TIMED
) -> commands.Outcome:
    shutil.rmtree(folder / "run", ignore_errors=True)
    command = commands.shardwise_train(case.recipe(folder), *arguments)
    return commands.run(command, folder / "run", unsampled)


def errors_in(case: Case, folder: Path) -> Errors:
    overrides = [one for one in case.arguments() if not one.startswith("--nproc")]
    nproc = 2 if "--nproc=2" in case.arguments() else 1
    found = plan(case, folder, [*_DEFAULT_LAYOUT, *overrides], nproc)
    chosen, outcome = found["chosen"], measure(case, folder, case.arguments())
    recorded = json.loads((folder / "run" / "plan.json").read_text())
    assert found["fits"]
    assert recorded["peak_bytes"] == chosen["peak_bytes"]
    recompute = recorded["settings"]["memory.recompute"]
    errors = Errors(
        chosen["peak_bytes"] / outcome.peak_bytes - 1,
        outcome.median() / chosen["tokens_per_s"] - 1,
        outcome.peak_bytes > found["limit_bytes"],
    )
    print(
        f"{outcome.peak_bytes / MIB:6,.0f} MiB {errors.memory:+6.1%}  {outcome.median():5,.0f} "
        f"tokens/s {errors.time:+6.1%}  {case}: recompute {recompute}",
        flush=True,
    )
    return errors


def report_accuracy(name: str, errors: Sequence[Errors]) -> bool:
    memory = statistics.fmean(abs(one.memory) for one in errors)
    under = max(-min(one.memory for one in errors), 0)
    seconds = statistics.fmean(abs(one.time) for one in errors)
    over = sum(one.is_over_limit for one in errors)
    print(f"{name}, {len(errors)} runs")
    print(f"  mean error of memory     {memory:.3f}{verdict(memory, MEAN_MEMORY_ERROR)}")
    print(f"  memory is under by up to {under:.3f}{verdict(under, MOST_UNDER)}")
    print(f"  runs over their limit    {over}{verdict(over, 0)}")
    print(
        f"  mean error of step time  {seconds:.3f}{verdict(seconds, MEAN_TIME_ERROR)}", flush=True
    )
    is_memory_met = memory <= MEAN_MEMORY_ERROR and under <= MOST_UNDER and over == 0
    return is_memory_met and seconds <= MEAN_TIME_ERROR


def race(case: Case, folder: Path) -> bool:
    """All layouts run once. The chosen one and its fastest rival then take turns twice more."""
    layouts = [one["overrides"] for one in plan(case, folder, [], None)["candidates"]]

    def speed_of(overrides: list[str]) -> float:
        outcome = measure(case, folder, [*overrides, "--train.steps=4"], range(-1, 5))
        speed = statistics.fmean(outcome.metrics[step]["tokens_per_s"] for step in TIMED)
        print(f"  {speed:5,.0f} tokens/s  {' '.join(overrides)}", flush=True)
        return speed

    print(f"{case}, from the chosen layout on")
    first, *others = map(speed_of, layouts)
    rival = layouts[1 + others.index(max(others))]
    pairs = [(first, max(others)), *((speed_of(layouts[0]), speed_of(rival)) for _ in range(2))]
    slower = max(statistics.median(theirs / ours for ours, theirs in pairs) - 1, 0)
    print(f"  the chosen one is slower by {slower:.3f}{verdict(slower, MOST_SLOWER)}", flush=True)
    return slower <= MOST_SLOWER


def time_start(case: Case, folder: Path) -> bool:
    """A run plans, and then builds its model a second time."""
    inputs, _ = preparation.open_inputs(load_recipe(recipe_file(case, folder)), "cpu")
    start = time.perf_counter()
    choice = choosing.choose(inputs, {}, 1, torch.device("cpu"), is_forked=False)
    inputs.laid_out(choice.values, 1).with_weights()
    seconds = time.perf_counter() - start
    print(f"{case}: the defaults add {seconds:.2f} s{verdict(seconds, MOST_START_SECONDS)}")
    return seconds <= MOST_START_SECONDS


def main() -> int:
    parts = ["clusters", "start", "accuracy", "choice"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parts = parser.parse_args().parts
    verdicts = [planner_clusters.main()] if "clusters" in parts else []
    launch.start_world("cpu")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        planner_cases.write_inputs(folder)
        if "start" in parts:
            verdicts += [time_start(case, folder) for case in STARTS]
        if "accuracy" in parts:
            tuned, held_out = ([errors_in(one, folder) for one in own] for own in (TUNED, HELD_OUT))
            verdicts.append(report_accuracy("held out", held_out))
            verdicts.append(report_accuracy("all", tuned + held_out))
        if "choice" in parts:
            verdicts += [race(case, folder) for case in RACES]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
