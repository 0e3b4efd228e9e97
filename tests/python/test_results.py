"""What a run leaves: the export in a dtype, the best weights, the card and the picture."""

import re
import shutil
from unittest import mock

import pytest
import torch
import yaml
from huggingface_hub import ModelCard
from matplotlib.image import imread
from transformers import AutoModelForCausalLM, AutoTokenizer

from model_folders import saved, stored_in
from shardwise._cli.main import main
from shardwise._train.recipe_file import load_recipe
from shardwise._train.trainer import Trainer
from training import mean_loss, metrics_of, printed_by, refusal, rows_of, train


@pytest.fixture
def recipe(recipe_path, tmp_path):
    return lambda *options: load_recipe(recipe_path, [f"--output={tmp_path / 'out'}", *options])


def eval_loss_of(folder, recipe):
    rows = rows_of(recipe.data.eval_path, recipe.data, AutoTokenizer.from_pretrained(folder))
    return mean_loss(AutoModelForCausalLM.from_pretrained(folder), rows).item()


@pytest.mark.parametrize("options", [[], ["--model.lora={}"]])
def test_another_dtype_is_exported_without_training_again(ranks, recipe, tmp_path, options):
    ranks.run(2, train, recipe(*options))
    folder = tmp_path / "out" / "model"
    exact = stored_in(folder)
    for name, dtype in (("bf16", torch.bfloat16), ("float16", torch.float16)):
        assert (
            "step 4/4"
            not in ranks.run(2, printed_by, recipe(*options, f"--export.dtype={name}"))[0]
        )
        torch.testing.assert_close(
            stored_in(folder), {k: v.to(dtype) for k, v in exact.items()}, rtol=0, atol=0
        )
        assert AutoModelForCausalLM.from_pretrained(folder).dtype == dtype
    assert main(["export", str(folder.parent), str(tmp_path / "again"), "--dtype=bfloat16"]) == 0
    assert {tensor.dtype for tensor in stored_in(tmp_path / "again").values()} == {torch.bfloat16}


def test_values_that_float16_cannot_hold_are_refused(ranks, recipe, recipe_path, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(recipe_path.parent / "llama")
    model.model.embed_tokens.weight.data[-1] = 1e6
    given = f"--model.name={saved(model, tmp_path / 'large')}"
    for message in ranks.run(2, refusal, recipe(given, "--export.dtype=float16")):
        assert "embed_tokens.weight has values that float16 cannot hold" in message
    assert (
        "resume  from step 4" in ranks.run(1, printed_by, recipe(given, "--export.dtype=bf16"))[0]
    )


def printed_with_eval_losses(recipe, losses):
    with mock.patch.object(Trainer, "evaluate", side_effect=losses):
        return printed_by(recipe)


def test_the_best_weights_are_exported_though_no_checkpoint_was_due(ranks, recipe, tmp_path):
    def run(steps, losses, *options):
        given = "--train.eval_every=1", "--checkpoint.keep=1", "--optimizer.schedule=constant"
        one = recipe(*given, f"--train.steps={steps}", *options)
        shown = ranks.run(2, printed_with_eval_losses, one, losses)[0]
        return shown, stored_in(one.output / "model")["model.embed_tokens.weight"]

    _, second = run(2, [9] * 3, f"--output={tmp_path / 'two'}")
    _, sixth = run(6, [9] * 7, f"--output={tmp_path / 'six'}")
    shown, exported = run(4, [9, 3, 2, float("nan"), 4], "--export.which=best")
    assert "best    step 2, with an evaluation loss of 2.0000" in shown
    assert torch.equal(exported, second)
    assert torch.equal(run(5, [2.5], "--export.which=best")[1], second)
    assert "It took 5 steps" in (tmp_path / "out/model/README.md").read_text()
    assert torch.equal(run(7, [1, 1.5], "--export.which=best")[1], sixth)
    assert sorted(path.name[-1] for path in tmp_path.glob("out/checkpoints/*")) == ["6", "7"]

    # Losses on other data cannot be compared with those before.
    (tmp_path / "other.txt").write_text("other words")
    other = f"--data.eval_path={tmp_path / 'other.txt'}"
    assert "best    step 8" in run(9, [7, 8], "--export.which=best", other)[0]


def test_the_baseline_is_printed_and_in_the_card_also_after_a_resume(
    ranks, recipe, recipe_path, tmp_path
):
    base = shutil.copytree(recipe_path.parent / "llama", tmp_path / "a `b` <i>\n# c")
    (base / "README.md").write_text(original := "---\nlicense: mit\nlanguage: [no]\n---\nTerms")
    first = recipe(f"--model.name={base}", "--model.lora={}")
    shown = ranks.run(2, printed_by, first)[0]
    baseline = f"{eval_loss_of(base, first):.4f}"
    assert shown.index(f"evaluation loss is {baseline}") < shown.index("step 1/4")
    longer = recipe(f"--model.name={base}", "--model.lora={}", "--train.steps=6")
    assert "(the baseline)" not in ranks.run(1, printed_by, longer)[0]
    metrics = metrics_of(longer.output)
    assert [line["step"] for line in metrics] == [1, 2, 3, 4, 5, 6]

    card = ModelCard.load(longer.output / "model" / "README.md")
    assert (card.data.license, card.data.language, card.data.base_model) == ("mit", ["no"], None)
    assert (longer.output / "model" / "README.base.md").read_text() == original
    assert f"| Before training (baseline) |  | {baseline} |" in card.text
    assert f"| {metrics[-1]['loss']:.4f} | {metrics[-1]['eval_loss']:.4f} |" in card.text
    assert "`` a `b` <i>\\n# c ``" in card.text
    assert str(tmp_path.parent) not in card.text
    shown = yaml.safe_load(re.search("```yaml\n(.*)```", card.text, re.DOTALL)[1])
    assert (shown["optimizer"]["lr"], shown["data"]["path"]) == (1e-3, "train.jsonl")
    of_adapters = ModelCard.load(longer.output / "adapter" / "README.md").data
    assert (of_adapters.library_name, of_adapters.license) == ("peft", "mit")

    ranks.run(1, train, recipe(f"--model.name={longer.output}/model", f"--output={tmp_path}/next"))
    assert (tmp_path / "next/model/README.base.md").read_text() == original
    assert (tmp_path / "next/model/README.base2.md").read_text() == card.content


def test_the_picture_follows_the_run_and_spares_a_users_own(ranks, recipe, tmp_path):
    path = tmp_path / "out" / "loss.png"
    ranks.run(2, train, recipe())
    picture = imread(path)
    for colour in ([0x1F, 0x77, 0xB4], [0xFF, 0x7F, 0x0E]):  # Matplotlib's first two.
        assert ((picture[..., :3] * 255).round() == colour).all(-1).sum() > 100
    ranks.run(1, train, recipe("--train.steps=5"))
    assert (imread(path) != picture).any()
    path.write_text("mine")
    assert "losses are not drawn" in ranks.run(1, printed_by, recipe("--train.steps=6"))[0]
    assert path.read_text() == "mine"


def test_long_work_is_announced_in_a_log(ranks, recipe, tmp_path):
    (tmp_path / "new.txt").write_text("words that no cache has")
    shown = ranks.run(2, printed_by, recipe(f"--data.path={tmp_path / 'new.txt'}"))
    assert sorted("tokenising" in text and "new.txt" in text for text in shown) == [False, True]
    assert re.search("^loading the weights$.*^exporting to ", shown[0], re.MULTILINE | re.DOTALL)
    assert "\r" not in "".join(shown)
