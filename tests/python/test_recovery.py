"""Runs on CPUs that lose ranks, and go on from the state in their launcher's memory."""

import dataclasses
import json
import math
import os
import shutil
import signal
from functools import partial, wraps
from unittest import mock

import psutil
import pytest
import torch

import faults
from family_sweep import differences, stock_metrics, write_project
from faults import Fault, crash_halfway_through
from forked_command import Command, shardwise, status_when
from shardwise._train import output
from shardwise.errors import InputError
from training import failures_of, metrics_of, results_of, steps_saved

STEPS = "--train.steps=7"
BF16 = "--model.dtype=bfloat16"  # Two routes to a gradient may agree in fp32, but not in this.


@pytest.fixture
def broken(project):
    """Runs the project's recipe with these faults, in its own output."""

    def run(options, *planned, **variables):
        (marks := project.parent / "marks").mkdir(exist_ok=True)
        patches = [faults.follow_steps, *(dataclasses.replace(f, marks=marks) for f in planned)]
        result = shardwise("train", project, STEPS, *options, patches=patches, **variables)
        assert len(list(marks.iterdir())) >= len(planned), result.stderr
        return result

    return run


@pytest.fixture
def out(project):
    return project.parent / "out"


def assert_equals_an_unbroken_run(result, project, options):
    assert result.returncode == 0, result.stderr
    whole = project.parent / "whole"
    unbroken = shardwise("train", project, STEPS, *options, f"--output={whole}", "--max-restarts=0")
    assert unbroken.returncode == 0, unbroken.stderr
    assert results_of(project.parent / "out") == results_of(whole)
    assert steps_saved(project.parent / "out") == steps_saved(whole)


def test_a_loss_anywhere_costs_no_step_and_changes_no_bit(project, out, broken):
    options = ["--nproc=2", "--export.which=best"]
    # Saves run in the background, so a fault in the next step's passes would race a save's fault.
    planned = [
        Fault("loading", 0, (1,)),
        Fault("forward", 1),
        Fault("recovery", 0, (1,)),
        Fault("backward", 2, (1,), faults.crash, call=2),
        Fault("a collective", 2, (0, 1), faults.kill_together),
        Fault("a save", 2, call=5),
        Fault("evaluation", 3, (1,)),
        Fault("the optimizer's state", 4, call=2),
        Fault("the weights", 4, (1,), call=2),
        Fault("after the report", 5),
        Fault("forward", 6, (1,), faults.freeze),
        Fault("a save's last rename", 6),
        Fault("the export", 7),
    ]
    result = broken(options, *planned)
    assert_equals_an_unbroken_run(result, project, options)

    first, *others = failures = failures_of(out)
    assert (first["rank"], first["state_from"]) == (1, "start")
    assert {(one["state_from"], one["steps_lost"]) for one in others} == {("memory", 0)}
    assert all(one["pause_seconds"] > 0 for one in failures)
    causes = "\n".join(one["cause"] for one in failures)
    for cause in ("rank 0 was killed by SIGKILL", "rank 1 was killed by SIGSEGV", "1 is frozen"):
        assert cause in causes
        assert cause in result.stderr
    status = json.loads((out / "status.json").read_text())
    assert (status["state"], status["step"], status["ranks"]) == ("finished", 7, [])
    assert (status["restarts"], len(failures)) == (len(planned), len(planned) + 1)
    assert "from the state in memory, which matches its checksums" in result.stdout
    assert f"was useful, with {status['restarts']} restart(s)" in result.stdout[-400:]


MUON, LORA = "--optimizer.name=muon", "--model.lora={rank: 2, dropout: 0.1}"


@pytest.mark.parametrize(
    "options",
    [
        ["--nproc=1", MUON],
        ["--nproc=3", MUON, "--parallel.pooled=false"],
        ["--nproc=4", "--parallel={replicate: 2, tensor: 2, sequence: true}", LORA],
        ["--nproc=2", "--parallel.tensor=2", MUON, "--model.name=gpt2"],
        ["--nproc=4", "--parallel={pipeline: 2, context: 2}", MUON, "--model.name=llama"],
        ["--nproc=2", "--parallel.expert=2", MUON, "--model.name=qwen3_moe"],
        ["--nproc=2", LORA, "--model.quantize=int8", "--memory.recompute=true"],
    ],
    ids=["one rank", "gathered", "tensor", "fused columns", "pipeline", "experts", "quantised"],
)
def test_every_layout_goes_on_from_both_phases_of_an_update(
    project, recipe_path, out, broken, options
):
    options = [one.replace("model.name=", f"model.name={recipe_path.parent}/") for one in options]
    options.append(BF16)
    last = int(options[0][-1]) - 1
    # Muon goes before AdamW in each phase.
    planned = [Fault("the optimizer's state", 3, (last,)), Fault("the weights", 5)]
    for step, kind in [(2, "state"), (4, "weights")] * (MUON in options):
        planned.append(Fault(f"Muon's {kind}", step, action=partial(crash_halfway_through, kind)))
    assert_equals_an_unbroken_run(broken(options, *planned), project, options)
    costs = [(one["state_from"], one["steps_lost"]) for one in failures_of(out)]
    assert costs == [("memory", 0)] * len(planned)


def add_running_statistics():
    """As batch norm does, with an effect on the loss."""
    from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

    create, forward = GPT2MLP.__init__, GPT2MLP.forward

    def creating(self, *arguments):
        create(self, *arguments)
        self.register_buffer("calls", torch.zeros(()))

    def counting(self, states):
        self.calls += self.training
        return forward(self, states) * (1 + self.calls.item() / 8)

    GPT2MLP.__init__, GPT2MLP.forward = creating, counting


def shift_the_logits():
    """The first forward then finds that the head cannot compute its own loss."""
    from transformers import GPT2LMHeadModel

    forward = GPT2LMHeadModel.forward

    @wraps(forward)
    def shifting(self, *arguments, **options):
        result = forward(self, *arguments, **options)
        result["logits"] = result.logits + 1
        return result

    GPT2LMHeadModel.forward = shifting


@pytest.mark.parametrize("change", [add_running_statistics, shift_the_logits])
def test_new_ranks_have_what_earlier_forwards_have_left(project, tmp_path, change):
    fault = Fault("backward", 3, marks=tmp_path)
    for name, planned in [("out", [faults.follow_steps, fault]), ("whole", [])]:
        options = "--model.init=random", BF16, f"--output={tmp_path / name}"
        result = shardwise("train", project, *options, patches=[change, *planned])
        assert result.returncode == 0, result.stderr
    assert [one["state_from"] for one in failures_of(tmp_path / "out")] == ["memory"]
    assert results_of(tmp_path / "out") == results_of(tmp_path / "whole")


@pytest.mark.parametrize(
    "planned",
    [
        [Fault("forward", 6, (1,), faults.write_wildly_and_crash)],
        # An update comes between the stray write and the crash.
        [Fault("forward", 5, (1,), faults.write_wildly), Fault("forward", 6, (1,), faults.crash)],
    ],
    ids=["at once", "a step before"],
)
def test_a_stray_write_sends_the_run_back_to_its_checkpoint(project, out, broken, planned):
    options = ["--nproc=2", "--checkpoint.every=3"]
    result = broken(options, *planned, Fault("a collective", 7))
    assert_equals_an_unbroken_run(result, project, options)
    damage = "the state of rank 1 in memory does not match its checksums"
    assert f"{damage}, so the run falls back to its newest checkpoint" in result.stderr
    fallback, later = failures_of(out)
    assert (fallback["state_from"], fallback["steps_lost"]) == ("checkpoint", 2)
    assert fallback["damage"] == damage
    assert later["state_from"] == "memory"  # What is loaded from a checkpoint is kept too.


@pytest.mark.parametrize("pooled", ["true", "false"])
def test_a_stray_write_gets_into_no_checkpoint(project, out, broken, pooled):
    options = ["--nproc=2", f"--parallel.pooled={pooled}"]
    result = broken(options, Fault("forward", 4, (1,), faults.write_wildly))
    assert_equals_an_unbroken_run(result, project, options)
    [failure] = failures_of(out)
    assert (failure["state_from"], failure["steps_lost"]) == ("checkpoint", 2)
    assert failure["cause"].startswith("the state of rank 1 in memory does not match")


@pytest.mark.parametrize(
    ("fault", "options", "cause", "losses"),
    [
        (
            Fault("forward", 4, (1,), faults.crash, times=math.inf),
            [],
            "SIGSEGV\nThe run has lost a rank 5 times without getting past step 4, so it stops",
            5,
        ),
        (
            Fault("evaluation", 3, times=2),
            ["--max-restarts=1"],
            "The run has had the 1 restart(s) of --max-restarts",
            2,
        ),
        (Fault("forward", 4, (1,), faults.raise_error), [], "the model has a bug", 0),
    ],
    ids=["a crash that repeats", "too many restarts", "an error in the model"],
)
def test_a_run_that_cannot_go_on_saves_its_last_good_state(
    project, out, broken, fault, options, cause, losses
):
    usual = ["--nproc=2", "--checkpoint.every=null"]
    result = broken([*usual, *options], fault)
    assert result.returncode == 1
    assert f"{cause}\nStep 3 is saved in {output.checkpoint_of(out, 3)}," in result.stderr
    assert result.stderr.count("shardwise: restart") == max(losses - 1, 0)
    assert len(failures_of(out)) == losses
    assert json.loads((out / "status.json").read_text())["state"] == "failed"

    resumed = shardwise("train", project, STEPS, *usual, "--checkpoint.keep=1")
    assert_equals_an_unbroken_run(resumed, project, usual)


def test_a_state_that_is_half_updated_is_saved_only_once_its_step_is_finished(project, out, broken):
    usual = ["--checkpoint.every=null"]
    result = broken(
        [*usual, "--max-restarts=1"], Fault("the optimizer's state", 4, call=2, times=2)
    )
    assert (result.returncode, steps_saved(out)) == (1, [4])
    assert json.loads((out / "status.json").read_text())["state"] == "failed"
    resumed = shardwise("train", project, STEPS, *usual, "--checkpoint.keep=1")
    assert_equals_an_unbroken_run(resumed, project, usual)


@pytest.mark.parametrize(
    "family",
    [
        "gemma",  # The initialiser of its embeddings' scale also draws their weights.
        "diffllama",  # It makes some weights on the CPU, even when it is built on the meta device.
    ],
)
def test_weights_that_are_made_in_unusual_ways_are_kept_too(tmp_path, family):
    write_project(tmp_path, family, "float32")
    patches = [faults.follow_steps, Fault("a collective", 1, (1,), marks=tmp_path)]
    result = shardwise("train", tmp_path / "recipe.yaml", "--nproc=2", patches=patches)
    assert result.returncode == 0, result.stderr
    assert [one["state_from"] for one in failures_of(tmp_path / "out")] == ["memory"]
    assert differences(tmp_path, stock_metrics(tmp_path, "float32"), "float32") == []


def test_bad_input_is_not_retried(broken):
    result = broken(["--optimizer.lr=1e30", "--train.steps=30", "--train.clip=null"])
    assert (result.returncode, "restart" in result.stderr) == (2, False)


@pytest.mark.parametrize(
    ("action", "verdict"),
    [
        (faults.kill, "rank 1 was killed by SIGKILL; was it out of memory?\n"),
        (faults.freeze, "rank 1 failed: did not arrive within the timeout of 4 s"),
    ],
)
def test_with_recovery_off_the_run_ends_and_names_the_rank(out, broken, action, verdict):
    options = ["--nproc=2", "--max-restarts=0"]
    result = broken(options, Fault("forward", 4, (1,), action), SHARDWISE_TIMEOUT="4")
    assert (result.returncode, steps_saved(out)) == (1, [2])
    assert result.stderr.startswith(f"shardwise: error: {verdict}")
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_rank_that_hangs_is_replaced_at_the_time_limit(project, out, broken, ranks):
    options = [f"--nproc={ranks}"]
    result = broken(options, Fault("forward", 3, action=faults.hang), SHARDWISE_TIMEOUT="4")
    assert result.returncode == 0, result.stderr
    assert [(one["rank"], one["state_from"]) for one in failures_of(out)] == [(0, "memory")]
    assert [line["step"] for line in metrics_of(out)] == list(range(1, 8))


def test_kills_from_outside_leak_nothing_and_a_signal_in_a_recovery_still_saves(project, out):
    options = ["--nproc=2", "--train.steps=1000000", "--checkpoint.every=null"]
    with Command("train", project, *options) as command:
        launcher, held = psutil.Process(command.pid), []
        status = status_when(command, out, lambda now: now["step"] >= 2)
        (project.parent / "train.jsonl").write_text("")  # New ranks read none of this again.
        shutil.rmtree(project.parent / "gpt2")
        for restarts in (1, 2, 3):
            pids = [rank["pid"] for rank in status["ranks"]]
            assert pids == sorted(child.pid for child in launcher.children())
            held.append(launcher.num_fds())
            os.kill(pids[restarts % 2], signal.SIGKILL)
            status = status_when(command, out, lambda now, n=restarts: now["restarts"] == n)
        os.kill(status["ranks"][0]["pid"], signal.SIGKILL)
        launcher.terminate()
        result = command.result()
    assert len(set(held)) == 1
    [saved] = steps_saved(out)
    assert (result.returncode, len(metrics_of(out))) in [(143, saved), (143, saved - 1)]
    assert result.stderr.endswith(f"step {saved}, which is saved; the same command resumes\n")
    assert json.loads((out / "status.json").read_text())["state"] == "stopped"


def test_the_ranks_keep_the_output_locked_if_their_launcher_is_killed(project, out):
    with Command("train", project, "--train.steps=1000000") as command:
        rank = status_when(command, out, lambda _: True)["ranks"][0]["pid"]
        os.kill(command.pid, signal.SIGSTOP)
        os.kill(rank, signal.SIGSTOP)
        with mock.patch.object(output, "_PATIENCE_SECONDS", 0.2):
            os.kill(command.pid, signal.SIGKILL)
            with pytest.raises(InputError, match="another run is using"), output.locked(out):
                pass


def test_a_rank_that_is_steadily_slower_is_named(out, broken):
    result = broken(
        ["--nproc=2", "--train.steps=14"], Fault("backward", 1, (1,), faults.dawdle, times=math.inf)
    )
    assert result.stderr.count("is steadily slower") == 1
    assert "WARNING rank 1 (process" in result.stderr
    assert json.loads((out / "status.json").read_text())["straggler"] == 1


def test_another_programs_status_is_not_overwritten(project, out):
    out.mkdir()
    (out / "status.json").write_text('{"state": "mine"}')
    result = shardwise("train", project)
    assert (result.returncode, "status.json is another program's" in result.stderr) == (2, True)
    assert (out / "status.json").read_text() == '{"state": "mine"}'
