"""`sw.train`, from a script and from a notebook."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist
import yaml

import shardwise as sw
from shardwise._train.recipe_file import load_recipe
from training import (
    RECIPE,
    TORCHRUN,
    assert_matches_plain_pytorch,
    command,
    failures_of,
    metrics_of,
)

SCRIPT = """
import signal, sys
import shardwise as sw

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
print("the script begins", flush=True)
show = lambda event: print(event.kind, event.step, "seen")
result = sw.train(sys.argv[1], nproc=2, callbacks=[show])
print("the script has", len(result.metrics), "steps")
"""


@pytest.fixture
def recipe(recipe_path, tmp_path, monkeypatch):
    monkeypatch.chdir(recipe_path.parent)
    return RECIPE | {"output": tmp_path / "out", "checkpoint": {"every": 2}}


def as_file(recipe, **train):
    content = recipe | {"train": recipe["train"] | train, "output": str(recipe["output"])}
    (path := Path(f"{recipe['output'].parent.name}.yaml")).write_text(yaml.safe_dump(content))
    return path


def steps_saved(recipe):
    return [int(path.name[5:]) for path in sorted(recipe["output"].glob("checkpoints/*"))]


def test_callbacks_see_all_in_this_process_and_stop_a_run_that_goes_on_later(recipe, capsys):
    events, children = [], psutil.Process().children()

    def note(event):
        assert event.kind != "save" or (event.path / "manifest.json").exists()
        events.append(event)
        if (event.kind, event.step) == ("evaluation", 3):
            event.stop()

    result = sw.train(recipe, nproc=2, callbacks=[lambda event: event.metrics.clear(), note])
    assert [f"{event.kind} {event.step}" for event in events] == [
        *("evaluation 0", "step 1", "step 2", "save 2", "step 3", "evaluation 3", "save 3")
    ]
    assert [event.metrics for event in events if event.kind == "step"] == result.metrics
    assert events[-2].metrics == {"eval_loss": result.metrics[-1]["eval_loss"]}
    assert (result.model_path, result.adapter_path) == (recipe["output"] / "model", None)
    assert "after step 3" in (result.model_path / "README.md").read_text()
    assert "step 3/4  loss" in capsys.readouterr().out  # As in a notebook, this is no file.
    assert (dist.is_initialized(), psutil.Process().children()) == (False, children)

    assert sw.train(as_file(recipe)).metrics == metrics_of(recipe["output"])
    assert_matches_plain_pytorch(load_recipe(recipe))


def test_a_step_that_a_callback_makes_the_last_is_evaluated(recipe):
    best = recipe | {"export": {"which": "best"}}
    result = sw.train(best, callbacks=[lambda event: event.step == 2 and event.stop()])
    assert ["eval_loss" in line for line in result.metrics] == [False, True]
    assert "after step 2" in (result.model_path / "README.md").read_text()


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_callback_that_raises_ends_the_run_with_its_step_saved(recipe, error):
    def fail(event):
        if event.kind == "step":
            raise error

    with pytest.raises(error):
        sw.train(recipe, nproc=2, callbacks=[fail])
    assert steps_saved(recipe) == [len(metrics_of(recipe["output"]))] == [1]
    assert not (recipe["output"] / "model").exists()


def test_mistakes_are_raised(recipe):
    with pytest.raises(sw.InputError, match=r"did you mean train\.steps"):
        sw.train(recipe | {"train": {"stepz": 1}})
    with pytest.raises(sw.InputError, match="it has a set; give text"):
        sw.train(recipe | {"data": {"path": {"a"}}})
    with pytest.raises(sw.InputError, match="nproc must be at least 1"):
        sw.train(recipe, nproc=0)
    with pytest.raises(TypeError, match="a callback must be a function"):
        sw.train(recipe, callbacks=["wandb"])
    with pytest.raises(sw.InputError, match="has no experts"):
        sw.train(recipe | {"parallel": {"expert": 2}}, nproc=2)


def test_callbacks_hear_of_each_step_once_though_a_rank_is_lost(recipe):
    events = []

    def kill(event):
        events.append(f"{event.kind} {event.step}")
        if events[-1] in ("step 1", "save 2", "step 3"):
            status = json.loads((recipe["output"] / "status.json").read_text())
            os.kill(status["ranks"][0]["pid"], signal.SIGKILL)
        if events[-1] == "step 3":
            event.stop()

    result = sw.train(recipe, nproc=2, callbacks=[kill])
    assert events == [
        *("evaluation 0", "step 1", "step 2", "save 2", "step 3", "evaluation 3", "save 3")
    ]
    assert [line["step"] for line in result.metrics] == [1, 2, 3]
    assert len(failures_of(recipe["output"])) == 3


@pytest.mark.parametrize("start", [[sys.executable], TORCHRUN], ids=["python", "torchrun"])
def test_a_script_needs_no_guard(recipe, tmp_path, start):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    result = command(*start, script, as_file(recipe))
    assert result.returncode == 0, result.stderr
    copies = 2 if start == TORCHRUN else 1
    counts = map(result.stdout.count, ("script begins", "step 4 seen", "script has"))
    assert list(counts) == [copies, 1, copies]
    assert_matches_plain_pytorch(load_recipe(recipe))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_ranks_save_and_end_with_their_caller(recipe, number):
    arguments = [
        sys.executable,
        "-c",
        SCRIPT,
        as_file(recipe | {"checkpoint": {"every": None}}, steps=10**6),
    ]
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as caller:
        try:
            next(line for line in caller.stdout if line.startswith("step 2/"))
            caller.send_signal(number)
            caller.communicate(timeout=120)  # The ranks hold these pipes until they end.
        finally:
            caller.kill()
    assert caller.returncode == -number
    assert steps_saved(recipe) == [len(metrics_of(recipe["output"]))]
