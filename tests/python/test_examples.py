"""Runs the examples and the README's script, and checks what they print."""

import contextlib
import io
import re
import runpy
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

import trainer_scripts
from chats import CLOSED, tokenizer_with
from families import model_of
from shardwise._train.recipe_file import load_recipe
from trainer_scripts import launched
from training import metrics_of, train

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


def output_of(script, folder):
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(script), run_name="__main__")
    return output.getvalue()


@pytest.fixture
def run(ranks, tmp_path):
    """Returns what rank 0 prints. The other must print nothing."""

    def run_script(script, size=2):
        first, *others = ranks.run(size, output_of, script, tmp_path)
        assert not any(others)
        return first

    return run_script


def numbers_after(words, output):
    [line] = (line for line in output.splitlines() if line.startswith(words))
    return [float(number) for number in re.findall(r"\d+\.\d+", line)]


def test_the_readme_script_learns(run, tmp_path):
    script = tmp_path / "script.py"
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    script.write_text(code)
    losses = [float(line.split()[-1]) for line in run(script).splitlines()]
    assert len(losses) == 10
    assert losses[-1] < losses[0] / 2


def test_the_port_from_fsdp2_learns(run):
    output = run(EXAMPLES / "fsdp2_port.py")
    first, last = numbers_after("the loss fell", output)
    assert last < first / 2
    assert "after 7 comes 8\n" in output


def test_the_product_of_dtensors_is_a_partial_sum(run):
    assert run(EXAMPLES / "dtensor.py").splitlines() == [
        "rank 0's columns: [[0.0, 1.0, 2.0], [5.0, 6.0, 7.0]]",
        "the product is Partial('sum')",
        "rank 0's term: [[3.0, 3.0], [18.0, 18.0]]",
        "the sum: [[10.0, 10.0], [35.0, 35.0]]",
    ]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("tensor_parallel", "50 of the 100 words"),
        ("context_parallel", "128 of the 256 positions"),
        ("pipeline", "the stages [0, 3]"),
        ("experts", "3 of a layer's 6 experts"),
        ("checkpoint", "resumed after step 5"),
    ],
)
def test_an_example_gets_the_loss_that_it_expects(run, name, words):
    output = run(EXAMPLES / f"{name}.py")
    found, expected = numbers_after("the loss is", output)
    assert found == pytest.approx(expected, abs=3e-5)
    assert words in output


def attached(model, folder):
    with launched(), contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLES / "attach.py"))["main"](str(model))
    return output.getvalue()


def test_the_script_on_trl_learns_a_preference(ranks, tmp_path):
    for part in (trainer_scripts.tokenizer(), trainer_scripts.language_model()):
        part.save_pretrained(tmp_path / "tiny")
    output, _ = ranks.run(2, attached, tmp_path / "tiny", tmp_path)
    margins = [float(one) for one in re.findall(r"'rewards/margins': '(.*?)'", output)]
    assert margins[0] < margins[-1] > 0
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "runs" / "short-answers")


def test_offload_keeps_its_budget(run):
    output = run(EXAMPLES / "offload.py", size=1)
    saved, peak = numbers_after("of ", output)
    assert peak <= 4 < saved
    assert "the gradients are the same: True" in output


@pytest.mark.parametrize(
    "path", sorted(EXAMPLES.glob("recipes/*.yaml")), ids=lambda path: path.stem
)
def test_a_recipe_trains_a_tiny_model(ranks, tmp_path, path):
    tokenizer = tokenizer_with(CLOSED)
    sizes = {"hidden_size": 192, "intermediate_size": 128, "max_position_embeddings": 512}
    for part in (tokenizer, model_of("llama", vocab_size=len(tokenizer), **sizes)):
        part.save_pretrained(tmp_path / "tiny")
    recipe = load_recipe(
        path, [f"--model.name={tmp_path / 'tiny'}", f"--output={tmp_path / 'out'}"]
    )
    ranks.run(2, train, recipe)
    assert all(line["loss"] > 0 < line["grad_norm"] for line in metrics_of(recipe.output))
    before, after = (
        AutoModelForCausalLM.from_pretrained(folder).model.layers[0].mlp.up_proj.weight
        for folder in (tmp_path / "tiny", recipe.output / "model")
    )
    assert not after.equal(before.to(after.dtype))
