"""Fine-tunes with TRL's SFTTrainer, as its users do. `python stock_sft.py SETTINGS_AS_JSON`."""

import json
import sys
from typing import Any

from datasets import load_dataset
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer


def as_prompt_and_completion(record: dict[str, Any]) -> dict[str, Any]:
    """TRL learns only the answer of this form, whatever the template."""
    return {"prompt": record["messages"][:-1], "completion": record["messages"][-1:]}


def main(model: str, data: str, **settings: Any) -> None:
    chats = load_dataset("json", data_files=data, split="train")
    trainer = SFTTrainer(
        model,
        SFTConfig(**settings, report_to="none", save_strategy="no", use_cpu=True),
        train_dataset=chats.map(as_prompt_and_completion, remove_columns="messages"),
    )
    trainer.train()
    trainer.save_model(f"{settings['output_dir']}/model")
    print(f"steps: {trainer.state.global_step}")


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
