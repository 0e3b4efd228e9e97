"""`shardwise chat`."""

import io
import shutil
from unittest import mock

import pytest
from transformers import AutoTokenizer

from chats import CLOSED, bot, tokenizer_with, user
from model_folders import edit_json, recipe_for
from models import language_model
from shardwise._cli.main import main
from shardwise._models.generation import Generator
from training import train

CHAT = [user("Colour?"), bot("red lamp now"), user("Colour?"), bot("blue\x1b[2J")]


@pytest.fixture(scope="module")
def output(ranks, tmp_path_factory):
    """A run that has learnt the chat by heart, on a base that stops at another token."""
    folder, tokenizer = tmp_path_factory.mktemp("chat"), tokenizer_with(CLOSED)
    model = language_model("llama", vocabulary=len(tokenizer))
    model.config.max_position_embeddings = 128
    for part in (model, tokenizer):
        part.save_pretrained(folder / "base")
    recipe = recipe_for(folder / "base", folder, "--train.steps=80", record={"messages": CHAT})
    ranks.run(1, train, recipe)
    return recipe.output


@pytest.fixture
def chat(capsys, monkeypatch):
    def run(*arguments, typed="", code=0):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        assert main(["chat", *map(str, arguments)]) == code
        captured = capsys.readouterr()
        return captured.err if code else captured.out

    return run


def test_it_answers_with_the_results_template_and_stops(chat, output):
    assert chat(output, "--prompt=Colour?") == "red lamp now\n"
    assert chat(output / "model", "--prompt=Colour?", "--max-new-tokens=2") == "red lamp\n"


def test_it_remembers_the_chat_and_escapes_control_codes(chat, output):
    shown = chat(output, typed="Colour?\n\nColour?\n/reset\nColour?\n")
    assert shown == "red lamp now\nblue\\u001b[2J\nred lamp now\n"


def test_the_answer_comes_in_pieces(output):
    with mock.patch("builtins.print") as printing:
        main(["chat", str(output), "--prompt=Colour?"])
    pieces = [call[0][0] for call in printing.call_args_list if any(call[0])]
    assert ("".join(pieces), len(pieces) >= 3) == ("red lamp now", True)


def test_it_stops_at_the_end_of_a_turn_that_the_config_does_not_list(chat, output, tmp_path):
    folder = shutil.copytree(output / "model", tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=0)
    assert chat(folder, "--prompt=Colour?") == "red lamp now\n"


def test_old_turns_make_room(chat, output):
    with mock.patch.object(Generator, "stream", autospec=True, side_effect=Generator.stream) as spy:
        chat(output, "--system=Be brief", "--max-new-tokens=20", typed="Colour?\n" * 12)
    prompts = [call[0][1]["input_ids"][0] for call in spy.call_args_list]
    assert 70 < max(map(len, prompts)) <= 108
    assert (
        AutoTokenizer.from_pretrained(output / "model")
        .decode(prompts[-1])
        .startswith("<|user|>Be brief")
    )


def test_adapters_answer_as_their_merged_model_which_has_no_template(
    chat, ranks, recipe_path, tmp_path
):
    recipe = recipe_for(
        recipe_path.parent / "llama", tmp_path, "--model.lora={}", "--train.steps=20"
    )
    ranks.run(1, train, recipe)
    base, merged, adapted = (
        chat(folder, "--prompt=the name", "--max-new-tokens=6")
        for folder in (recipe.model.name, recipe.output, recipe.output / "adapter")
    )
    assert base != merged == adapted


def test_what_cannot_be_answered_is_refused(chat, output, tmp_path):
    assert "tokens; give 1 to 127" in chat(output, f"--prompt={'?!' * 200}", code=2)
    assert "is not a folder" in chat(tmp_path / "absent", code=2)
    assert "has no config.json" in chat(tmp_path, code=2)
    shutil.copytree(output / "checkpoints", tmp_path / "checkpoints")
    assert "has no model yet" in chat(tmp_path, code=2)
