"""Installs outside the checkout, each into a new environment. `make test-install` runs these."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import GPT2Tokenizer

from models import language_model

CHECKOUT = Path(__file__).parents[2]
TORCH = dict(re.findall(r"(\w+)_TORCH := ([\d.]+)$", (CHECKOUT / "Makefile").read_text(), re.M))

pytestmark = pytest.mark.timeout(3600)


def built(pattern):
    return max((CHECKOUT / "dist").glob(pattern), key=lambda path: path.stat().st_mtime)


class Environment:
    def __init__(self, folder):
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)

    def run(self, program, *arguments, code=0):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        variables["CUDA_VISIBLE_DEVICES"] = ""
        command = [self.folder / "venv/bin" / program, *arguments]
        result = subprocess.run(
            command, cwd=self.folder, env=variables, capture_output=True, text=True
        )
        assert result.returncode == code, result.stdout[-3000:] + result.stderr[-3000:]
        return result.stdout

    def install(self, *requirements):
        self.run("pip", "install", *requirements)

    def doctor(self, code=0):
        return json.loads(self.run("shardwise", "doctor", "--json", code=code))

    def assert_trains_with(self, version):
        loaded = self.doctor()["loaded"]
        assert loaded["torch"].partition("+")[0] == version
        assert re.match("[0-9a-f]{40}", loaded["commit"])

        text = (CHECKOUT / "LICENSE").read_text()
        (self.folder / "text.txt").write_text(text)
        tokenizer = GPT2Tokenizer().train_new_from_iterator([text], 300, show_progress=False)
        for part in (tokenizer, language_model("llama", vocabulary=303)):
            part.save_pretrained(self.folder / "model")
        recipe = {"model": {"name": "model"}, "data": {"path": "text.txt"}, "output": version}
        (self.folder / "recipe.yaml").write_text(json.dumps(recipe))
        self.run("shardwise", "train", "recipe.yaml", "--nproc=2", "--optimizer.lr=0.01")
        first, *_, last = (self.folder / version / "metrics.jsonl").read_text().splitlines()
        assert json.loads(last)["loss"] < json.loads(first)["loss"]


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path)
    shutil.rmtree(tmp_path / "venv")  # Several gigabytes.


def test_a_wheel_serves_each_of_its_versions_and_explains_any_other(environment):
    environment.install(f"{built('*.whl')}[train]")
    environment.assert_trains_with(TORCH["NEWEST"])
    environment.install(f"torch=={TORCH['OLDEST']}")
    environment.assert_trains_with(TORCH["OLDEST"])

    environment.install("torch==2.5.1")
    error = environment.doctor(code=1)["error"]
    assert error["code"] == "abi_mismatch"
    assert all(
        version in error["message"] for version in ("2.5.1", TORCH["OLDEST"], TORCH["NEWEST"])
    )
    script = """
import torch, shardwise as sw
assert not hasattr(torch, "accelerator") and len(sw.accelerator.install()) == 6
assert torch.accelerator.is_available() == torch.cuda.is_available()
assert torch.cuda.is_available() or torch.accelerator.max_memory_allocated() > 0
"""
    environment.run("python", "-c", script)


def test_an_sdist_is_built_for_the_torch_that_is_installed(environment):
    environment.install("torch==2.13.0")
    # From a new path, since pip would reuse the wheel that it once built from the old one.
    environment.install(f"{shutil.copy(built('*.tar.gz'), environment.folder)}[train]")
    environment.assert_trains_with("2.13.0")


def test_a_git_url_brings_the_torch_that_it_was_built_for(environment):
    environment.install(f"shardwise[train] @ git+file://localhost{CHECKOUT}")
    environment.assert_trains_with(TORCH["NEWEST"])
