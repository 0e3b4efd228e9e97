"""A model whose code comes with its files."""

import sys

import pytest

from forked_command import shardwise
from model_folders import VOCABULARY, edit_json, losses_of, recipe_for, saved
from models import language_model
from training import command

CONFIG = """
import os, pathlib
from transformers import LlamaConfig

pathlib.Path(os.environ["MARK"]).touch()

class LoudConfig(LlamaConfig):
    model_type = "loud"
"""
MODEL = """
from transformers import LlamaForCausalLM
from .configuration_loud import LoudConfig

class LoudForCausalLM(LlamaForCausalLM):
    config_class = LoudConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.norm.register_forward_hook(lambda module, inputs, output: 9 * output)
"""
LOSS = """
import sys
from transformers import AutoModelForCausalLM
from model_folders import loss_of
for name in sys.argv[1:]:
    print(loss_of(AutoModelForCausalLM.from_pretrained(name, trust_remote_code=True)).expected)
"""


def test_its_code_runs_only_when_trusted_and_goes_to_the_export(tmp_path, monkeypatch):
    monkeypatch.setenv("MARK", str(mark := tmp_path / "ran"))
    base = saved(language_model("llama", vocabulary=VOCABULARY), tmp_path / "base")
    (base / "configuration_loud.py").write_text(CONFIG)
    (base / "modeling_loud.py").write_text(MODEL)
    classes = {
        "AutoConfig": "configuration_loud.LoudConfig",
        "AutoModelForCausalLM": "modeling_loud.LoudForCausalLM",
    }
    edit_json(
        base / "config.json", model_type="loud", auto_map=classes, architectures=["LoudForCausalLM"]
    )
    recipe = recipe_for(base, tmp_path)
    train = ["train", tmp_path / "recipe.yaml", "--nproc=2"]

    refused = shardwise(*train)
    assert (refused.returncode, mark.exists()) == (2, False)
    assert "set model.trust_remote_code to true" in refused.stderr
    trusted = shardwise(
        *train, "--model.trust_remote_code=true", "--train.steps=3", "--checkpoint.every=2"
    )
    assert trusted.returncode == 0, trusted.stderr

    anew = "--model.trust_remote_code=true", "--model.init=random", f"--output={tmp_path / 'anew'}"
    assert (done := shardwise(*train, *anew)).returncode == 0, done.stderr

    mark.unlink()
    export = [
        "export",
        recipe.output / "checkpoints/step-00000002",
        tmp_path / "second",
    ]
    chat = ["chat", recipe.output, "--prompt=the", "--max-new-tokens=2"]
    for arguments in (export, chat):
        refused = shardwise(*arguments)
        assert (refused.returncode, mark.exists()) == (2, False)
        assert "pass --trust-remote-code" in refused.stderr
    for arguments in (export, chat):
        assert (done := shardwise(*arguments, "--trust-remote-code")).returncode == 0, done.stderr
    stock = command(sys.executable, "-c", LOSS, base, tmp_path / "second")
    assert losses_of(recipe)[::2] == pytest.approx(list(map(float, stock.stdout.split())), rel=2e-5)
