"""Plans Llama 3.1 on clusters that are not here: the time for that, and torchtitan's figures."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer, LlamaConfig

from commands import MODEL, TEXT
from jobs import verdict

MOST_SECONDS, MOST_GIB = 10, 2
GIB = 1 << 30

# The width, blocks, inner width and heads of each.
SHAPES = {
    "8B": (4096, 32, 14336, 32),
    "70B": (8192, 80, 28672, 64),
    "405B": (16384, 126, 53248, 128),
}


class Published(NamedTuple):
    """A row of docs/performance.md in torchtitan's repository, of those without Float8."""

    model: str
    cluster: str
    devices: int
    rows: int
    options: str
    tokens_per_s: int  # For each device.
    gib: float | None = None


# Selective recomputation keeps about half of the activations, as recomputing half the blocks does.
_SELECTIVE = "train.micro_batch=2 memory.recompute=16"
_FULL = "memory.recompute=true"
PUBLISHED = [
    Published("8B", "h100", 8, 16, f"{_SELECTIVE} parallel.shard=8", 6667, 77.0),
    Published("8B", "h100", 128, 256, f"{_SELECTIVE} parallel.shard=128", 6514, 62.0),
    Published(
        "405B",
        "h100",
        128,
        32,
        f"{_FULL} train.micro_batch=2 parallel.shard=16 parallel.tensor=8 parallel.sequence=true",
        109,
    ),
    Published("8B", "a100", 64, 64, "memory.recompute=16 parallel.shard=64", 2904),
    Published("70B", "a100", 64, 64, f"{_FULL} parallel.shard=64", 331),
]


def write_recipes(folder: Path) -> None:
    """A model's folder has only a config and a tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    (folder / "text.jsonl").write_text(json.dumps({"text": TEXT}) + "\n")
    for name, (width, blocks, inner, heads) in SHAPES.items():
        sizes: dict[str, Any] = {"hidden_size": width, "intermediate_size": inner}
        sizes |= {"num_hidden_layers": blocks, "num_attention_heads": heads}
        sizes |= {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072}
        LlamaConfig(**sizes).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
        recipe = {
            "model": {"name": name},
            "data": {"path": "text.jsonl", "seq_len": 8192},
            "train": {"steps": 1000},
            "output": "out",
        }
        (folder / f"{name}.yaml").write_text(json.dumps(recipe))


def plan(recipe: Path, *options: str) -> tuple[dict[str, Any], float, int]:
    """Returns the plan, and the seconds and the peak bytes of the command."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "shardwise", "plan", str(recipe), "--json", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        text = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, f"{command} has failed"
    return json.loads(text), time.perf_counter() - start, usage.ru_maxrss * 1024


def main() -> bool:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_recipes(folder)
        for row in PUBLISHED:
            options = [f"--{one}" for one in f"train.global_batch={row.rows} {row.options}".split()]
            # Their H100s have 96 GB.
            hardware = [f"--cluster={row.cluster}", f"--hosts={row.devices // 8}"]
            hardware += ["--memory=95GiB"] * (row.cluster == "h100")
            chosen = plan(folder / f"{row.model}.yaml", *hardware, *options)[0]["chosen"]
            speed = chosen["tokens_per_s"] / row.devices
            print(
                f"{row.model} on {row.devices} {row.cluster}: {speed:,.0f} tokens/s a device, "
                f"{speed / row.tokens_per_s - 1:+.0%} against {row.tokens_per_s:,}; "
                f"{chosen['peak_bytes'] / GIB:.1f} GiB, against {row.gib or 'no figure'}"
            )
        options = ["--cluster=h100", "--hosts=512", "--train.global_batch=2048"]
        found, seconds, peak = plan(folder / "405B.yaml", *options)
    print(f"405B on 4,096 ranks: {' '.join(found['chosen']['overrides'])}")
    print(f"  {seconds:.1f} s{verdict(seconds, MOST_SECONDS)}")
    print(f"  {peak / GIB:.2f} GiB{verdict(peak / GIB, MOST_GIB)}")
    return seconds <= MOST_SECONDS and peak <= MOST_GIB * GIB
