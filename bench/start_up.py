"""How soon the command answers, beside the imports that it cannot do without.

Exits with 1 if a target is missed. docs/performance.md has the method.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from commands import MODEL, TEXT
from jobs import verdict

ROUNDS = 7
MOST_SECONDS_TO_REFUSE = 1  # After torch is imported.
MOST_TO_FIRST_STEP = 1.3  # Of the time to import torch and the model's class.


def seconds_until(words: str, arguments: Sequence[object], scratch: Path) -> float:
    """Times a new process until it prints a line that starts with `words`. No tokens are cached."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        start = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, "-u", *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            cwd=folder,
            env=os.environ | {"XDG_CACHE_HOME": folder},
        ) as process:
            lines = [(line, time.perf_counter()) for line in process.stdout or ()]
    return next(moment for line, moment in lines if line.startswith(words)) - start


def write_project(folder: Path) -> Path:
    tokenizer = AutoTokenizer.from_pretrained(MODEL).train_new_from_iterator(
        [TEXT], 1000, show_progress=False
    )
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = LlamaConfig.from_dict(sizes | {"vocab_size": len(tokenizer), "num_hidden_layers": 2})
    for part in (tokenizer, LlamaForCausalLM(config)):
        part.save_pretrained(folder / "model")
    (folder / "data.txt").write_text(TEXT[:20_000])
    recipe = {"model": {"name": "model"}, "data": {"path": "data.txt", "seq_len": 64}}
    (path := folder / "recipe.yaml").write_text(json.dumps(recipe | {"train": {"steps": 2}}))
    return path


def main(folder: Path) -> int:
    train = ["-m", "shardwise", "train", write_project(folder), "--output=out"]
    cases: dict[str, tuple[str, Sequence[object]]] = {
        "torch": ("done", ["-c", "import torch; print('done')"]),
        "model": (
            "done",
            ["-c", "import torch; from transformers import LlamaForCausalLM; print('done')"],
        ),
        "mistake": ("shardwise: error", [*train, "--train.stepz=1"]),
        "dry run": ("samples", [*train, "--dry-run"]),
        "first step": ("step 1/", [*train, "--nproc=2"]),
    }
    rounds = [
        {name: seconds_until(*case, folder) for name, case in cases.items()} for _ in range(ROUNDS)
    ]
    seconds = {name: statistics.median(one[name] for one in rounds) for name in cases}
    delay, ratio = seconds["mistake"] - seconds["torch"], seconds["first step"] / seconds["model"]
    print(", ".join(f"{name} {value:.2f} s" for name, value in seconds.items()))
    print(
        f"A mistake is reported {delay:.2f} s after torch{verdict(delay, MOST_SECONDS_TO_REFUSE)}"
    )
    print(f"The first step comes at {ratio:.2f} of the imports{verdict(ratio, MOST_TO_FIRST_STEP)}")
    return int(delay > MOST_SECONDS_TO_REFUSE or ratio > MOST_TO_FIRST_STEP)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="build") as scratch:
        sys.exit(main(Path(scratch).resolve()))
