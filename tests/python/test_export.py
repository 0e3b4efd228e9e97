import json
import shutil

import peft
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwise as sw
from checkpoints import flip_bit, laid_out
from families import model_of, tokens
from model_folders import stored_in
from shardwise._cli.main import main
from shardwise._train.recipe_file import load_recipe
from training import TEXTS, metrics_of, small_tokenizer, train


def export(*arguments):
    return main(["export", *map(str, arguments)])


def save_sharded(family, path):
    sw.checkpoint.save(path, laid_out(model_of(family), "fsdp2" if family == "llama" else "fsdp"))


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "mixtral", "deepseek_v3"])
def test_the_files_are_those_that_transformers_writes(ranks, tmp_path, family):
    ranks.run(3, save_sharded, family, tmp_path / "checkpoint")
    assert export(tmp_path / "checkpoint", tmp_path / "ours", "--max-shard-size=30kB") == 0
    model = model_of(family).eval()
    model.save_pretrained(tmp_path / "theirs")
    stored = stored_in(tmp_path / "ours")
    assert_close(stored, stored_in(tmp_path / "theirs"), rtol=0, atol=0)
    index = json.loads((tmp_path / "ours" / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == stored.keys()
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    assert_close(loaded(tokens()).logits, model(tokens()).logits)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"target_modules": ["c_attn"], "use_rslora": True}),
        ("llama", {"target_modules": ["q_proj", "embed_tokens"]}),
        ("llama", {"target_modules": ["v_proj"], "use_dora": True}),
        ("llama", {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "norm"]}),
        ("gpt2", {"target_modules": ["c_attn"], "bias": "all"}),
        ("qwen3_moe", {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
    ],
)
def test_adapters_are_merged_and_written_alone(tmp_path, family, settings):
    config = peft.LoraConfig(r=2, init_lora_weights=False, **settings)
    model = peft.get_peft_model(model_of(family), config).eval()
    for weight in model.parameters():
        weight.data += 0.01 * weight.requires_grad
    sw.checkpoint.save(tmp_path / "checkpoint", model)
    assert export(tmp_path / "checkpoint", tmp_path / "out") == 0
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    adapted = peft.PeftModel.from_pretrained(model_of(family), tmp_path / "out" / "adapter")
    for loaded in (merged, adapted):
        assert_close(loaded(tokens()).logits, model(tokens()).logits, rtol=1e-3, atol=1e-4)


def test_adapters_that_were_exported_train_on(ranks, recipe_path, tmp_path):
    first = load_recipe(recipe_path, ["--model.lora.rank=3", f"--output={tmp_path / 'a'}"])
    ranks.run(2, train, first)
    options = [f"--model.name={first.output / 'adapter'}", "--optimizer.lr=0"]
    second = load_recipe(recipe_path, [*options, f"--output={tmp_path / 'b'}"])
    ranks.run(3, train, second)
    losses = [metrics_of(recipe.output)[-1]["eval_loss"] for recipe in (first, second)]
    assert losses[1] == pytest.approx(losses[0], rel=1e-6)
    assert_close(stored_in(second.output / "adapter"), stored_in(first.output / "adapter"))


def test_a_runs_checkpoint_needs_nothing_else(ranks, recipe_path, tmp_path, capsys):
    base = shutil.copytree(recipe_path.parent / "llama", tmp_path / "base")
    recipe = load_recipe(recipe_path, [f"--model.name={base}", f"--output={tmp_path / 'run'}"])
    ranks.run(2, train, recipe)
    shutil.rmtree(base)
    assert export(recipe.output, tmp_path / "out") == 0
    assert_close(stored_in(tmp_path / "out"), stored_in(recipe.output / "model"), rtol=0, atol=0)
    assert AutoTokenizer.from_pretrained(tmp_path / "out")(TEXTS) == small_tokenizer()(TEXTS)

    file = next(recipe.output.glob("checkpoints/*/rank1-*"))
    flip_bit(file, 30)
    sw.checkpoint.save(tmp_path / "linear", torch.nn.Linear(2, 2))
    for source, target, message in [
        (recipe.output, "out", "exists already"),
        (recipe.output, "new", f"{file} is damaged"),
        (tmp_path / "linear", "new", "no Hugging Face model"),
        (tmp_path / "absent", "new", "no checkpoint at"),
    ]:
        assert export(source, tmp_path / target) == 2
        assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["linear", "out", "run"]
