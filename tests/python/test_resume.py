"""Runs that are stopped, killed or damaged, and go on."""

import contextlib
import datetime
import json
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch.distributed as dist

from checkpoints import flip_bit
from forked_command import Command, status_when
from shardwise._train import checkpoints, output, run_record
from shardwise._train.recipe_file import load_recipe
from shardwise._train.signals import StoppedError
from shardwise._train.status import Status
from shardwise._train.trainer import Trainer
from shardwise._utils import safetensors_file
from training import (
    SHARDWISE,
    TORCHRUN,
    failures_of,
    metrics_of,
    printed_by,
    refusal,
    results_of,
    steps_saved,
    train,
)


def train_until(recipe, calls, number):
    """Rank 0 gets a signal within its `calls`th step."""
    step, countdown = Trainer.step, iter(range(calls - 1, -99, -1))

    def signalled_step(*arguments):
        if next(countdown) == 0 and dist.get_rank() == 0:
            os.kill(os.getpid(), number)
        return step(*arguments)

    with (
        mock.patch.object(Trainer, "step", signalled_step),
        pytest.raises(RuntimeError) if number == signal.SIGKILL else pytest.raises(StoppedError),
    ):
        train(recipe)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (2, []),
        (3, ["--optimizer.name=muon", "--model.dtype=bfloat16"]),
        (4, ["--parallel.tensor=2", "--model.lora={rank: 2, dropout: 0.1}"]),
        (2, ["--parallel.pipeline=2"]),
    ],
)
def test_a_run_killed_twice_equals_an_unbroken_one(ranks, project, size, options):
    options = [*options, "--train.steps=11"]
    whole, broken = (
        load_recipe(project, [*options, f"--output={project.parent / n}"]) for n in "ab"
    )
    ranks.run(size, train, whole)
    for calls in (6, 2):
        ranks.run(size, train_until, broken, calls, signal.SIGKILL, victim=0)
    ranks.run(size, train_until, broken, 3, signal.SIGTERM)
    assert steps_saved(broken.output)[-1] == len(metrics_of(broken.output)) >= 5
    ranks.run(size, train, broken)
    assert results_of(broken.output) == results_of(whole.output)
    assert steps_saved(broken.output) == [10, 11]


def train_with_slow_saves(recipe):
    """Returns how many weights the saves have read where they lie."""
    write, save, borrowed = safetensors_file.Writer.write, checkpoints.start_save, []

    def slowly(*arguments):
        time.sleep(0.005)
        write(*arguments)

    def noting(path, model, *arguments, **options):
        addresses.update(weight.to_local().data_ptr() for weight in model.parameters())
        return save(path, model, *arguments, **options)

    def read(tensor):
        borrowed.append(tensor.data_ptr() in addresses)
        return bytes_of(tensor)

    addresses, bytes_of = set(), safetensors_file.bytes_of
    with (
        mock.patch.object(safetensors_file.Writer, "write", slowly),
        mock.patch.object(safetensors_file, "bytes_of", read),
        mock.patch.object(checkpoints, "start_save", noting),
    ):
        train(recipe)
    return sum(borrowed)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_save_copies_no_weights_and_the_next_update_waits_for_it(ranks, project, optimizer):
    recipe = load_recipe(project, [f"--optimizer.name={optimizer}"])
    assert min(ranks.run(2, train_with_slow_saves, recipe)) > 20
    wanted = results_of(recipe.output)
    shutil.rmtree(recipe.output / "checkpoints/step-00000004")
    ranks.run(2, train, recipe)
    assert results_of(recipe.output) == wanted


def test_on_another_layout_it_does_to_rounding(ranks, recipe_path, tmp_path):
    def recipe(name, layout="{}"):
        options = [f"--model.name={recipe_path.parent / 'qwen3_moe'}", "--optimizer.name=muon"]
        return load_recipe(
            recipe_path, [*options, f"--output={tmp_path / name}", f"--parallel={layout}"]
        )

    ranks.run(1, train, recipe("whole"))
    ranks.run(4, train_until, recipe("moved", "{tensor: 2, expert: 2}"), 1, signal.SIGINT)
    ranks.run(3, train_until, recipe("moved"), 1, signal.SIGTERM)
    ranks.run(2, train, recipe("moved", "{context: 2}"))
    ours, expected = ([m["loss"] for m in metrics_of(tmp_path / n)] for n in ("moved", "whole"))
    assert ours == pytest.approx(expected, rel=1e-5)


def test_a_damaged_checkpoint_falls_back_loudly(ranks, project):
    recipe = load_recipe(project)
    ranks.run(2, train, recipe)
    expected = results_of(recipe.output)
    shutil.rmtree(recipe.output / "model")
    [file] = output.checkpoint_of(recipe.output, 4).glob("rank1-*")
    flip_bit(file, -5)
    shown = ranks.run(2, printed_by, recipe)[0]
    assert f"WARNING {file} is damaged" in shown
    assert "resume  from step 2" in shown
    assert results_of(recipe.output) == expected
    assert len(list(recipe.output.glob(f"damaged-*/{file.name}"))) == 1

    for manifest in recipe.output.glob("checkpoints/*/manifest.json"):
        manifest.unlink()
    assert all("no checkpoint is whole" in text for text in ranks.run(2, refusal, recipe))
    shutil.rmtree(recipe.output / "checkpoints")
    assert "already holds a trained model" in ranks.run(1, refusal, recipe)[0]
    assert results_of(recipe.output) == expected
    (recipe.output / "model").rename(recipe.output / "adapter")
    assert "already holds a trained adapter" in ranks.run(1, refusal, recipe)[0]


def test_steps_that_are_run_again_are_exported_again(ranks, project):
    recipe = load_recipe(project)
    ranks.run(1, train, recipe)
    weights = results_of(recipe.output)[1]
    assert "done    all 4 steps" in ranks.run(1, printed_by, recipe)[0]
    shutil.rmtree(output.checkpoint_of(recipe.output, 4))
    config = project.parent / "gpt2" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attn_pdrop": 0.5}))
    shown = ranks.run(1, printed_by, recipe)[0]
    assert "attn_pdrop in the model's config was 0.2 and is now 0.5" in shown
    assert results_of(recipe.output)[1] != weights


def test_a_recipe_may_change_only_where_the_state_still_fits(ranks, project, tmp_path_factory):
    folder = project.parent
    ranks.run(1, train, load_recipe(project))
    before = results_of(folder / "out")
    for option, message in [
        ("--data.seq_len=8", "data.seq_len was 16 and is now 8"),
        ("--optimizer.name=muon", "optimizer.name was adamw and is now muon"),
        ("--model.lora.rank=2", "model.lora was None and is now {'rank': 2"),
        (f"--model.name={shutil.copytree(folder / 'gpt2', folder / 'other')}", "model.name was"),
        (f"--data.path={folder / 'eval.txt'}", "eval.txt, gives other tokens than"),
        ("--train.steps=3", "train.steps is 3, but 4 are done"),
    ]:
        assert all(
            message in text for text in ranks.run(2, refusal, load_recipe(project, [option]))
        )
    with output.locked(folder / "out"):
        assert "another run is using" in ranks.run(2, refusal, load_recipe(project))[1]
    assert results_of(folder / "out") == before

    moved = folder.rename(tmp_path_factory.mktemp("elsewhere") / "moved")
    longer = load_recipe(moved / project.name, ["--train.steps=5", "--optimizer.lr=0.1"])
    assert "optimizer.lr was 0.001 and is now 0.1" in ranks.run(1, printed_by, longer)[0]
    lines, weights = results_of(longer.output)
    assert (lines[:4], len(lines)) == (before[0], 5)
    assert weights != before[1]


def test_a_finished_run_refuses_a_change_that_would_do_nothing(ranks, project):
    ranks.run(1, train, load_recipe(project))
    for text in ranks.run(2, refusal, load_recipe(project, ["--optimizer.lr=0.1"])):
        assert text.startswith("nothing was trained")
        assert "optimizer.lr was 0.001 and is now 0.1" in text


def train_on(day, recipe):
    with mock.patch.object(run_record, "datetime", wraps=datetime) as calendar:
        calendar.date.today.return_value = day
        return printed_by(recipe)


def test_a_template_that_prints_the_date_resumes_on_another_day(ranks, project):
    folder = project.parent
    (folder / "t.jinja").write_text(
        "{{ strftime_now('%-d %b %Y') }}{% for m in messages %}:{{ m.content }}{% endfor %}"
    )
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    (folder / "train.jsonl").write_text(json.dumps({"messages": chat}))
    template = f"--model.chat_template={folder / 't.jinja'}"

    def losses(name, *legs):
        for day, steps in legs:
            options = [template, f"--output={folder / name}", f"--train.steps={steps}"]
            ranks.run(1, train_on, datetime.date(2025, 3, day), load_recipe(project, options))
            shutil.rmtree(Path(os.environ["XDG_CACHE_HOME"], "shardwise"), ignore_errors=True)
        return [line["loss"] for line in metrics_of(folder / name)]

    assert losses("a", (4, 2), (25, 4)) == losses("b", (4, 4)) != losses("c", (25, 4))


def train_with_eval_losses(recipe, losses):
    with mock.patch.object(Trainer, "evaluate", side_effect=losses):
        train(recipe)


def test_the_best_checkpoint_and_the_users_files_stay(ranks, project):
    folder, options = project.parent / "out", ["--train.eval_every=1", "--checkpoint.every=1"]
    folder.mkdir()
    (theirs := folder / "events.out.tfevents.1700000000.host.7.0").write_text("theirs")
    ranks.run(2, train_with_eval_losses, load_recipe(project, options), [9, 2, 1, 3, 4])
    assert steps_saved(folder) == [2, 3, 4]
    (notes := output.checkpoint_of(folder, 3) / "notes.txt").write_text("mine")
    longer = load_recipe(project, [*options, "--train.steps=8"])
    ranks.run(2, train_with_eval_losses, longer, [0.5, 2, 2, 2])
    assert steps_saved(folder) == [3, 5, 7, 8]
    assert (notes.read_text(), theirs.read_text()) == ("mine", "theirs")


def test_another_programs_metrics_are_not_overwritten(ranks, project):
    (project.parent / "out").mkdir()
    (theirs := project.parent / "out" / "metrics.jsonl").write_text('{"step": 1, "acc": 0.5}\n')
    assert "is another program's" in ranks.run(2, refusal, load_recipe(project))[1]
    assert theirs.read_text() == '{"step": 1, "acc": 0.5}\n'


@contextlib.contextmanager
def running(*arguments, stdout=subprocess.DEVNULL):
    options = {"stdout": stdout, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(arguments, start_new_session=True, **options) as launcher:
        try:
            yield launcher
        finally:
            launcher.kill()


def wait_for_steps(launcher, folder, count):
    metrics = folder / "metrics.jsonl"
    while not metrics.exists() or metrics.read_text().count("\n") < count:
        assert launcher.poll() is None, launcher.stderr.read()
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("send", "number"), [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT)]
)
def test_a_signal_finishes_the_step_and_saves(project, send, number):
    options = ["--nproc=2", "--train.steps=1000000", "--checkpoint.every=null"]
    with Command("train", project, *options) as launcher:
        status_when(launcher, project.parent / "out", lambda now: now["step"] >= 2)
        send(launcher.pid, number)
        result = launcher.result()
    steps = len(metrics_of(project.parent / "out"))
    assert (result.returncode, steps_saved(project.parent / "out")) == (128 + number, [steps])
    assert result.stderr.endswith(
        f"stopped after step {steps}, which is saved; the same command resumes\n"
    )


def test_the_ranks_listen_to_no_network_and_save_if_their_launcher_is_killed(project):
    options = ["--nproc=2", "--train.steps=1000000", "--checkpoint.every=null"]
    with running(*SHARDWISE, project, *options, stdout=subprocess.PIPE) as launcher:
        wait_for_steps(launcher, project.parent / "out", 2)
        launcher.stdout.close()  # As when its terminal goes.
        processes = [parent := psutil.Process(launcher.pid), *parent.children(recursive=True)]
        assert [one for process in processes for one in process.net_connections()] == []
        launcher.kill()
        launcher.stderr.read()  # They hold this pipe until they end.
    assert launcher.wait() == -signal.SIGKILL
    assert steps_saved(project.parent / "out") == [len(metrics_of(project.parent / "out"))]


@pytest.mark.parametrize("stage", ["planning", "starting ranks"])
def test_nothing_is_left_running_if_the_launcher_is_killed_early(project, stage):
    def has_got_there():
        if stage == "planning":  # One child watches for a lack of memory, and the other plans.
            return len(psutil.Process(launcher.pid).children()) == 2
        return (status := Status.read(project.parent / "out")) and status.ranks

    with running(*SHARDWISE, project, "--nproc=2", "--train.steps=1000000") as launcher:
        while not has_got_there():
            assert launcher.poll() is None
        launcher.kill()
        launcher.communicate(timeout=120)
    assert not (project.parent / "out" / "metrics.jsonl").exists()


def test_torchrun_restarts_from_the_newest_checkpoint(ranks, project):
    start = [*TORCHRUN, "--max-restarts=1", *SHARDWISE[1:]]
    options = ["--train.steps=60", "--checkpoint.every=5"]
    with running(*start, project, *options) as process:
        wait_for_steps(process, project.parent / "out", 12)
        max(psutil.Process(process.pid).children(), key=lambda child: child.pid).kill()
        message = process.communicate(timeout=240)[1]
    assert process.returncode == 0, message
    [failure] = failures_of(project.parent / "out")
    assert (failure["rank"], failure["state_from"]) == (1, "checkpoint")
    whole = load_recipe(project, [*options, f"--output={project.parent / 'whole'}"])
    ranks.run(2, train, whole)
    assert results_of(project.parent / "out") == results_of(whole.output)


def train_with_other_roles(recipe):
    """As a later release might, whose description gives Muon other weights."""
    with mock.patch("shardwise._parallelize.muon.EMBEDDING", re.compile("weight")):
        train(recipe)


def test_a_run_keeps_each_weight_with_its_optimizer(ranks, project):
    def recipe(folder):
        return load_recipe(project, ["--optimizer.name=muon", f"--output={folder}"])

    whole, resumed, anew = (project.parent / name for name in ("whole", "resumed", "anew"))
    ranks.run(1, train, recipe(whole))
    shutil.copytree(whole, resumed, ignore=shutil.ignore_patterns("model", "step-*4"))
    assert list(output.checkpoints_in(resumed / output.CHECKPOINTS)) == [2]
    for folder in (resumed, anew):
        ranks.run(1, train_with_other_roles, recipe(folder))
    assert results_of(resumed) == results_of(whole) != results_of(anew)
