"""The trainer's losses and weights, against plain PyTorch on every layout."""

import contextlib
import copy
import io
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwise as sw
from families import model_of
from models import assert_same_gradients, language_model
from shardwise._C import DOCUMENT_START, ID_BITS, LABELLED, PADDING
from shardwise._nn.lazy_logits import LazyLogits
from shardwise._parallelize.fsdp import shard
from shardwise._parallelize.layout import Layout
from shardwise._train.recipe import Recipe
from shardwise._train.recipe_file import load_recipe
from shardwise._train.trainer import Trainer
from shardwise.errors import InputError
from training import (
    RECIPE,
    assert_matches_plain_pytorch,
    batch_of,
    documents_in,
    mean_loss,
    metrics_of,
    refusal,
    rows_of,
    small_tokenizer,
    train,
    train_on_own_device,
)


def train_without_whole_logits(recipe):
    with mock.patch.object(LazyLogits, "materialized", side_effect=AssertionError):
        train(recipe)


@pytest.mark.parametrize(
    ("family", "hosts", "overrides"),
    [
        *(("llama", size, []) for size in (1, 2, 3, 4)),
        ("gpt2", 3, ["--train.micro_batch=1", "--parallel.pooled=false"]),
        ("qwen3", 4, ["--parallel.replicate=2", "--memory.recompute=true"]),
        ("qwen3_moe", 2, []),
        ("qwen3_moe", 3, ["--memory.activation_budget=48KiB"]),
        ("gpt2", 2, ["--memory.activation_budget=40kB", "--memory.recompute=true"]),
        ("qwen3_moe", 4, ["--optimizer.name=muon", "--parallel.replicate=2"]),
        ("qwen3_moe", 2, ["--parallel.expert=2", "--memory.recompute=true"]),
        ("qwen3_moe", 4, ["--parallel.expert=2", "--optimizer.name=muon"]),
        ("qwen3_moe", 4, ["--parallel={expert: 2, tensor: 2}"]),
        ("qwen3_moe", "aabb", ["--parallel={replicate: 2, expert: 4}"]),
        ("gpt2", 3, ["--parallel.tensor=3"]),
        ("qwen3_moe", 4, ["--parallel.tensor=2", "--optimizer.name=muon"]),
        ("llama", 4, ["--parallel.context=2", "--memory.recompute=true"]),
        ("qwen3", 4, ["--parallel={context: 2, tensor: 2, sequence: true}"]),
        ("llama", "aabb", ["--parallel={replicate: 2, tensor: 2}"]),
        ("gpt2", "aab", ["--optimizer.name=muon"]),
        ("llama", "aab", []),
        ("llama", "aabb", ["--parallel.replicate=2"]),
        ("llama", 2, ["--parallel.pipeline=2", "--memory.activation_budget=48KiB"]),
        ("gpt2", 4, ["--parallel={pipeline: 2, schedule: gpipe}", "--optimizer.name=muon"]),
        ("qwen3_moe", "aabb", ["--parallel={pipeline: 2, expert: 2}", "--memory.recompute=true"]),
    ],
)
def test_training_matches_plain_pytorch(ranks, recipe_path, tmp_path, family, hosts, overrides):
    model = recipe_path.parent / family
    recipe = load_recipe(recipe_path, [f"--output={tmp_path}", f"--model.name={model}", *overrides])
    ranks.run(hosts, train_without_whole_logits, recipe)
    assert_matches_plain_pytorch(recipe)


@pytest.mark.parametrize("family", ["bloom", "gpt_neox", "opt", "mistral"])
def test_packed_documents_stay_apart_in_any_model(ranks, recipe_path, tmp_path, family):
    model, tokenizer = model_of(family, vocab_size=303), small_tokenizer()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / family)
    data = tmp_path / "data.csv"
    data.write_text("prompt,completion\n" + "".join(f"{n}+1=,{n + 1}\n" for n in range(90, 105)))
    options = [f"--model.name={tmp_path / family}", f"--data.path={data}", "--train.steps=1"]
    recipe = load_recipe(recipe_path, [*options, "--data.seq_len=30", f"--output={tmp_path}/out"])
    ranks.run(2, train, recipe)
    expected = mean_loss(model, batch_of(rows_of(data, recipe.data, tokenizer), 1, 7))
    assert metrics_of(recipe.output)[0]["loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("stages", [1, 2])
def test_the_balancing_loss_and_the_loads_are_those_of_all_ranks(
    ranks, recipe_path, tmp_path, stages
):
    folder = recipe_path.parent / "qwen3_moe"
    options = [f"--model.name={folder}", "--train={global_batch: 8, micro_batch: 4, steps: 1}"]
    options += ["--train.balancing_loss=0.5", "--parallel.expert=2", f"--output={tmp_path}"]
    options += [f"--parallel.pipeline={stages}", "--parallel.schedule=gpipe"]
    recipe = load_recipe(recipe_path, options)
    ranks.run(2 * stages, train, recipe)

    model = AutoModelForCausalLM.from_pretrained(folder, router_aux_loss_coef=0.5)
    rows = rows_of(recipe.data.path, recipe.data, AutoTokenizer.from_pretrained(folder))
    marked = pad_sequence(documents_in(batch_of(rows, 1, 8)), True, PADDING)
    batch, is_token = (marked & ID_BITS).long(), marked >= 0
    labels = batch.masked_fill(~is_token, -100)
    output = model(batch, is_token, labels=labels, output_router_logits=True)
    output.loss.backward()
    chosen = model(batch, output_router_logits=True).router_logits
    chosen = [logits[is_token.flatten()] for logits in chosen]
    loads = [logits.topk(2).indices.flatten().bincount(minlength=5).float() for logits in chosen]
    [line] = metrics_of(tmp_path)
    assert line["balancing_loss"] == pytest.approx(output.aux_loss.item(), rel=1e-5)
    assert line["loss"] + 0.5 * line["balancing_loss"] == pytest.approx(output.loss.item())
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    assert line["grad_norm"] == pytest.approx(norm.item(), rel=1e-5)
    assert line["expert_imbalance"] == pytest.approx([float(n.max() / n.mean()) for n in loads])


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_lora_trains_alike_on_any_layout(ranks, recipe_path, tmp_path, family):
    from peft import PeftModel

    base = recipe_path.parent / family
    losses = []
    for size, parallel in [(1, "{}"), (2, "{pipeline: 2}"), (4, "{tensor: 2}")]:
        output = tmp_path / str(size)
        overrides = [f"--output={output}", f"--model.name={base}", f"--parallel={parallel}"]
        ranks.run(size, train, load_recipe(recipe_path, [*overrides, "--model.lora.rank=3"]))
        losses.append([line["loss"] for line in metrics_of(output)])
    assert losses[1:] == 2 * [pytest.approx(losses[0], rel=1e-5)]

    original, merged = map(AutoModelForCausalLM.from_pretrained, (base, output / "model"))
    changed = {
        name
        for (name, p), q in zip(original.named_parameters(), merged.parameters(), strict=True)
        if not torch.equal(p, q)
    }
    in_blocks = {n for n, p in original.named_parameters() if p.dim() == 2 and n.count(".") > 3}
    assert changed == in_blocks
    rows = torch.arange(20)[None]
    adapted = PeftModel.from_pretrained(original, output / "adapter")
    assert_close(adapted(rows).logits, merged(rows).logits)


def test_a_budget_that_one_rank_cannot_meet_stops_all(ranks, recipe_path, tmp_path):
    # Rank 0 has two rows and rank 1 has one. The largest activation of a row takes 4.5 kB.
    overrides = [f"--output={tmp_path}", "--train.global_batch=3"]
    recipe = load_recipe(recipe_path, [*overrides, "--memory.activation_budget=7kB"])
    first, second = ranks.run(2, refusal, recipe)
    assert first == second
    advice = first.partition("set it to ")[2].split()[0]
    ranks.run(
        2, train, load_recipe(recipe_path, [*overrides, f"--memory.activation_budget={advice}"])
    )
    assert len(metrics_of(tmp_path)) == 4


def test_on_accelerator(on_device, recipe_path, tmp_path):
    recipe = load_recipe(recipe_path, [f"--output={tmp_path}"])
    on_device(train_on_own_device, recipe)
    assert_matches_plain_pytorch(recipe)


def test_bfloat16_stays_close_and_repeats_bit_for_bit(ranks, recipe_path, tmp_path):
    for name, dtype in [("a", "bfloat16"), ("b", "bf16"), ("full", "float32")]:
        overrides = [f"--output={tmp_path / name}", f"--model.dtype={dtype}"]
        ranks.run(2, train, load_recipe(recipe_path, overrides))
    a, b, full = ([line["loss"] for line in metrics_of(tmp_path / n)] for n in ("a", "b", "full"))
    assert a == b != full
    assert a == pytest.approx(full, rel=1e-2)
    first, second = ((tmp_path / name / "model/model.safetensors").read_bytes() for name in "ab")
    assert first == second


def train_with_overflows(recipe, steps):
    """On rank 1 alone, the loss of these steps is infinite."""
    step = Trainer.step
    numbers = itertools.count(1)

    def overflowing_step(self, *arguments):
        factor = torch.inf if next(numbers) in steps and dist.get_rank() == 1 else 1
        with self.model.lm_head.register_forward_hook(lambda _, __, logits: logits * factor):
            return step(self, *arguments)

    with (
        mock.patch.object(Trainer, "step", overflowing_step),
        contextlib.redirect_stdout(io.StringIO()) as out,
    ):
        try:
            train(recipe)
        except InputError as error:
            return str(error)
    return out.getvalue()


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_a_non_finite_gradient_skips_the_step(ranks, recipe_path, tmp_path, name):
    def recipe(steps):
        overrides = [
            f"--optimizer.name={name}",
            "--optimizer.schedule=constant",
            f"--train.steps={steps}",
        ]
        return load_recipe(recipe_path, [*overrides, f"--output={tmp_path / str(steps)}"])

    shown, _ = ranks.run(2, train_with_overflows, recipe(3), {3})
    assert "step 3/3  skipped: the gradient norm is nan" in shown
    *good, bad = metrics_of(tmp_path / "3")
    assert (bad["skipped"], bad["loss"], bad["grad_norm"]) == (True, None, None)
    assert not any("skipped" in line for line in good)
    ranks.run(2, train, recipe(2))
    two, three = ((tmp_path / steps / "model/model.safetensors").read_bytes() for steps in "23")
    assert two == three

    for steps, bad, message in [
        (30, {2, 4, 5, 7, 8}, "step 8: 5 of the last 8"),
        (4, {2, 3, 4}, "step 4: 3 of"),
    ]:
        errors = ranks.run(2, train_with_overflows, recipe(steps), bad)
        assert all(f"training diverged at {message}" in error for error in errors)
        assert not (tmp_path / str(steps) / "model").exists()


def check_token_mean(label_counts, micro_batch):
    reference = language_model("llama")
    model = copy.deepcopy(reference)
    shard(model, sw.init_device_mesh("cpu", (dist.get_world_size(),)), torch.float32)
    rows = torch.randint(97, (len(label_counts), 5), dtype=torch.int32)
    for row, count in zip(rows, label_counts, strict=True):
        row[0] |= DOCUMENT_START
        row[1 : count + 1] |= LABELLED
        row[count + 1 :] = PADDING
    expected = mean_loss(reference, rows)
    expected.backward()

    settings = {"train": {"micro_batch": micro_batch, "clip": None}}
    trainer = Trainer(
        model,
        Recipe.model_validate(RECIPE | settings),
        Layout(sw.init_device_mesh("cpu", (dist.get_world_size(),)), stages=[]),
    )
    trainer.probe(rows)
    result = trainer.step(rows, 0, update=lambda _: assert_same_gradients(model, reference))
    assert result.loss == pytest.approx(expected.item(), rel=1e-6)


@pytest.mark.parametrize(
    ("size", "label_counts"),
    [(2, [1, 3]), (1, [1, 3]), (2, [0, 3]), (2, [1, 3, 0, 4]), (3, [1, 3])],
)
def test_the_loss_is_the_mean_over_all_labelled_tokens(ranks, size, label_counts):
    ranks.run(size, check_token_mean, label_counts, 1)
