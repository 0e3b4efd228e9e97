"""Fine-tunes a vision-language model with TRL's SFTTrainer, and times each step.

`python stock_vision_sft.py SETTINGS_AS_JSON`
"""

import json
import sys
from pathlib import Path
from typing import Any

import datasets
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer

from shape_chats import MODEL, PROCESSOR
from stock_sft import as_prompt_and_completion
from trl_script import Timer


def main(data: str, is_frozen: bool, **settings: Any) -> None:
    def with_paths(record: dict[str, Any]) -> dict[str, Any]:
        return {"images": [str(Path(data).parent / name) for name in record["images"]]}

    chats = datasets.load_dataset("json", data_files=data, split="train").map(with_paths)
    chats = chats.map(as_prompt_and_completion, remove_columns="messages")
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype="float32")
    model.get_encoder("image").requires_grad_(not is_frozen)
    trainer = SFTTrainer(
        model,
        SFTConfig(**settings, logging_steps=1, report_to="none", save_strategy="no", use_cpu=True),
        train_dataset=chats.cast_column("images", datasets.List(datasets.Image())),
        processing_class=AutoProcessor.from_pretrained(MODEL, **PROCESSOR),
        callbacks=[Timer(Path(settings["output_dir"], "metrics.jsonl"))],
    )
    trainer.train()
    trainer.save_model(f"{settings['output_dir']}/model")


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
