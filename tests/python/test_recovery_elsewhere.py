"""Runs that lose state with its owner: an accelerator, or a whole host."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from devices import variables_for
from forked_command import status_when
from shardwise._train.recipe_file import load_recipe
from training import SHARDWISE, failures_of, metrics_of, results_of, train, train_on_own_device


@contextlib.contextmanager
def started(*arguments, **variables):
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    command = list(map(str, arguments))
    with subprocess.Popen(command, env=os.environ | variables, **options) as process:
        try:
            yield process
        finally:
            kill_with_children(process)


def kill_with_children(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        for one in [parent, *parent.children(recursive=True)] if process.poll() is None else ():
            one.kill()


@pytest.mark.parametrize(("layout", "source"), [("replicate", "replica"), ("shard", "snapshot")])
def test_a_device_that_is_lost_is_replaced_without_a_checkpoint(
    device_type, on_device, needs_two_ranks, recipe_path, tmp_path, layout, source
):
    options = [f"--parallel.{layout}=2", "--train.steps=40", "--train.eval_every=null"]
    options += ["--checkpoint.every=null", "--model.compile=false"]
    out, variables = tmp_path / "out", variables_for(device_type, 0)
    with started(
        *SHARDWISE, recipe_path, "--nproc=2", *options, f"--output={out}", **variables
    ) as launcher:
        status = status_when(launcher, out, lambda now: now["step"] >= 20)
        os.kill(status["ranks"][0]["pid"], signal.SIGKILL)
        errors = launcher.communicate(timeout=240)[1]
    assert launcher.returncode == 0, errors
    [failure] = failures_of(out)
    assert (failure["rank"], failure["state_from"]) == (0, source)
    assert failure["steps_lost"] <= (0 if source == "replica" else failure["step"] - 2)

    whole = load_recipe(recipe_path, [*options, f"--output={tmp_path / 'whole'}"])
    on_device(train_on_own_device, whole)
    assert results_of(out) == results_of(whole.output)


def test_under_torchrun_a_job_goes_on_with_fewer_hosts_and_with_more(
    ranks, recipe_path, tmp_path, two_hosts
):
    options = [
        "--checkpoint.every=null",
        "--train.eval_every=null",
        "--optimizer.schedule=constant",
        "--optimizer.lr=1e-5",  # A higher rate would amplify the rounding of other layouts.
    ]
    out = tmp_path / "out"

    def agent(host):
        return started(
            *f"ip netns exec {two_hosts[host]} {sys.executable} -m torch.distributed.run".split(),
            *["--nnodes=1:2", "--nproc-per-node=1", "--max-restarts=3", "--rdzv-backend=c10d"],
            *["--rdzv-endpoint=10.0.0.1:29400", f"--local-addr=10.0.0.{host + 1}"],
            f"--rdzv-conf=is_host={1 - host},last_call_timeout=1,keep_alive_interval=1",
            *["-m", "shardwise", "train", recipe_path, *options, f"--output={out}"],
            *["--train.steps=1000000", "--parallel.replicate=auto"],
            GLOO_SOCKET_IFNAME="cable",
            TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",
            OMP_NUM_THREADS="1",
        )

    def after_some_steps_on(hosts):
        first = status_when(staying, out, lambda now: len(now["ranks"]) == hosts)["step"]
        return status_when(staying, out, lambda now: now["step"] > first + 2)

    with agent(0) as staying:
        after_some_steps_on(1)
        with agent(1) as leaving:
            lost = next(
                one["rank"]
                for one in after_some_steps_on(2)["ranks"]
                if psutil.Process(one["pid"]).ppid() == leaving.pid
            )
            kill_with_children(leaving)
        after_some_steps_on(1)
        staying.terminate()
        staying.communicate(timeout=120)

    [failure] = failures_of(out)
    assert (failure["rank"], failure["state_from"], failure["steps_lost"]) == (lost, "replica", 0)
    status, lines = json.loads((out / "status.json").read_text()), metrics_of(out)
    assert (status["state"], status["restarts"]) == ("stopped", 1)
    assert [line["step"] for line in lines] == list(range(1, status["step"] + 1))
    options += [f"--train.steps={len(lines)}", f"--output={tmp_path / 'whole'}"]
    ranks.run(1, train, load_recipe(recipe_path, options))
    losses = [line["loss"] for line in metrics_of(tmp_path / "whole")]
    assert [line["loss"] for line in lines] == pytest.approx(losses, rel=1e-5)
