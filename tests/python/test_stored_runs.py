"""Runs of format 1, which commit 0f7147a stopped after three steps, resume in this release.

`losses.json` has what that commit gave for the same recipes when nothing stopped it.
"""

import json
import shutil
from pathlib import Path

import pytest

from shardwise._train.recipe_file import load_recipe
from training import metrics_of, printed_by, refusal

STORED = Path(__file__).parent / "fixtures" / "runs-v1"
LOSSES = json.loads((STORED / "losses.json").read_text())
NOTE = "it goes on with the right ones"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED, tmp_path / "project")


def losses_of(recipe):
    return [line["loss"] for line in metrics_of(recipe.output)]


@pytest.mark.parametrize(("name", "size"), [("defaults", 1), ("lora", 2), ("muon", 2)])
def test_a_run_on_the_right_tokens_gives_the_losses_that_it_would_have(ranks, folder, name, size):
    recipe = load_recipe(folder / f"{name}.yaml")
    shown = ranks.run(size, printed_by, recipe)[0]
    assert "resume  from step 3" in shown
    assert "note" not in shown
    assert losses_of(recipe) == pytest.approx(LOSSES[name], rel=1e-5)
    # Its own checkpoints keep the defaults that it began with.
    assert f"done    all {len(LOSSES[name])} steps" in ranks.run(1, printed_by, recipe)[0]


def test_a_run_on_chats_that_were_cut_goes_on_with_whole_ones(ranks, folder):
    recipe = load_recipe(folder / "cut.yaml")
    shown = ranks.run(2, printed_by, recipe)[0]
    assert NOTE in shown
    assert "rows of 128 (6 longer" in shown
    losses = losses_of(recipe)
    assert (len(losses), losses[:3]) == (20, LOSSES["cut"][:3])
    assert losses[3] != pytest.approx(LOSSES["cut"][3], rel=1e-5)


def test_its_template_may_be_replaced(ranks, folder):
    template = (folder / "base" / "chat_template.jinja").read_text()
    (folder / "other.jinja").write_text(f"!{template}")
    recipe = load_recipe(folder / "muon.yaml", [f"--model.chat_template={folder / 'other.jinja'}"])
    assert NOTE in ranks.run(1, printed_by, recipe)[0]


@pytest.mark.parametrize("name", LOSSES)
def test_other_data_is_still_refused(ranks, folder, name):
    recipe = load_recipe(folder / f"{name}.yaml")
    recipe.data.path.write_text(recipe.data.path.read_text().replace("lamp", "boat", 1))
    assert all("gives other tokens" in text for text in ranks.run(2, refusal, recipe))


def test_a_held_out_file_that_was_trained_on_is_left_out_from_here_on(ranks, folder):
    lines = (folder / "texts.jsonl").read_text().splitlines(keepends=True)
    (folder / "data").mkdir()
    (folder / "data" / "train.jsonl").write_text("".join(lines[:12]))
    (folder / "data" / "valid.jsonl").write_text("".join(lines[12:]))
    data = f"--data={{path: {folder / 'data'}, eval_path: {folder / 'data' / 'valid.jsonl'}}}"
    shown = ranks.run(1, printed_by, load_recipe(folder / "defaults.yaml", [data]))[0]
    assert "of 12 documents" in shown
    assert NOTE in shown
