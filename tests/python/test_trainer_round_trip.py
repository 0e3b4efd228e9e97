"""The trainer loads what transformers would, and its export has all that the input had."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import shardwise as sw
from families import model_of
from model_folders import (
    VOCABULARY,
    assert_goes_in_and_comes_out,
    edit_json,
    loss_of,
    losses_of,
    recipe_for,
    saved,
    stored_in,
)
from shardwise._cli.main import main
from shardwise._utils import published_folder
from tiny_models import tiny_config, tiny_model
from training import refusal, train


def llama_in(folder, **changes):
    return saved(model_of("llama", vocab_size=VOCABULARY, **changes), folder / "base")


def add_tensors(folder, tensors):
    path = folder / "model.safetensors"
    save_file(load_file(path) | tensors, path, metadata={"format": "pt"})


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("overrides", [[], ["--model.lora={}", "--parallel.pipeline=2"]])
def test_tied_weights_that_differ_in_the_files_are_both_kept(ranks, tmp_path, overrides):
    base = llama_in(tmp_path, tie_word_embeddings=False)
    edit_json(base / "config.json", tie_word_embeddings=True)
    reference = AutoModelForCausalLM.from_pretrained(base)
    output = assert_goes_in_and_comes_out(ranks, 2, reference, base, tmp_path, *overrides)
    assert stored_in(output / "model").keys() == stored_in(base).keys()
    with pytest.raises(sw.CheckpointError, match="tie_word_embeddings=False"):
        sw.checkpoint.load_pretrained(base, model_of("llama", vocab_size=VOCABULARY))


def test_tied_weights_that_are_stored_twice_stay_tied(ranks, tmp_path):
    base = llama_in(tmp_path)
    add_tensors(base, {"lm_head.weight": stored_in(base)["model.embed_tokens.weight"].clone()})
    recipe = recipe_for(base, tmp_path)
    ranks.run(1, train, recipe)
    exported = AutoModelForCausalLM.from_pretrained(recipe.output / "model")
    assert exported.lm_head.weight is exported.model.embed_tokens.weight


@pytest.mark.parametrize("family", ["qwen3_5_moe", "mllama", "llama4", "emu3", "gemma3"])
def test_a_model_that_also_sees_is_exported_whole(ranks, tmp_path, family):
    torch.manual_seed(0)
    config = tiny_config(family, **({"vocabulary_map": {}} if family == "emu3" else {}))
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    base = saved(whole, tmp_path / "base")
    recipe = recipe_for(base, tmp_path, "--optimizer.weight_decay=0.5")
    ranks.run(2, train, recipe)
    exported = type(whole).from_pretrained(recipe.output / "model")
    assert exported.config.architectures == [type(whole).__name__]
    before, after = stored_in(base), stored_in(recipe.output / "model")
    assert before.keys() == after.keys()
    others = [key for key in before if any(word in key for word in ("vis", "vq", "projector"))]
    assert others
    assert all(torch.equal(before[key], after[key]) for key in others)

    ranks.run(
        2, train, recipe_for(base, tmp_path, "--optimizer.weight_decay=0.5", "--train.steps=3")
    )
    first, _, third = losses_of(recipe)
    assert (first, third) == (loss_of(whole), loss_of(exported))


@pytest.mark.parametrize("family", ["emu3", "mllama", "marian"])
def test_the_export_opens_as_the_input_did(ranks, tmp_path, family):
    base = saved(tiny_model(family), tmp_path / "base")
    if (
        family != "marian"
    ):  # Its files lack its table of positions, and those of the others a class.
        tiny_config(family).save_pretrained(base)
    reference = AutoModelForCausalLM.from_pretrained(base)
    assert_goes_in_and_comes_out(ranks, 2, reference, base, tmp_path)


def test_unused_tensors_and_other_files_are_carried_by_every_checkpoint(ranks, tmp_path):
    base = llama_in(tmp_path)
    unused = {"mtp.fc.weight": torch.randn(5, 3).bfloat16(), "mtp.count": torch.tensor(7)}
    add_tensors(base, unused)
    kept = {"LICENSE": b"x", "empty.txt": b"", "assets/a.png": b"\xff", "draft.safetensors": b"d"}
    stale = ["pytorch_model.bin", "consolidated.safetensors", "model.gguf", ".env", "data.jsonl"]
    stale += ["onnx/model.onnx", "onnx/config.json", "pytorch_model.bin.index.json"]
    for name, content in (kept | dict.fromkeys(stale, b'{"text": "held out"}')).items():
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_bytes(content)
    (tmp_path / "secret").write_text("s")
    (base / "notes.txt").symlink_to(tmp_path / "secret")
    expected = files_in(base) - {*stale, "notes.txt"}

    options = [f"--data.eval_path={base / '*.jsonl'}", "--checkpoint.keep=1"]
    ranks.run(2, train, recipe_for(base, tmp_path, *options))
    (base / "model.safetensors").unlink()
    recipe = recipe_for(base, tmp_path, *options, "--train.steps=3")
    ranks.run(2, train, recipe)
    shutil.rmtree(base)
    assert main(["export", str(recipe.output), str(tmp_path / "again")]) == 0
    for folder in (recipe.output / "model", tmp_path / "again"):
        assert files_in(folder) - {"README.md"} == expected
        assert {name: (folder / name).read_bytes() for name in kept} == kept
        stored = load_file(folder / "model.safetensors")
        assert_close({key: stored[key] for key in unused}, unused, rtol=0, atol=0)


def test_the_users_files_stay_and_a_missing_file_comes_back(ranks, tmp_path):
    base = llama_in(tmp_path)
    (base / "README.md").write_text("the base's")
    recipe = recipe_for(base, tmp_path, "--model.lora={}")
    ranks.run(1, train, recipe)
    output, exported = recipe.output, files_in(recipe.output / "model")
    own = ["model/README.md", "model/.git/HEAD", "model/model.gguf", "adapter/README.md"]
    for name in own:
        (output / name).parent.mkdir(exist_ok=True)
        (output / name).write_text(name)
    edit_json(output / "model/generation_config.json", max_length=77)

    recipe = recipe_for(base, tmp_path, "--model.lora={}", "--train.steps=3")
    ranks.run(1, train, recipe)
    assert json.loads((output / "model/generation_config.json.previous").read_text())["max_length"]
    for name in ("model/model.safetensors", "model/tokenizer.json", "adapter/adapter_config.json"):
        content = (output / name).read_bytes()
        (output / name).unlink()
        ranks.run(1, train, recipe)
        assert (output / name).read_bytes() == content
    assert [(output / name).read_text() for name in own] == own
    added = {".git/HEAD", "model.gguf", "generation_config.json.previous"}
    assert files_in(output / "model") == exported | added


@pytest.mark.parametrize("renames", range(4))
def test_an_export_that_is_cut_off_loses_none_of_the_users_files(tmp_path, monkeypatch, renames):
    folder = tmp_path / "model"

    def publish(text, previous):
        draft = tmp_path / text
        draft.mkdir()
        (draft / "config.json").write_text(text)
        return published_folder.publish(draft, folder, previous)

    inventory = publish("first", {})
    for name in "ab":
        (folder / name).write_text(name)
    left = iter(range(renames))

    def until_killed(rename):
        return lambda *paths: (next(left), rename(*paths))

    with monkeypatch.context() as patch:
        for name in ("rename", "replace"):
            patch.setattr(type(folder), name, until_killed(getattr(type(folder), name)))
        with pytest.raises(StopIteration):
            publish("second", inventory)
    assert renames == 0 or not published_folder.is_complete(folder, inventory)
    publish("third", inventory)
    assert [(folder / name).read_text() for name in ("a", "b", "config.json")] == [*"ab", "third"]


@pytest.mark.parametrize("outside", ["../x.safetensors", "{}/x.safetensors"])
@pytest.mark.parametrize("by", ["index", "config"])
def test_weights_outside_the_folder_are_refused(ranks, tmp_path, outside, by):
    base, outside = llama_in(tmp_path), outside.format(tmp_path)
    index = {"weight_map": dict.fromkeys(stored_in(base), outside)}
    (base / "model.safetensors").rename(tmp_path / "x.safetensors")
    if by == "index":
        (base / "model.safetensors.index.json").write_text(json.dumps(index))
    else:
        edit_json(base / "config.json", transformers_weights=outside)
    [message] = ranks.run(1, refusal, recipe_for(base, tmp_path))
    assert f"{outside!r}, which is outside its folder" in message


def test_quantised_models_are_refused_wherever_they_say_so(ranks, tmp_path):
    config = tiny_config("gemma3")
    config.text_config.quantization_config = {"quant_method": "fp8"}
    config.save_pretrained(tmp_path / "inner")
    silent = llama_in(tmp_path)
    add_tensors(silent, {"model.norm.weight": torch.ones(48).to(torch.float8_e4m3fn)})
    for folder in (tmp_path / "inner", silent):
        assert "is quantised" in ranks.run(1, refusal, recipe_for(folder, tmp_path))[0]
