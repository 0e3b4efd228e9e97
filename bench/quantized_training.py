"""What quantised weights cost in quality, and what they save in memory at 7 billion parameters.

Exits with 1 if a target is missed. docs/performance.md has the method.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import commands
from commands import MODEL
from jobs import verdict
from shardwise._utils.safetensors_file import Writer, bytes_of

QUALITY_STEPS = 100
MOST_LOSS = 1.01  # Of that without quantisation.
MOST_GIB = 8
LLAMA_2_7B = {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
}


def compare_quality(folder: Path) -> bool:
    """One epoch of LoRA, a document of 256 tokens a step, and the loss on 40 others."""
    commands.write_documents(folder / "train.jsonl", 256, QUALITY_STEPS)
    commands.write_documents(folder / "eval.jsonl", 256, 40, skip=QUALITY_STEPS)
    paths = {"path": str(folder / "train.jsonl"), "eval_path": str(folder / "eval.jsonl")}
    losses: dict[str | None, float] = {}
    for format in (None, "int8", "nf4"):
        recipe = {
            "model": {"name": MODEL, "lora": {}, "quantize": format},
            "data": paths | {"seq_len": 256},
            "train": {"steps": QUALITY_STEPS, "global_batch": 1},
            "optimizer": {"lr": 1e-4},
        }
        command, output = commands.shardwise_train(recipe), folder / str(format)
        metrics = commands.run(command, output, range(QUALITY_STEPS + 1)).metrics
        losses[format] = metrics[-1]["eval_loss"]
        ratio = losses[format] / losses[None]
        print(
            f"Held-out loss with {format or 'no quantisation'}: {losses[format]:.4f}, {ratio:.4f} "
            f"of it{verdict(ratio, MOST_LOSS if format == 'int8' else None)}",
            flush=True,
        )
    return losses["int8"] / losses[None] <= MOST_LOSS


def write_large_model(folder: Path) -> None:
    """Writes random weights in bf16, in two large files as the original has them."""
    config = LlamaConfig.from_dict(LLAMA_2_7B | {"architectures": ["LlamaForCausalLM"]})
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).train_new_from_iterator(
        [commands.TEXT], 8000
    ).save_pretrained(folder)
    with torch.device("meta"):
        shapes = {key: one.shape for key, one in LlamaForCausalLM(config).state_dict().items()}
    # Each weight is another window on one series, so that making them takes little time or memory.
    series = (
        torch.randn(max(map(torch.Size.numel, shapes.values())) + len(shapes)).mul_(0.02).bfloat16()
    )
    files = {
        key: f"model-{1 + (4 * index > 3 * len(shapes)):05}-of-00002.safetensors"
        for index, key in enumerate(shapes)
    }
    layout = {key: (torch.bfloat16, shape) for key, shape in shapes.items()}
    for name in set(files.values()):
        with Writer(
            folder / name, {key: layout[key] for key in files if files[key] == name}
        ) as writer:
            for index, (key, shape) in enumerate(shapes.items()):
                if files[key] == name:
                    values = series[index : index + shape.numel()]
                    writer.write(
                        key, bytes_of(values if len(shape) > 1 else torch.ones_like(values))
                    )
    index_file = folder / "model.safetensors.index.json"
    index_file.write_text(json.dumps({"metadata": {}, "weight_map": files}))


def weigh_large_model(folder: Path) -> bool:
    write_large_model(folder / "7b")
    commands.write_documents(folder / "rows.jsonl", 1024, 4)
    recipe = {
        "model": {"name": str(folder / "7b"), "lora": {}, "quantize": "nf4"},
        "data": {"path": str(folder / "rows.jsonl"), "seq_len": 512},
        "train": {"steps": 2, "global_batch": 2},
        "memory": {"recompute": True},
    }
    outcome = commands.run(commands.shardwise_train(recipe), folder / "large", timed=range(0))
    peak, last = outcome.peak_bytes / 2**30, outcome.metrics[-1]
    print(
        f"7B parameters in nf4: {last['tokens_per_s']:.1f} tokens/s, {last['mfu']:.0%} of the "
        f"product rate, and a peak of {peak:.2f} GiB{verdict(peak, MOST_GIB)}"
    )
    return peak <= MOST_GIB


def main() -> int:
    parts = {"quality": compare_quality, "memory": weigh_large_model}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    with tempfile.TemporaryDirectory(dir="build") as folder:  # It takes 40 GB of disk.
        results = [parts[name](Path(folder).resolve()) for name in parser.parse_args().parts]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
