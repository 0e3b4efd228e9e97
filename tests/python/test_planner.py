"""`shardwise plan`, and how the trainer takes the planner's choice."""

import contextlib
import io
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import LlamaConfig

from model_folders import losses_of, tokenizer
from shardwise import _C
from shardwise._cli import launch
from shardwise._cli.failure import Failure
from shardwise._cli.main import main
from shardwise._distributed import cores
from shardwise._planner import hardware, measuring
from shardwise._planner.cluster import Rates
from shardwise._train import out_of_memory, preparation
from shardwise._train.recipe_file import load_recipe
from shardwise._train.trainer import Trainer
from shardwise._utils.sizes import parse_size
from shardwise.errors import Error, InputError
from training import (
    SHARDWISE,
    TEXTS,
    assert_matches_plain_pytorch,
    command,
    printed_by,
    refusal,
    train,
)

RATES = Rates(1e11, 1e11, 5e10, 1e10, 1e10, 5e8, 3e4, 1e9)
AUTO = "--train.micro_batch=auto"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A recipe for a model of 200 million parameters, whose folder has no weights."""
    folder = tmp_path_factory.mktemp("large")
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8}
    config = LlamaConfig(**sizes, num_hidden_layers=16, vocab_size=303, dtype="bfloat16")
    for part in (config, tokenizer()):
        part.save_pretrained(folder / "model")
    (folder / "text.txt").write_text(" ".join(TEXTS * 40))
    recipe = {
        "model": {"name": "model", "dtype": "float32"},
        "data": {"path": "text.txt", "seq_len": 2048},
        "output": "out",
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder / "recipe.yaml"


@pytest.fixture
def plan(capsys, monkeypatch):
    """Runs the command in this process, on four cores that need no measuring."""

    def measured(_device, _dtype, _quantize, _ranks, threads):
        return Rates(*(rate * threads for rate in RATES))

    monkeypatch.setattr(hardware, "measured_rates", measured)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4))
    monkeypatch.setattr(_C, "cpu_quota", lambda: None)

    def call(recipe, *options, as_json=True, code=0):
        with mock.patch.dict(os.environ):
            os.environ.pop("OMP_NUM_THREADS", None)
            assert main(["plan", str(recipe), *options, *["--json"] * as_json]) == code
        out, err = capsys.readouterr()
        return err if code else json.loads(out) if as_json else out

    return call


def option_in(layout, key):
    return next(one.partition("=")[2] for one in layout["overrides"] if one.startswith(f"--{key}="))


def test_a_plan_needs_no_weights_and_has_the_state_that_a_run_would(plan, large):
    found = plan(large, "--memory=64GiB", "--checkpoint.keep=3", "--train.steps=1000")
    chosen, weights = found["chosen"], 4 * (16 * (4 * 1024**2 + 3 * 1024 * 2816) + 2 * 303 * 1024)
    assert found["fits"]
    assert chosen == found["candidates"][0]
    assert chosen["ranks"] * chosen["threads"] == 4
    assert chosen["peak_bytes"] == sum(chosen["memory"].values())
    assert chosen["memory"]["weights"] == pytest.approx(weights, rel=1e-3)
    assert chosen["memory"]["optimizer"] == pytest.approx(2 * weights, rel=1e-3)
    assert chosen["run_seconds"] == pytest.approx(1000 * chosen["step_seconds"])
    assert 1 < chosen["step_seconds"] / (6 * weights / 4 * 8 * 2048 / 4e11) < 1.5
    assert found["checkpoint_bytes"] == pytest.approx(3 * weights, rel=1e-3)
    assert found["disk_bytes"] == pytest.approx(13 * weights, rel=1e-3)
    assert option_in(chosen, "memory.recompute") == "false"
    assert not (large.parent / "out").exists()


def test_keys_that_are_set_stay_and_less_memory_means_more_recomputation(plan, large):
    options = "--parallel.tensor=2", "--train.micro_batch=1", "--nproc=2"
    counts = []
    for size in ("6GiB", "5GiB"):
        found = plan(large, *options, f"--memory={size}")
        assert found["chosen"]["peak_bytes"] * 1.05 <= parse_size(size)
        counts.append(int(option_in(found["chosen"], "memory.recompute")))
        for layout in found["candidates"]:
            recipe = load_recipe(large, [*options[:2], *layout["overrides"][1:]])
            assert (recipe.parallel.tensor, recipe.train.micro_batch) == (2, 1)
    assert 0 < counts[0] < counts[1] < 16


def test_if_nothing_fits_each_piece_of_advice_does(plan, large):
    limit = "--memory.limit=4400MiB"
    found = plan(large, limit, "--nproc=1")
    assert not found["fits"]
    assert found["missing_bytes"] == pytest.approx(
        1.05 * found["chosen"]["peak_bytes"] - found["limit_bytes"], abs=1
    )
    kinds = [one.partition(",")[0] for one in found["advice"]]
    assert kinds == ["LoRA", "LoRA on quantised weights", "shorter rows", "more ranks"]
    for advice in found["advice"]:
        hosts = [f"--hosts={count}" for count in re.findall(r"(\d+) host", advice)]
        assert plan(large, limit, "--nproc=1", *hosts, *advice.partition(": ")[2].split())["fits"]


def test_advice_has_fewer_ranks_and_changes_together_and_is_never_empty(plan, large):
    def advice_for(size, *options):
        return plan(large, f"--memory={size}", *options)["advice"]

    [fewer] = advice_for("5GiB", "--nproc=16")
    assert re.match("other settings.*--nproc=1 ", fewer)
    assert "shorter rows and nf4" in advice_for("1300MiB", "--nproc=1")[0]
    assert advice_for("100MiB", "--nproc=1")[0].startswith("more memory or a smaller model")


def test_a_plan_for_other_hardware_says_that_it_is_an_estimate(plan, large, tmp_path):
    options = "--hosts=4", "--train.global_batch=64"
    text = plan(large, "--cluster=h100", *options, as_json=False)
    assert "4 host(s), H100 SXM 80 GB" in text
    assert "these are estimates" in text
    assert re.search(r"\n32 rank\(s\).* GiB .*\nchosen  --", text, re.DOTALL)

    docs = Path(__file__).parents[2] / "docs" / "planner.md"
    (tmp_path / "own.yaml").write_text(re.search(r"```yaml\n(.*?)```", docs.read_text(), re.S)[1])
    names = "h100", "a100", tmp_path / "own.yaml"
    seconds = [plan(large, f"--cluster={one}", *options)["chosen"]["step_seconds"] for one in names]
    assert seconds == sorted(seconds)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--hosts=0"], "--hosts must be at least 1"),
        (["--hosts=9000", "--cluster=h100"], "at most 65,536 ranks"),
        (["--nproc=16", "--cluster=h100"], "--nproc is for each host.* at most 8"),
        (["--memory=0"], "--memory must be more than 0"),
        (["--cluster=b200"], "--cluster takes a100, h100 or a YAML file"),
        (["--cluster=RECIPE"], "devices_per_host: Field required"),
        (["--nproc=2", "--parallel.tensor=3"], "parallel.tensor"),
        (["--parallel.expert=2"], "has no experts"),
        (["--memory.recompute=17"], "has 16 blocks"),
        (["--memory.recompute=half"], "true, false, auto or a number of blocks"),
    ],
)
def test_bad_input_is_refused(plan, large, options, message):
    options = [one.replace("RECIPE", str(large)) for one in options]
    assert re.search(message, plan(large, *options, "--data.seq_len=8", code=2))


def test_a_containers_quota_counts_and_not_only_its_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(_C, "cpu_quota", lambda: 5.5)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert hardware.Hardware(torch.device("cpu"), 0).rank_counts() == [1, 2, 3, 6]
    assert cores.threads_for(2) == 3


def test_a_run_that_cannot_fit_is_refused_before_it_looks_for_weights(ranks, large, tmp_path):
    recipe = load_recipe(large, ["--memory.limit=3GiB", f"--output={tmp_path}"])
    first, second = ranks.run(2, refusal, recipe)
    assert first == second
    assert re.search(r"needs [\d.]+ GiB on a host that has 3.00 GiB.*optimizer 1.5\d GiB", first)
    assert "--model.lora.rank=8" in first


def _recomputed_blocks(recipe):
    found, step = [], Trainer.step

    def spy(trainer, *args):
        found[:] = [block.gradient_checkpointing for block in trainer.model.model.layers]
        return step(trainer, *args)

    with mock.patch.object(Trainer, "step", spy):
        train(recipe)
    return found


def test_some_blocks_can_be_recomputed(ranks, recipe_path, tmp_path):
    recipe = load_recipe(recipe_path, ["--memory.recompute=1", f"--output={tmp_path}"])
    assert ranks.run(2, _recomputed_blocks, recipe) == [[True, False]] * 2
    assert_matches_plain_pytorch(recipe)


def _printed_without_timing(recipe, operators):
    """With slow calls, large microbatches are better."""
    nominal = hardware._NOMINAL_CPU._replace(operators=operators, weight_bytes=1e30)
    with (
        mock.patch.object(hardware, "measured_rates", side_effect=AssertionError),
        mock.patch.object(hardware, "_NOMINAL_CPU", nominal._replace(memory_bytes=1e30)),
    ):
        return printed_by(recipe)


def test_the_choice_is_printed_and_recorded_and_kept_on_as_many_ranks(ranks, recipe_path, tmp_path):
    def resumed(count, steps, operators, output="out"):
        options = [AUTO, f"--train.steps={steps}", "--optimizer.schedule=constant"]
        recipe = load_recipe(recipe_path, [*options, f"--output={tmp_path / output}"])
        [text, *_] = ranks.run(count, _printed_without_timing, recipe, operators)
        rows = json.loads((recipe.output / "plan.json").read_text())["settings"][
            "train.micro_batch"
        ]
        assert f"plan    micro_batch {rows}, no recomputation; about " in text
        return rows, losses_of(recipe)

    assert resumed(1, 1, operators=1)[0] == 7
    assert resumed(1, 2, operators=1e30) == resumed(1, 2, operators=1, output="unbroken")
    assert resumed(2, 3, operators=1e30)[0] <= 4


def test_a_resume_chooses_a_key_that_was_set_before(ranks, recipe_path, tmp_path):
    options = [AUTO, "--optimizer.schedule=constant", f"--output={tmp_path}"]
    for steps, recompute, printed in (
        (1, "true", "recompute all"),
        (2, "auto", "no recomputation"),
    ):
        more = [f"--train.steps={steps}", f"--memory.recompute={recompute}"]
        [text] = ranks.run(1, printed_by, load_recipe(recipe_path, options + more))
        assert printed in text


def test_parallel_auto_takes_the_plans_layout_and_rank_count(recipe_path, tmp_path, capsys):
    options = ["--parallel=auto", "--parallel.tensor=2", AUTO, f"--output={tmp_path}"]
    outcome = command(*SHARDWISE, recipe_path, *options)
    assert outcome.returncode == 0, outcome.stderr
    assert_matches_plain_pytorch(load_recipe(recipe_path, options))
    recorded = json.loads((tmp_path / "plan.json").read_text())

    # The rates that the run has measured are in the cache.
    with mock.patch.dict(os.environ), mock.patch.object(measuring, "_measure") as measure:
        assert main(["plan", str(recipe_path), *options, "--json"]) == 0
    measure.assert_not_called()
    chosen = json.loads(capsys.readouterr().out)["chosen"]
    assert (recorded["ranks"], recorded["peak_bytes"]) == (chosen["ranks"], chosen["peak_bytes"])
    assert recorded["settings"]["parallel.tensor"] == 2


def _failure_of_a_huge_step(recipe):
    def step(*_):
        torch.empty(2**50, dtype=torch.uint8)

    with mock.patch.object(Trainer, "step", step), pytest.raises(Error) as caught:
        train(recipe)
    return str(caught.value)


def test_running_out_of_memory_says_what_held_it_and_what_to_change(ranks, recipe_path, tmp_path):
    recipe = load_recipe(recipe_path, [f"--output={tmp_path}"])
    [message] = ranks.run(1, _failure_of_a_huge_step, recipe)
    advice = r"planned to take .* weights .* activations .*--train.micro_batch=1 and --memory.recom"
    assert re.search(f"rank 0 has run out of memory.*can't allocate memory.*{advice}", message)

    killed = Failure("rank 1 was killed by SIGKILL; was it out of memory?", is_killed=True)
    with (
        mock.patch.object(launch, "Supervisor") as supervisor,
        mock.patch.object(launch, "_prepare_to_fork"),
    ):
        supervisor().run.return_value = killed
        assert re.search(advice, launch.start_ranks(launch.Request(recipe, nproc=2)).message)

    # A process that the kernel kills has its watcher speak for it, and one that a user kills not.
    counters = tmp_path / "vmstat"
    script = f"""
import os, pathlib, runpy, sys
counters = pathlib.Path({str(counters)!r})
watched = runpy.run_path({out_of_memory.__file__!r})["watched"]
with watched(counters.with_name("plan.json"), counters):
    counters.write_text(f"oom_kill {{sys.argv[1]}}")
    os.kill(os.getpid(), {signal.SIGKILL.value})
"""
    for kills, is_explained in (("3", False), ("4", True)):
        counters.write_text("pgfault 7\noom_kill 3\n")
        outcome = subprocess.run([sys.executable, "-c", script, kills], capture_output=True)
        assert bool(re.search(advice, outcome.stderr.decode())) == is_explained


def _dry_run(recipe):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        preparation.dry_run(recipe, 1, "cpu")
    return out.getvalue()


def test_a_dry_run_only_warns_that_it_would_not_fit(ranks, large):
    [text] = ranks.run(1, _dry_run, load_recipe(large, ["--memory.limit=1GiB"]))
    assert "warning the run would not fit on this machine: it needs" in text


def test_parallel_takes_no_other_word_than_auto(large):
    with pytest.raises(InputError, match="parallel must hold keys"):
        load_recipe(large, ["--parallel=best"])
