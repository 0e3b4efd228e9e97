"""The models, data and runs on which the planner is measured."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from commands import MODEL, TEXT

_VOCABULARY = 49152
_TEXT_TOKENS = 12 * 2048
_LONG_CHAT = 11_000  # These characters make about 2,500 tokens.


def _sizes(width: int, blocks: int, inner: int, heads: int, **others: object) -> dict[str, object]:
    usual = {"hidden_size": width, "num_hidden_layers": blocks, "num_attention_heads": heads}
    return usual | {"intermediate_size": inner, "max_position_embeddings": 4096} | others


_GROUPED = {"num_key_value_heads": 2}
_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
MODELS: dict[str, Any] = {
    "llama": _sizes(512, 12, 1408, 8, **_GROUPED, tie_word_embeddings=True),
    "qwen3": _sizes(384, 16, 1152, 8, **_GROUPED, head_dim=64),
    "gpt2": {"n_embd": 512, "n_layer": 8, "n_head": 8},
    "qwen3_moe": _sizes(384, 8, 1024, 6, **_GROUPED, **_EXPERTS),
    "gemma2": _sizes(512, 8, 2048, 4, **_GROUPED, head_dim=128, sliding_window=256),
    "bloom": {"hidden_size": 384, "n_layer": 8, "n_head": 6},
    # No run of these has served to tune the planner.
    "mistral": _sizes(768, 6, 2048, 12, num_key_value_heads=4, sliding_window=512),
    "phi3": _sizes(512, 10, 1536, 8),
    "gpt_neox": _sizes(448, 10, 1792, 7),
    "olmo2": _sizes(256, 24, 1024, 4),
    "mixtral": _sizes(384, 6, 768, 6, **_GROUPED, num_local_experts=8, num_experts_per_tok=2),
    "olmoe": _sizes(512, 4, 512, 8, num_experts=12, num_experts_per_tok=3),
    "gemma3_text": _sizes(384, 12, 1536, 4, num_key_value_heads=1, head_dim=128),
    "lfm2": _sizes(512, 8, 2048, 8, **_GROUPED, full_attn_idxs=[2, 5]),
    "opt": {"hidden_size": 512, "num_hidden_layers": 8, "num_attention_heads": 8, "ffn_dim": 2048},
}


@dataclass(frozen=True)
class Case:
    model: str
    length: int
    rows: int
    options: str = ""
    data: str = "text"

    def __str__(self) -> str:
        return f"{self.model}, {self.rows} x {self.length} of {self.data} {self.options}".strip()

    def recipe(self, folder: Path) -> dict[str, object]:
        return {
            "model": {"name": MODEL if self.model == "smollm2" else str(folder / self.model)},
            "data": {"path": str(folder / f"{self.data}.jsonl"), "seq_len": self.length},
            "train": {"steps": 5, "global_batch": self.rows},
        }

    def arguments(self) -> list[str]:
        return [f"--{option}" for option in self.options.split()]


_LORA, _MUON, _ONE = "model.lora.rank=16", "optimizer.name=muon", "train.micro_batch=1"
_TWO = f"nproc=2 {_ONE}"
TUNED = [
    Case("llama", 512, 2, "train.micro_batch=2"),
    Case("llama", 256, 4, f"{_ONE} memory.recompute=true"),
    Case("llama", 512, 2, f"{_TWO} parallel.tensor=2"),
    Case("llama", 256, 4, f"{_TWO} parallel.pipeline=2"),
    Case("llama", 1024, 1, f"{_TWO} parallel.context=2"),
    Case("llama", 512, 2, f"{_TWO} {_MUON}"),
    Case("qwen3", 1024, 2, f"{_ONE} {_LORA}"),
    Case("qwen3", 512, 2, f"{_TWO} {_LORA} model.quantize=nf4"),
    Case("qwen3", 256, 4, f"{_ONE} model.dtype=bfloat16"),
    Case("qwen3", 1024, 1, f"{_ONE} memory.activation_budget=128MiB"),
    Case("gpt2", 512, 2, _ONE),
    Case("qwen3_moe", 512, 2, "train.micro_batch=2"),
    Case("qwen3_moe", 512, 2, f"{_TWO} parallel.expert=2"),
    Case("gemma2", 256, 4, f"{_ONE} data.eval_fraction=0.1", "chats"),
    Case("bloom", 512, 2, f"{_TWO} parallel.replicate=2"),
    Case("smollm2", 512, 1, f"{_ONE} {_LORA}"),
]
HELD_OUT = [
    Case("mistral", 1024, 1),
    Case("mistral", 256, 4, f"nproc=2 {_LORA}"),
    Case("mistral", 512, 2, "nproc=2 parallel.tensor=2 parallel.sequence=true"),
    Case("phi3", 512, 2, f"{_ONE} {_MUON}"),
    Case("phi3", 256, 4, f"{_TWO} parallel.pipeline=2 parallel.schedule=zbv"),
    Case("gpt_neox", 512, 2, "nproc=2 parallel.pooled=false"),
    Case("gpt_neox", 256, 4, f"{_LORA} model.quantize=int8", "chats"),
    Case("olmo2", 1024, 2, "memory.limit=2200MiB"),
    Case("olmo2", 256, 4, f"{_TWO} parallel.pipeline=2 parallel.schedule=gpipe"),
    Case("mixtral", 256, 4, "nproc=2 parallel.expert=2"),
    Case("mixtral", 1024, 1, "memory.recompute=3"),
    Case("gemma3_text", 2048, 1, f"{_LORA} memory.limit=1500MiB"),
    Case("gemma3_text", 1024, 1, "nproc=2 parallel.context=2"),
    Case("lfm2", 512, 2, "model.dtype=bfloat16"),
    Case("opt", 512, 2, "nproc=2 memory.recompute=true"),
    Case("smollm2", 256, 2, "export.dtype=bfloat16"),
]


def write_inputs(folder: Path) -> None:
    """Writes each model with random weights, a text, and chats of which one is very long."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = {"vocab_size": _VOCABULARY, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    torch.manual_seed(0)
    for family, sizes in MODELS.items():
        config = AutoConfig.for_model(family, **tokens, **sizes)
        AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder / family)
        tokenizer.save_pretrained(folder / family)
    words = " ".join(TEXT.split())
    # Padding takes time and counts as no tokens, so the text and its end token fill whole rows.
    ids = tokenizer.encode(words, verbose=False)[: _TEXT_TOKENS - 1]
    text = tokenizer.decode(ids)
    assert tokenizer.encode(text, verbose=False) == ids
    (folder / "text.jsonl").write_text(json.dumps({"text": text}) + "\n")
    cuts = [(at, at + 150, at + 500) for at in range(0, 15_000, 500)]
    with (folder / "chats.jsonl").open("w") as file:
        for start, middle, stop in [*cuts, (0, 500, _LONG_CHAT)]:
            record = {"prompt": words[start:middle], "completion": words[middle:stop]}
            print(json.dumps(record), file=file)
