"""The same chats with pictures through `shardwise train` and TRL's SFTTrainer.

Exits with 1 if ours is not both faster and leaner. docs/performance.md has the method.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

import commands
import shape_chats
from jobs import verdict
from shardwise._distributed.devices import fastest_dtype
from training_step import TUNED_MALLOC

RECORDS, STEPS, RATE = 8, 6, 1e-4
TIMED = range(2, STEPS - 1)  # The first steps compile, and memory is sampled in the others.


class Peer(NamedTuple):
    rows: int = 2
    recomputes: bool = False
    compiles: bool = False
    has_tuned_malloc: bool = False


OURS = "Shardwise"
PEERS = {
    "TRL's defaults": Peer(RECORDS, recomputes=True),
    "1 a microbatch, recomputed": Peer(1, recomputes=True),
    "2 a microbatch": Peer(),
    "1 a microbatch, tuned malloc": Peer(1, has_tuned_malloc=True),
    "2 a microbatch, tuned malloc": Peer(has_tuned_malloc=True),
    "compiled, tuned malloc": Peer(1, compiles=True, has_tuned_malloc=True),
}


def ours(data: Path, is_frozen: bool) -> Callable[[Path], list[object]]:
    model = {"name": shape_chats.MODEL, "processor": shape_chats.PROCESSOR}
    recipe = {
        "model": model | {"freeze": "auto" if is_frozen else []},
        "data": {"path": str(data), "seq_len": 128},  # A row then has one record, as for TRL.
        "train": {"global_batch": RECORDS},
        "optimizer": {"lr": RATE},
    }
    return commands.shardwise_train(recipe)


def theirs(data: Path, is_frozen: bool, peer: Peer) -> Callable[[Path], list[object]]:
    settings = {
        "data": str(data),
        "is_frozen": is_frozen,
        "bf16": fastest_dtype("cpu") == torch.bfloat16,
        "num_train_epochs": 1,
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "max_length": None,
        "per_device_train_batch_size": peer.rows,
        "gradient_accumulation_steps": RECORDS // peer.rows,
        "activation_checkpointing": peer.recomputes,
        "torch_compile": peer.compiles,
    }
    program = Path(__file__).with_name("stock_vision_sft.py")
    return lambda output: [program, json.dumps(settings | {"output_dir": str(output)})]


def speed_of(outcome: commands.Outcome) -> float:
    """Tokens a second, without padding. Steps differ in their pictures, so the median counts."""
    if "tokens_per_s" in outcome.metrics[0]:
        return outcome.median()
    lines = outcome.metrics
    tokens = [lines[step]["num_tokens"] - lines[step - 1]["num_tokens"] for step in TIMED]
    return float(
        statistics.median(n / lines[at]["seconds"] for n, at in zip(tokens, TIMED, strict=True))
    )


def main(folder: Path, peers: list[str], rounds: int, frozen: bool) -> int:
    data = shape_chats.write(folder / "shapes.jsonl", RECORDS * STEPS, seed=0)
    outcomes: dict[str, list[commands.Outcome]] = {}

    def run(name: str) -> None:
        peer = PEERS.get(name)
        command = theirs(data, frozen, peer) if peer else ours(data, frozen)
        tuning = {"GLIBC_TUNABLES": TUNED_MALLOC} if peer and peer.has_tuned_malloc else {}
        output = folder / f"run-{sum(map(len, outcomes.values()))}"
        outcome = commands.run(command, output, TIMED, os.environ | tuning)
        outcomes.setdefault(name, []).append(outcome)
        print(
            f"{name:30}{speed_of(outcome):6.1f} tokens/s{outcome.peak_bytes / 2**30:7.2f} GiB  "
            f"losses from {outcome.metrics[0]['loss']:.2f} to {outcome.metrics[-1]['loss']:.2f}",
            flush=True,
        )

    def speed(name: str) -> float:
        return statistics.median(map(speed_of, outcomes[name]))

    for name in (OURS, *peers):
        run(name)
    for name in [OURS, max(peers, key=speed)] * (rounds - 1):
        run(name)
    time = max(map(speed, peers)) / speed(OURS)
    leanest = min(outcome.peak_bytes for name in peers for outcome in outcomes[name])
    memory = max(outcome.peak_bytes for outcome in outcomes[OURS]) / leanest
    print(f"{time:.2f} of the fastest peer's time{verdict(time, 1)}")
    print(f"{memory:.2f} of the leanest peer's memory{verdict(memory, 1)}")
    return int(max(time, memory) > 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=2, help="runs of ours and the fastest peer")
    parser.add_argument(
        "--frozen", action=argparse.BooleanOptionalAction, default=True, help="the vision encoder"
    )
    with tempfile.TemporaryDirectory(dir="build") as scratch:
        sys.exit(main(Path(scratch).resolve(), **vars(parser.parse_args())))
