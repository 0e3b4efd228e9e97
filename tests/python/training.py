"""A small project for the trainer, ways to run it, and the results that it must give."""

import contextlib
import copy
import datetime
import io
import json
import subprocess
import sys
from pydoc_data.topics import topics

import pytest
import torch
import torch.nn.functional as F
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Tokenizer

import shardwise as sw
from devices import own_device
from models import language_model, relative_error
from shardwise._C import DOCUMENT_START, ID_BITS, LABELLED, shuffled
from shardwise._data.building import Tokenization
from shardwise._data.cache import open_corpora
from shardwise._data.files import origins_of
from shardwise._train import run
from shardwise.errors import InputError

SHARDWISE = [sys.executable, "-m", "shardwise", "train"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
TEXTS = [" ".join(text.split())[:97] for _, text in sorted(topics.items())[:6]]
FAMILIES = ["llama", "gpt2", "qwen3", "qwen3_moe"]
RECIPE = {
    "model": {"name": "llama", "dtype": "float32"},
    "data": {"path": "train.jsonl", "eval_path": "eval.txt", "seq_len": 16},
    "train": {"steps": 4, "global_batch": 7, "micro_batch": 2, "eval_every": 3, "clip": 0.5},
    "optimizer": {"lr": 1e-3, "warmup": 2, "schedule": "cosine"},
    "output": "out",
}
LEARNING_RATES = [5e-4, 1e-3, 1e-3, 5e-4]


def small_tokenizer():
    return GPT2Tokenizer().train_new_from_iterator(TEXTS, 300, show_progress=False)


def make_project(folder):
    (folder / "train.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in TEXTS[:4]))
    (folder / "eval.txt").write_text("\n\n".join(TEXTS[4:]))
    tokenizer = small_tokenizer()
    for family in FAMILIES:
        model = language_model(family, vocabulary=303)
        model.save_pretrained(folder / family, max_shard_size="40KB")
        tokenizer.save_pretrained(folder / family)
    (folder / "recipe.yaml").write_text(yaml.safe_dump(RECIPE))
    return folder / "recipe.yaml"


def train(recipe):
    run.train(recipe, torch.device("cpu"))


def train_on_own_device(recipe):
    run.train(recipe, own_device())


def refusal(recipe):
    with pytest.raises(InputError) as caught:
        train(recipe)
    return str(caught.value)


def printed_by(recipe):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        train(recipe)
    return out.getvalue()


def command(*arguments):
    return subprocess.run(list(map(str, arguments)), capture_output=True, text=True, timeout=400)


def metrics_of(output):
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def results_of(folder):
    lines = [line | {"tokens_per_s": 0, "mfu": 0, "peak_memory": 0} for line in metrics_of(folder)]
    return lines, (folder / "model" / "model.safetensors").read_bytes()


def steps_saved(folder):
    return [int(path.name.partition("-")[2]) for path in sorted(folder.glob("checkpoints/*"))]


def failures_of(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("failures/*"))]


def corpus_of(path, settings, tokenizer, stop_ids=()):
    if settings.max_len == "auto":
        settings = settings.model_copy(update={"max_len": 8192})
    alone = settings.model_copy(update={"path": path, "eval_path": None})
    origins, _ = origins_of(alone, skip=lambda _file: False)
    reading = Tokenization(settings, tokenizer, stop_ids, datetime.date.today(), len(tokenizer))
    return open_corpora(origins, reading)[0]


def rows_of(path, settings, tokenizer):
    corpus = corpus_of(path, settings, tokenizer)
    return corpus.take(range(len(corpus)))


def batch_of(rows, step, size):
    return rows[[shuffled(at, len(rows), 0) for at in range((step - 1) * size, step * size)]]


def documents_in(rows):
    tokens = rows[rows >= 0]
    return tokens.tensor_split((tokens & DOCUMENT_START).nonzero().flatten()[1:])


def mean_loss(model, rows):
    """With each document alone in the model."""
    losses = []
    for marked in documents_in(rows):
        ids = (marked & ID_BITS).long()
        each = F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        losses.append(each[marked[1:] & LABELLED != 0])
    return torch.cat(losses).mean()


def assert_matches_plain_pytorch(recipe):
    model = AutoModelForCausalLM.from_pretrained(recipe.model.name)
    initial = copy.deepcopy(model)
    tokenizer = AutoTokenizer.from_pretrained(recipe.output / "model")
    rows, eval_rows = (
        rows_of(path, recipe.data, tokenizer) for path in (recipe.data.path, recipe.data.eval_path)
    )
    vectors = {name: weight for name, weight in model.named_parameters() if weight.dim() == 1}
    decay, adamw = (
        recipe.optimizer.weight_decay,
        recipe.optimizer.model_dump(include={"betas", "eps"}),
    )
    if recipe.optimizer.name == "muon":
        options = {"adamw": adamw, "no_decay": vectors, "ns_dtype": torch.float32}
        optimizer = sw.optim.muon_with_adamw(model, weight_decay=decay, **options)
    else:
        matrices = [weight for weight in model.parameters() if weight.dim() > 1]
        groups = [{"params": matrices}, {"params": list(vectors.values()), "weight_decay": 0}]
        optimizer = torch.optim.AdamW(groups, weight_decay=decay, **adamw)
    for step, (line, lr) in enumerate(
        zip(metrics_of(recipe.output), LEARNING_RATES, strict=True), 1
    ):
        loss = mean_loss(model, batch_of(rows, step, 7))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
        expected = {"step": step, "loss": loss.item(), "grad_norm": norm.item(), "lr": lr}
        expected["epoch"] = step * 7 / len(rows)
        if step >= 3:
            expected["eval_loss"] = mean_loss(model, eval_rows).item()
        assert line.pop("tokens_per_s") > 0
        assert line.pop("mfu") > 0
        assert line.pop("peak_memory") > 2**17
        imbalances = line.pop("expert_imbalance", [])
        assert len(imbalances) == 2 * hasattr(model.config, "num_experts")
        assert all(1 <= imbalance <= 5 / 2 for imbalance in imbalances)
        assert line == pytest.approx(expected, rel=1e-5)

    exported = AutoModelForCausalLM.from_pretrained(recipe.output / "model")
    ours, theirs, start = (
        torch.nn.utils.parameters_to_vector(one.parameters()) for one in (exported, model, initial)
    )
    assert relative_error(ours - start, theirs - start) < 1e-3
