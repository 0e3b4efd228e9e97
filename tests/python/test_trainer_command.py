"""`shardwise train` as a process: its launchers, its output and its errors."""

import contextlib
import json
import os
import pty
import subprocess
import sys
import termios
from unittest import mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from forked_command import shardwise
from shardwise._cli.main import main
from shardwise._train.recipe_file import load_recipe
from training import (
    SHARDWISE,
    TEXTS,
    TORCHRUN,
    assert_matches_plain_pytorch,
    command,
    metrics_of,
)


@pytest.mark.parametrize("launcher", ["nproc", "torchrun"])
def test_the_command_trains_once(recipe_path, tmp_path, launcher):
    start = [*SHARDWISE, "--nproc=2"] if launcher == "nproc" else [*TORCHRUN, *SHARDWISE[1:]]
    result = command(*start, recipe_path, f"--output={tmp_path}")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("step 4/4  loss") == 1
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [event.value for event in events] == [line["loss"] for line in metrics_of(tmp_path)]

    again = shardwise("train", recipe_path, "--nproc=2", f"--output={tmp_path}")
    assert (again.returncode, again.stdout.count("done    all 4 steps")) == (0, 1)
    assert_matches_plain_pytorch(load_recipe(recipe_path, [f"--output={tmp_path}"]))


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--train.stepz=1", "did you mean train.steps?"),
        ("--data.path=absent.jsonl", "absent.jsonl does not exist"),
        ("--model.name=not a/model name", "cannot load the model 'not a/model name'"),
        ("--nproc=100000", "at most 256, got 100000"),
        ("--parallel.shard=3", "must equal the number of ranks (2)"),
        ("--parallel.expert=3", "choose 1 or 2, or pass --nproc 3"),
        ("--parallel.expert=2", "this LlamaForCausalLM has no experts"),
        ("--train.balancing_loss=0.1", "a LlamaForCausalLM has no such loss"),
    ],
)
def test_bad_input_gives_one_line_and_no_traceback(recipe_path, argument, message):
    result = shardwise("train", recipe_path, "--nproc=2", argument)
    assert result.returncode == 2
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert message in result.stderr


def test_a_dry_run_plans_and_writes_nothing(recipe_path):
    result = shardwise("train", recipe_path, "--nproc=6", "--dry-run", "--parallel.replicate=2")
    assert "replicate 2, shard 3" in result.stdout
    assert "labelled) of 4 documents" in result.stdout
    assert f'  "«{json.dumps(TEXTS[0])[1:9]}' in result.stdout
    assert not (recipe_path.parent / "out").exists()


@pytest.mark.parametrize("columns", [0, 120])
def test_a_terminal_gets_bars_if_it_has_room(recipe_path, tmp_path, columns):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (columns // 3, columns))
    shown = b""
    with subprocess.Popen([*SHARDWISE, recipe_path, f"--output={tmp_path}"], stdout=theirs) as run:
        os.close(theirs)
        with contextlib.suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
            while data := terminal.read(4096):
                shown += data
    assert run.returncode == 0
    for work in (b"loading the weights", b"step", b"exporting to"):
        assert work in shown
    assert (b"0/4 [" in shown, b"step 1/4  loss" in shown) == (columns > 0, columns == 0)


def test_text_from_files_cannot_steer_the_terminal(recipe_path, tmp_path, capfd):
    def printed(record):
        (tmp_path / "a\x1b[2J.jsonl").write_text(json.dumps(record))
        (tmp_path / "b\x1b]0;title\x07.png").write_text("")
        with mock.patch.dict(os.environ):
            main(["train", str(recipe_path), "--dry-run", f"--data.path={tmp_path}"])
        text = "".join(capfd.readouterr())
        assert not set(text) & set("\x1b\x07\x9b\u202e")
        return text

    assert "a\\u001b[2J.jsonl, line 1" in printed({"\x1b[31m": "a"})
    lines = printed({"text": "\x1b\x9b\u202e"}).splitlines()
    assert json.loads(lines[-1]).startswith("«\x1b\x9b\u202e")


def test_torchrun_trains_across_two_hosts(recipe_path, tmp_path, two_hosts):
    launchers = [
        subprocess.Popen(
            [
                *f"ip netns exec {name} {sys.executable} -m torch.distributed.run".split(),
                *f"--nnodes=2 --node-rank={host} --nproc-per-node={2 - host}".split(),
                *["--master-addr=10.0.0.1", "-m", "shardwise", "train", recipe_path],
                f"--output={tmp_path}",
            ],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "cable"},
        )
        for host, name in enumerate(two_hosts)
    ]
    try:
        assert [launcher.wait(240) for launcher in launchers] == [0, 0]
    finally:
        for launcher in launchers:
            launcher.terminate()
    assert_matches_plain_pytorch(load_recipe(recipe_path, [f"--output={tmp_path}"]))
