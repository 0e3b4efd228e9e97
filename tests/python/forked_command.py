"""Runs `shardwise` in a fork of the ranks' server, which has done the seconds of imports."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rank_pool import CONTEXT
from shardwise._cli.main import main


def _serve(arguments, variables, folder, patches):
    os.setsid()
    os.environ.clear()
    os.environ.update(variables)
    for descriptor, name in enumerate(["stdout", "stderr"], 1):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_APPEND), descriptor)
    for patch in patches:
        patch()
    sys.exit(main(arguments))


class Command:
    """Each of `patches` is called in the launcher first, and so holds in ranks that it forks."""

    def __init__(self, *arguments, patches=(), **variables):
        self._temporary = tempfile.TemporaryDirectory()
        self._folder = Path(self._temporary.name)
        for name in ("stdout", "stderr"):
            (self._folder / name).touch()
        self._arguments = list(map(str, arguments))
        self._process = CONTEXT.Process(
            target=_serve, args=(self._arguments, os.environ | variables, self._folder, patches)
        )
        self._process.start()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.join()
        self._temporary.cleanup()

    def poll(self):
        return self._process.exitcode

    def result(self):
        self._process.join(240)
        texts = ((self._folder / name).read_text() for name in ("stdout", "stderr"))
        return subprocess.CompletedProcess(self._arguments, self.poll(), *texts)


def shardwise(*arguments, **options):
    with Command(*arguments, **options) as command:
        return command.result()


def status_when(command, folder, holds):
    """Waits until `status.json` has a run in training for which this holds."""
    deadline = time.monotonic() + 240
    while command.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(FileNotFoundError):
            status = json.loads((folder / "status.json").read_text())
            if status["state"] == "training" and holds(status):
                return status
        time.sleep(0.005)
    raise AssertionError(f"the run has not got there, and its exit code is {command.poll()}")
