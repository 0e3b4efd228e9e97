"""Folders of small models, short runs on them, and the loss that transformers gives."""

import functools
import json

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from shardwise._train.recipe_file import load_recipe
from training import metrics_of, small_tokenizer, train

TEXT = "the name of a class"
VOCABULARY = 303

tokenizer = functools.cache(small_tokenizer)


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return folder


def stored_in(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def recipe_for(model, folder, *overrides, record=None):
    """Two steps on one record, with the output in `folder`."""
    folder.mkdir(exist_ok=True)
    (folder / "train.jsonl").write_text(json.dumps(record or {"text": TEXT}) + "\n")
    recipe = {
        "model": {"name": str(model), "dtype": "float32"},
        "data": {"path": "train.jsonl", "seq_len": 32},
        "train": {"steps": 2, "global_batch": 2, "micro_batch": 1},
        "optimizer": {"lr": 1e-2},
        "output": "out",
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return load_recipe(folder / "recipe.yaml", list(overrides))


def losses_of(recipe):
    return [line["loss"] for line in metrics_of(recipe.output)]


@torch.no_grad()
def loss_of(model):
    ids = torch.tensor([[*tokenizer()(TEXT).input_ids, tokenizer().eos_token_id]])
    logits = model.eval()(input_ids=ids, use_cache=False).logits[0, :-1]
    return pytest.approx(torch.nn.functional.cross_entropy(logits, ids[0, 1:]).item(), rel=2e-5)


def assert_goes_in_and_comes_out(ranks, size, reference, model, folder, *overrides):
    """The first loss is that of `reference`, and an export has the loss of the step after it.

    Returns the output of the run, which ends with one more step and export.
    """
    recipe = recipe_for(model, folder, *overrides)
    ranks.run(size, train, recipe)
    exported = loss_of(AutoModelForCausalLM.from_pretrained(recipe.output / "model"))
    ranks.run(size, train, recipe_for(model, folder, *overrides, "--train.steps=3"))
    first, _, third = losses_of(recipe)
    assert first == loss_of(reference)
    assert third == exported != first
    return recipe.output
