"""A script on TRL, with one more line. Run it with `torchrun --nproc-per-node 2 attach.py`.

It teaches a small model to prefer short answers. An argument names another model.
"""

import sys

import torch
from datasets import Dataset
from trl.trainer.dpo_config import DPOConfig
from trl.trainer.dpo_trainer import DPOTrainer

import shardwise as sw


def main(model: str = "HuggingFaceTB/SmolLM2-135M") -> None:
    pairs = [
        {
            "prompt": f"What is {a} + {b}?\n",
            "chosen": f"{a + b}",
            "rejected": f"Well, let me see. I think it is {a + b}.",
        }
        for a in range(6)
        for b in range(6)
    ]
    config = DPOConfig(
        output_dir="runs/short-answers",
        per_device_train_batch_size=4,
        num_train_epochs=2,
        learning_rate=1e-4,
        logging_steps=2,
        report_to="none",
        use_cpu=not torch.accelerator.is_available(),
    )
    trainer = DPOTrainer(model, args=config, train_dataset=Dataset.from_list(pairs))
    sw.attach(trainer)
    trainer.train()
    trainer.save_model()  # All ranks call this, and the first writes an ordinary folder.


if __name__ == "__main__":
    main(*sys.argv[1:])
