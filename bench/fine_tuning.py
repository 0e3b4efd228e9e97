"""The same chats and settings through `shardwise train` and TRL's SFTTrainer, from start to exit.

Exits with 1 if the held-out losses differ by too much. docs/performance.md has the method.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from huggingface_hub.constants import HF_HOME
from transformers import AutoModelForCausalLM, AutoTokenizer

import commands
import docstring_chats
from docstring_chats import MODEL, MOST_TOKENS
from jobs import verdict
from shardwise._distributed.devices import fastest_dtype

MOST_DIFFERENCE = 0.01
RATE, WARMUP, WEIGHT_DECAY, ROWS = 1e-4, 0.1, 0.01, 8
# TRL's own settings that change its speed, and what it computes only by rounding.
PEERS: dict[str, dict[str, object]] = {
    "TRL": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": ROWS},
    "TRL, one microbatch": {"per_device_train_batch_size": ROWS},
    "TRL, compiled": {
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": ROWS,
        "torch_compile": True,
    },
}


def ours(data: Path, output: Path) -> list[object]:
    recipe = {
        "model": {"name": MODEL},
        "data": {"path": str(data), "seq_len": MOST_TOKENS},
        "train": {"global_batch": ROWS},
        "optimizer": {
            "lr": RATE,
            "warmup": WARMUP,
            "schedule": "linear",
            "weight_decay": WEIGHT_DECAY,
        },
    }
    return commands.shardwise_train(recipe)(output)


def theirs(data: Path, output: Path, tuning: dict[str, object]) -> list[object]:
    settings = {
        "model": MODEL,
        "data": str(data),
        "output_dir": str(output),
        "model_init_kwargs": {"dtype": "float32"},
        "bf16": fastest_dtype("cpu") == torch.bfloat16,
        "packing": True,
        "max_length": MOST_TOKENS,
        "num_train_epochs": 1,
        "learning_rate": RATE,
        "warmup_steps": WARMUP,
        "lr_scheduler_type": "linear",
        "weight_decay": WEIGHT_DECAY,
        "gradient_checkpointing": False,
    }
    return [Path(__file__).with_name("stock_sft.py"), json.dumps(settings | tuning)]


def seconds_of(command: Sequence[object], output: Path) -> float:
    """Neither trainer finds its tokens in a cache."""
    caches = dict.fromkeys(("XDG_CACHE_HOME", "HF_DATASETS_CACHE"), f"{output}-cache")
    environment = os.environ | caches | {"HF_HOME": HF_HOME}
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *map(str, command)], env=environment, capture_output=True, text=True
    )
    if done.returncode != 0:
        raise RuntimeError(f"{command} failed:\n{done.stderr[-4000:]}")
    return time.perf_counter() - start


@torch.no_grad()
def held_out_loss(name: str | Path, chats: Path) -> float:
    """Stock transformers in fp32, on each answer and the token that ends it."""
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    losses = []
    for line in chats.read_text().splitlines():
        chat = json.loads(line)["messages"]
        prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"]
        whole = tokenizer.apply_chat_template(chat)["input_ids"]
        ids = torch.tensor(whole[: whole.index(tokenizer.eos_token_id, len(prompt)) + 1])
        logits = model(ids[None, :-1], logits_to_keep=len(ids) - len(prompt)).logits[0]
        losses.append(F.cross_entropy(logits, ids[len(prompt) :], reduction="none"))
    return torch.cat(losses).mean().item()


def main(folder: Path, peers: list[str]) -> int:
    trained, held_out = docstring_chats.write(folder)
    print(f"Before training: a held-out loss of {held_out_loss(MODEL, held_out):.4f}", flush=True)
    differences, own_loss, own_seconds = [], 0.0, 0.0
    for number, name in enumerate(["Shardwise", *peers]):
        output = folder / f"run-{number}"
        command = theirs(trained, output, PEERS[name]) if number else ours(trained, output)
        seconds, loss = seconds_of(command, output), held_out_loss(output / "model", held_out)
        line = f"{name}: {seconds:.0f} s, and a held-out loss of {loss:.4f}"
        if number == 0:
            own_loss, own_seconds = loss, seconds
        else:
            differences.append(abs(own_loss / loss - 1))
            line += f"; ours is {seconds / own_seconds:.2f} times as fast, and its loss differs by "
            line += f"{differences[-1]:.4f}{verdict(differences[-1], MOST_DIFFERENCE)}"
        print(line, flush=True)
    return int(max(differences) > MOST_DIFFERENCE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    with tempfile.TemporaryDirectory(dir="build") as scratch:
        sys.exit(main(Path(scratch).resolve(), parser.parse_args().peers))
