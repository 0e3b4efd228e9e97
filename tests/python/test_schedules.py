"""The rate at each step, the default rates, and what decays."""

import re
from unittest import mock

import pytest
import torch
import transformers

from model_folders import recipe_for, stored_in
from shardwise._train.progress import schedule_for
from shardwise._train.recipe import Optimizer
from shardwise._train.recipe_file import load_recipe
from training import assert_matches_plain_pytorch, metrics_of, printed_by, refusal, train

FULL, LORA = 1e-4, 1e-3


def rates(steps, **settings):
    schedule = schedule_for(Optimizer(lr=2, **settings), steps)
    return [schedule.at(step, steps) for step in range(1, steps + 1)]


@pytest.mark.parametrize(
    ("settings", "name", "options"),
    [
        ({"schedule": "linear"}, "linear", {}),
        ({"schedule": "cosine", "min_lr": 0.5}, "cosine_with_min_lr", {"min_lr": 0.5}),
        (
            {"schedule": "wsd", "min_lr": 0.5},
            "warmup_stable_decay",
            {"num_decay_steps": 8, "decay_type": "linear", "min_lr_ratio": 0.25},
        ),
    ],
)
def test_the_decay_is_that_of_transformers(settings, name, options):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2)
    theirs = transformers.get_scheduler(name, optimizer, 4, 37, options).lr_lambdas[0]
    expected = [0.5, 1, 1.5, 2, *(2 * theirs(done) for done in range(4, 37))]
    assert rates(37, warmup=0.1, **settings) == pytest.approx(expected, rel=1e-12)


def test_steps_and_fractions():
    assert rates(30, warmup=0.1)[:4] == pytest.approx(
        [2 / 3, 4 / 3, 2, 2]
    )  # Not 3.0000000000000004.
    assert rates(3, warmup="1") == rates(3, warmup="1.0") == rates(3, min_lr=1) == [2, 2, 2]
    assert rates(6, schedule="wsd", decay=4) == [2, 2, 2, 1.5, 1, 0.5]
    assert rates(4, schedule="wsd", warmup=2, decay=99) == [1, 2, 2, 1]


@pytest.mark.parametrize(
    ("size", "options"),
    [(1, []), (2, ["--parallel.pipeline=2"]), (2, ["--optimizer.name=muon"])],
)
def test_betas_eps_and_decay_match_plain_pytorch(ranks, recipe_path, tmp_path, size, options):
    settings = "--optimizer={betas: [0.5, 0.7], eps: 1e-3, weight_decay: 20}"
    model = f"--model.name={recipe_path.parent / 'gpt2'}"
    recipe = load_recipe(recipe_path, [f"--output={tmp_path}", model, settings, *options])
    ranks.run(size, train, recipe)
    assert_matches_plain_pytorch(recipe)


def test_a_setting_that_does_nothing_is_pointed_out(ranks, recipe_path, tmp_path):
    idle = "--optimizer={warmup: 100, min_lr: 1e-5, decay: 0.5}"
    shown = ranks.run(1, printed_by, recipe_for(recipe_path.parent / "llama", tmp_path, idle))[0]
    assert re.findall(r"warning optimizer\.(\w+)", shown) == ["warmup", "min_lr", "decay"]


def train_decaying_all(recipe):
    """As the release that began the run did."""
    with mock.patch("shardwise._train.optimizer.norms_and_biases", return_value=set()):
        train(recipe)


def test_a_run_that_decayed_its_norms_goes_on_so(ranks, recipe_path, tmp_path):
    def norm_after(name, *stages):
        for function, steps in stages:
            options = "--optimizer.weight_decay=10", f"--train.steps={steps}"
            ranks.run(
                1, function, recipe_for(recipe_path.parent / "llama", tmp_path / name, *options)
            )
        return stored_in(tmp_path / name / "out" / "model")["model.norm.weight"]

    resumed = norm_after("resumed", (train_decaying_all, 2), (train, 4))
    assert torch.equal(resumed, norm_after("old", (train_decaying_all, 4)))
    assert resumed.mean() < 0.8 * norm_after("new", (train, 4)).mean()


def train_with_other_default_rates(recipe):
    with mock.patch.multiple(
        "shardwise._train.inputs", _RATE_FOR_ALL_WEIGHTS=1, _RATE_FOR_ADAPTERS=1
    ):
        return printed_by(recipe)


def test_the_default_rate_suits_the_method_and_stays_with_its_run(ranks, recipe_path, tmp_path):
    def rates_of(name, model, *options):
        for function, steps in ((train, 1), (train_with_other_default_rates, 2)):
            given = [*options, "--optimizer.lr=auto", f"--train.steps={steps}"]
            ranks.run(1, function, recipe := recipe_for(model, tmp_path / name, *given))
        return [line["lr"] for line in metrics_of(recipe.output)]

    base = recipe_path.parent / "llama"
    assert rates_of("full", base) == [FULL, FULL]
    assert rates_of("lora", base, "--model.lora={}") == [LORA, LORA]
    assert rates_of("more", tmp_path / "lora" / "out" / "adapter") == [LORA, LORA]
    floor = recipe_for(base, tmp_path / "floor", "--optimizer.lr=auto", "--optimizer.min_lr=0.01")
    assert f"min_lr (0.01) is above optimizer.lr ({FULL})" in ranks.run(1, refusal, floor)[0]
