"""TRL's SFT and DPO with `sw.attach`, beside the same script alone, compiled and under DDP.

Exits with 1 if a target is missed. docs/performance.md has the method.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import commands
import docstring_chats
from jobs import verdict
from training_step import CORES, TUNED_MALLOC
from trl_script import METHODS, STEPS

LEAST_GAIN, MOST_MEMORY = 1.3, 0.8
TIMED = range(3, STEPS - 1)  # The first steps compile, and memory is sampled in the others.


class Way(NamedTuple):
    options: tuple[str, ...] = ()
    ranks: int = 1
    has_tuned_malloc: bool = False


OURS = "attached"
PEERS = {
    "alone": Way(),
    "alone, tuned malloc": Way(has_tuned_malloc=True),
    "compiled": Way(("--compile",)),
    "compiled, tuned malloc": Way(("--compile",), has_tuned_malloc=True),
    "DDP": Way(ranks=2),
}
WAYS = PEERS | {OURS: Way(("--attach",)), "attached, two ranks": Way(("--attach",), ranks=2)}


def write_records(method: str, folder: Path) -> Path:
    """For DPO, the rejected answer is the docstring of another function."""
    lines = docstring_chats.write(folder)[0].read_text().splitlines()
    chats = [json.loads(line)["messages"] for line in lines]
    records = [
        {"prompt": chat[:1], "completion": chat[1:]}
        if method == "sft"
        else {"prompt": chat[:1], "chosen": chat[1:], "rejected": chats[index - 1][1:]}
        for index, chat in enumerate(chats)
    ]
    path = folder / f"{method}.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@dataclass
class Race:
    method: str
    flags: list[str]  # All ways have these.
    data: Path
    outcomes: dict[str, list[commands.Outcome]] = field(default_factory=dict)

    def run(self, name: str) -> None:
        way, program = WAYS[name], Path(__file__).with_name("trl_script.py")
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=localhost"]
        start = [*launcher, f"--nproc-per-node={way.ranks}"] if way.ranks > 1 else []
        rows = METHODS[self.method][2] // 2  # So that all ways have the same microbatches.
        options = [*way.options, f"--rows={rows}", *self.flags]
        variables = {"OMP_NUM_THREADS": str(max(CORES // way.ranks, 1)), "GLOO_SOCKET_IFNAME": "lo"}
        variables |= {"GLIBC_TUNABLES": TUNED_MALLOC} if way.has_tuned_malloc else {}
        outcome = commands.run(
            lambda output: [*start, program, self.method, self.data, output, *options],
            self.data.with_name(str(sum(map(len, self.outcomes.values())))),
            TIMED,
            os.environ | variables,
        )
        self.outcomes.setdefault(name, []).append(outcome)

    def speeds(self, name: str) -> list[float]:
        def speed(lines: list[dict[str, float]]) -> float:
            tokens = lines[TIMED[-1]]["num_tokens"] - lines[TIMED[0] - 1]["num_tokens"]
            return tokens / sum(lines[index]["seconds"] for index in TIMED)

        return [speed(outcome.metrics) for outcome in self.outcomes[name]]

    def speed(self, name: str) -> float:
        return statistics.median(self.speeds(name))

    def peak(self, name: str) -> float:
        """A peer's least counts, since its first run may have compiled; and our most."""
        choose = min if name in PEERS else max
        return choose(outcome.peak_bytes for outcome in self.outcomes[name]) / 2**30

    def report(self, peers: list[str]) -> bool:
        """Prints the figures, and returns whether the targets are met."""
        print(f"\n{self.method.upper()}", *self.flags)
        print(f"  {'':24}{'tokens/s':>9}{'runs':>14}{'GiB':>6}{'mean loss':>11}")
        for name, outcomes in self.outcomes.items():
            runs = " ".join(f"{speed:.0f}" for speed in self.speeds(name))
            loss = statistics.mean(line["loss"] for line in outcomes[0].metrics)
            print(f"  {name:24}{self.speed(name):9.0f}{runs:>14}{self.peak(name):6.2f}{loss:11.3f}")
        gain = self.speed(OURS) / max(map(self.speed, peers))
        memory = self.peak(OURS) / min(map(self.peak, peers))
        is_fast = gain >= LEAST_GAIN
        print(
            f"  {gain:.2f} times the fastest peer's speed  (at least {LEAST_GAIN:.2f}: "
            f"{'met' if is_fast else 'MISSED'})\n"
            f"  {memory:.2f} of the leanest peer's memory{verdict(memory, MOST_MEMORY)}",
            flush=True,
        )
        return is_fast and memory <= MOST_MEMORY


def main(methods: list[str], peers: list[str], rounds: int, recompute: bool, fp32: bool) -> int:
    flags = ["--recompute"] * recompute + ["--fp32"] * fp32
    results = []
    for method in methods:
        with tempfile.TemporaryDirectory() as folder:
            race = Race(method, flags, write_records(method, Path(folder)))
            for name in (*peers, *(name for name in WAYS if name not in PEERS)):
                race.run(name)
            for name in [max(peers, key=race.speed), OURS] * (rounds - 1):
                race.run(name)
        results.append(race.report(peers))
    return int(not all(results))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=2, help="runs of ours and the fastest peer")
    parser.add_argument(
        "--recompute", action=argparse.BooleanOptionalAction, default=True, help="TRL's default"
    )
    parser.add_argument("--fp32", action="store_true", help="for a CPU that emulates bf16")
    sys.exit(main(**vars(parser.parse_args())))
