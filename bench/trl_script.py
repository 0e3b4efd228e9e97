"""A script on TRL, as its users write one. `python trl_script.py METHOD DATA OUTPUT [options]`."""

import argparse
import json
import os
import time
from pathlib import Path
from typing import Any

from datasets import load_dataset
from transformers import TrainerCallback
from trl.trainer.dpo_config import DPOConfig
from trl.trainer.dpo_trainer import DPOTrainer
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer

from docstring_chats import MODEL

# The trainer, its config, and the records in a step.
METHODS: dict[str, Any] = {"sft": (SFTTrainer, SFTConfig, 8), "dpo": (DPOTrainer, DPOConfig, 4)}
STEPS = 8


class Timer(TrainerCallback):
    """Writes a line for each step, with the time since the one before."""

    def __init__(self, path: Path) -> None:
        self._path, self._start = path, time.perf_counter()

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        now, logs = time.perf_counter(), given["logs"]
        if state.is_world_process_zero and "loss" in logs:
            with self._path.open("a") as file:
                print(json.dumps(logs | {"seconds": now - self._start}), file=file)
        self._start = now


def main(options: argparse.Namespace) -> None:
    trainer_class, config_class, records = METHODS[options.method]
    share = records // int(os.environ.get("WORLD_SIZE", 1))
    config = config_class(
        output_dir=str(options.output),
        model_init_kwargs={"dtype": "float32"},
        per_device_train_batch_size=options.rows,
        gradient_accumulation_steps=share // options.rows,
        max_steps=STEPS,
        activation_checkpointing=options.recompute,
        bf16=not options.fp32,
        torch_compile=options.compile,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
    )
    dataset = load_dataset("json", data_files=options.data, split="train", keep_in_memory=True)
    timer = Timer(options.output / "metrics.jsonl")
    trainer = trainer_class(MODEL, args=config, train_dataset=dataset, callbacks=[timer])
    if options.attach:
        import shardwise as sw

        sw.attach(trainer)
    trainer.train()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=METHODS)
    parser.add_argument("data")
    parser.add_argument("output", type=Path)
    parser.add_argument("--rows", type=int, required=True, help="records in a microbatch")
    for flag in ("--attach", "--compile", "--recompute", "--fp32"):
        parser.add_argument(flag, action="store_true")
    main(parser.parse_args())
