"""Fine-tunes distilgpt2 on Python's own documentation, with two ranks."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
import yaml

MODEL = "distilbert/distilgpt2"
FOLDER = Path("runs/demo")
PROMPT = 'The "with" statement'


def write_corpus(path: Path, texts: list[str]) -> None:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def can_download(name: str) -> bool:
    try:
        transformers.AutoTokenizer.from_pretrained(name)
        transformers.AutoModelForCausalLM.from_pretrained(name)
    except Exception as error:  # The hub's client has many ways to say so.
        reason = str(error).strip().partition("\n")[0]
        print(f"{name} cannot be downloaded ({reason})")
        return False
    return True


def make_small_model(folder: Path, texts: list[str]) -> None:
    """An untrained GPT-2 of four layers, with a tokenizer learnt from `texts`."""
    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator(
        texts, vocab_size=2048, show_progress=False
    )
    config = transformers.GPT2Config.from_dict(
        {
            "vocab_size": len(tokenizer),
            "n_embd": 192,
            "n_layer": 4,
            "n_head": 4,
            "bos_token_id": tokenizer.eos_token_id,
            "eos_token_id": tokenizer.eos_token_id,
        }
    )
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def show_result(output: Path) -> None:
    lines = (output / "metrics.jsonl").read_text().splitlines()
    losses = [json.loads(line)["loss"] for line in lines]
    print(f"\nThe loss fell from {sum(losses[:5]) / 5:.2f} to {sum(losses[-5:]) / 5:.2f}.")

    tokenizer = transformers.AutoTokenizer.from_pretrained(output / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(output / "model")
    tokens = model.generate(
        **tokenizer(PROMPT, return_tensors="pt"),
        max_new_tokens=40,
        no_repeat_ngram_size=3,
        pad_token_id=tokenizer.eos_token_id,
    )
    print(
        f"Opened with from_pretrained, {output / 'model'} writes:\n\n{tokenizer.decode(tokens[0])}"
    )


def main() -> int:
    transformers.logging.disable_progress_bar()
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    # The topics are laid out for a terminal, and their indentation is too easy to predict.
    texts = list(dict.fromkeys(" ".join(text.split()) for _, text in sorted(topics.items())))
    held_out = sorted(texts, key=len)[20:26]
    write_corpus(FOLDER / "train.jsonl", [text for text in texts if text not in held_out])
    write_corpus(FOLDER / "eval.jsonl", held_out)

    model, lr = MODEL, 2e-4
    if not can_download(MODEL):
        print("Training a small model from a config instead.")
        model, lr = "./small-model", 2e-3
        make_small_model(FOLDER / model, texts)

    recipe = {
        "model": {"name": model},
        "data": {"path": "train.jsonl", "eval_path": "eval.jsonl", "seq_len": 128},
        "train": {"steps": 30, "global_batch": 8, "micro_batch": 4, "eval_every": 10},
        "optimizer": {"lr": lr, "warmup": 3, "schedule": "cosine"},
        "output": ".",
    }
    (FOLDER / "recipe.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    command = ["shardwise", "train", str(FOLDER / "recipe.yaml"), "--nproc", "2"]
    print("$", *command, flush=True)
    if torch.cuda.device_count() < 2:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Each rank would need a GPU of its own.
    status = subprocess.call([sys.executable, "-m", *command])
    if status == 0:
        show_result(FOLDER)
    return status


if __name__ == "__main__":
    sys.exit(main())
