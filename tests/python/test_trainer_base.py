"""The frozen base under LoRA: its dtype, its quantisation, and checkpoints that refer to it."""

import gc
import json
import shutil
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import shardwise as sw
from families import model_of
from model_folders import VOCABULARY, edit_json, loss_of, losses_of, recipe_for, saved, stored_in
from operators import NF4, ops, rounded
from shardwise._cli.main import main
from shardwise._train.trainer import Trainer
from training import printed_by, refusal, train

pytestmark = pytest.mark.filterwarnings("ignore")

LORA = "--model.lora.rank=2"
# Some rows are whole blocks of 64, and others are not.
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 128, "num_attention_heads": 4}


def base_in(folder, family="llama", dtype=torch.bfloat16, **changes):
    return saved(model_of(family, **SIZES | changes).to(dtype), folder / "base")


def opened(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def export(*arguments):
    return main(["export", *map(str, arguments)])


def weights_in_training(recipe):
    """Trains, and returns the dtype of each weight of the model."""
    step, found = Trainer.step, {}

    def noting(trainer, *arguments):
        found.update({name: one.dtype for name, one in trainer.model.named_parameters()})
        return step(trainer, *arguments)

    with mock.patch.object(Trainer, "step", noting):
        train(recipe)
    return found


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_frozen_weights_keep_their_dtype_and_stay_out_of_checkpoints(
    ranks, tmp_path, stored, family
):
    base = base_in(tmp_path, family, stored)
    recipe = recipe_for(base, tmp_path, LORA)
    [dtypes, _] = ranks.run(2, weights_in_training, recipe)
    assert {(".lora_" in name, dtype) for name, dtype in dtypes.items()} == {
        (True, torch.float32),
        (False, stored),
    }
    assert losses_of(recipe)[0] == loss_of(opened(base))
    manifest = json.loads(next(recipe.output.glob("checkpoints/*/manifest.json")).read_text())
    assert all(".lora_" in key for key in manifest["model"])
    assert manifest["base"]["name"] == str(base)
    assert {one.dtype for one in stored_in(recipe.output / "model").values()} == {torch.float32}
    adapted = peft.PeftModel.from_pretrained(opened(base), recipe.output / "adapter")
    assert loss_of(opened(recipe.output / "model")) == loss_of(adapted).expected


def mappings_in_training(recipe):
    """Trains without garbage collections, and returns what the process maps during its steps."""
    step, found = Trainer.step, []

    def noting(*arguments):
        found.append(Path("/proc/self/maps").read_text())
        return step(*arguments)

    gc.disable()
    try:
        with mock.patch.object(Trainer, "step", noting):
            train(recipe)
    finally:
        gc.enable()
    return found[0]


def test_the_files_of_the_base_take_no_memory_once_it_is_loaded(ranks, tmp_path):
    base = base_in(tmp_path)
    [mappings] = ranks.run(1, mappings_in_training, recipe_for(base, tmp_path, LORA))
    assert "libtorch" in mappings
    assert str(base) not in mappings


def test_a_base_may_move_and_be_cut_anew_but_not_change(ranks, tmp_path):
    base = base_in(tmp_path)
    unbroken = recipe_for(base, tmp_path / "unbroken", LORA, "--train.steps=3")
    ranks.run(1, train, unbroken)
    ranks.run(1, train, recipe_for(base, tmp_path, LORA))

    model = AutoModelForCausalLM.from_pretrained(base)
    moved = saved(model, tmp_path / "moved", max_shard_size="100KB")
    model.model.norm.weight.data[0] += 1
    saved(model, base)
    [message] = ranks.run(1, refusal, recipe_for(base, tmp_path, LORA, "--train.steps=3"))
    assert f"the base model '{base}', but model.name, '{base}', has other weights" in message
    shutil.rmtree(base)
    [message] = ranks.run(1, refusal, recipe_for(base, tmp_path, LORA, "--train.steps=3"))
    assert f"{base} is not a folder" in message

    resumed = recipe_for(moved, tmp_path, LORA, "--train.steps=3")
    assert "resume  from step 2" in ranks.run(1, printed_by, resumed)[0]
    assert losses_of(resumed) == losses_of(unbroken)
    assert_close(*(stored_in(one.output / "model") for one in (resumed, unbroken)), rtol=0, atol=0)


def test_adapters_are_exported_with_or_without_their_base(ranks, tmp_path, capsys):
    project = tmp_path / "project"
    ranks.run(1, train, recipe_for(base_in(project), project, LORA))
    project = project.rename(tmp_path / "renamed")
    output = project / "out"

    def assert_same(folder, name):
        assert_close(stored_in(folder), stored_in(output / name), rtol=0, atol=0)

    assert export(output, tmp_path / "beside") == 0
    assert_same(tmp_path / "beside", "model")

    moved = (project / "base").rename(tmp_path / "elsewhere")
    assert export(output, tmp_path / "alone", "--adapter-only") == 0
    assert_same(tmp_path / "alone/adapter", "adapter")
    assert export(output, tmp_path / "later") == 2
    assert f"the base model '{tmp_path / 'project/base'}', but" in capsys.readouterr().err
    assert [one.name for one in (tmp_path / "later").iterdir()] == ["adapter"]
    assert export(output, tmp_path / "wrong", "--base", output / "model") == 2
    assert "has other weights" in capsys.readouterr().err
    assert export(output, tmp_path / "found", "--base", moved) == 0
    assert_same(tmp_path / "found", "model")
    assert_same(tmp_path / "found/adapter", "adapter")
    assert peft.LoraConfig.from_pretrained(
        tmp_path / "found/adapter"
    ).base_model_name_or_path == str(moved)

    shutil.rmtree(output / "model")  # As if the run had been killed before its export.
    ranks.run(1, train, recipe_for(moved, project, LORA))
    assert_same(tmp_path / "found", "model")


def test_loading_such_a_checkpoint_reads_the_base_too(ranks, tmp_path):
    base = base_in(tmp_path)
    recipe = recipe_for(base, tmp_path, LORA)
    ranks.run(1, train, recipe)
    model = AutoModelForCausalLM.from_config(opened(base).config)
    peft.inject_adapter_in_model(peft.LoraConfig.from_pretrained(recipe.output / "adapter"), model)
    checkpoint = next(recipe.output.glob("checkpoints/*"))
    sw.checkpoint.load(checkpoint, model)
    assert loss_of(model) == loss_of(opened(recipe.output / "model")).expected
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(sw.CheckpointError, match="the base model"):
        sw.checkpoint.load(checkpoint, model)
    model.name_or_path = str(moved)
    sw.checkpoint.load(checkpoint, model)


def test_a_run_whose_checkpoints_hold_the_base_needs_no_other(ranks, tmp_path):
    base = base_in(tmp_path)
    unbroken = recipe_for(base, tmp_path / "unbroken", LORA, "--train.steps=3")
    ranks.run(1, train, unbroken)
    ranks.run(1, train_holding_the_base, recipe_for(base, tmp_path, LORA))
    (base / "model.safetensors").unlink()
    resumed = recipe_for(base, tmp_path, LORA, "--train.steps=3")
    ranks.run(2, train, resumed)
    assert losses_of(resumed) == pytest.approx(losses_of(unbroken), rel=1e-5)
    assert export(resumed.output, tmp_path / "again") == 0


def train_holding_the_base(recipe):
    with mock.patch("shardwise._train.inputs._reference_to_base", return_value=None):
        train(recipe)


@pytest.mark.parametrize(
    ("format", "family", "size", "layout"),
    [
        ("nf4", "llama", 1, "{}"),
        ("nf4", "gpt2", 2, "{}"),
        ("nf4", "qwen2", 2, "{tensor: 2}"),
        ("nf4", "llama", 2, "{context: 2}"),
        ("nf4", "llama", 2, "{pipeline: 2}"),
        ("nf4", "qwen3_moe", 3, "{pooled: false}"),
        ("int8", "llama", 2, "{}"),
        ("int8", "gpt2", 2, "{tensor: 2}"),
    ],
)
def test_a_quantized_run(ranks, tmp_path, format, family, size, layout):
    base = base_in(tmp_path, family)
    options = LORA, f"--model.quantize={format}", f"--parallel={layout}", "--memory.recompute=true"
    recipe = recipe_for(base, tmp_path, *options)
    dtypes = ranks.run(size, weights_in_training, recipe)[0]
    assert torch.uint8 in dtypes.values()
    longer = recipe_for(base, tmp_path, *options, "--train.steps=3")
    adapted = peft.PeftModel.from_pretrained(
        rounded(opened(base), format), recipe.output / "adapter"
    )
    merged = peft.PeftModel.from_pretrained(
        opened(base), recipe.output / "adapter"
    ).merge_and_unload()
    assert_close(opened(recipe.output / "model").state_dict(), merged.state_dict())
    printed = ranks.run(size, printed_by, longer)[0]
    assert "would change" not in printed  # The probe is not misled by rounding.

    first, _, third = losses_of(longer)
    wanted = [loss_of(one).expected for one in (rounded(opened(base), format), adapted)]
    assert [first, third] == pytest.approx(wanted, rel=2e-5 if format == "nf4" else 3e-3)
    assert third < first


def store_as_bitsandbytes(base, is_nested, spared):
    """Rewrites the folder in that format, and returns the model that it then stands for."""
    model, tensors = opened(base), stored_in(base)
    for path in set(sw.describe(model).quantizable) - {spared}:
        key, weight = f"{path}.weight", model.get_submodule(path).weight.data
        blocks = ops.quantize(weight, "nf4").view(-1, 36)
        codes, absmax = blocks[:, :32].flatten(), blocks[:, 32:].flatten().view(torch.float32)
        state = {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": weight.shape}
        tensors |= {key: codes[: (weight.numel() + 1) // 2, None], f"{key}.absmax": absmax}
        if is_nested:
            offset, levels = absmax.mean().item(), torch.linspace(-1, 1, 256)
            parts = (absmax - offset).split(256)
            factors = torch.stack([part.abs().max() for part in parts])
            each = factors.repeat_interleave(256)[: len(absmax)]
            small = (((absmax - offset) / each)[:, None] - levels).abs().argmin(1)
            absmax = levels[small] * each + offset
            tensors[f"{key}.absmax"] = small.byte()
            tensors |= {f"{key}.nested_absmax": factors, f"{key}.nested_quant_map": levels}
            state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": offset}
        tensors[f"{key}.quant_map"] = NF4.clone()
        text = json.dumps(state).encode()
        tensors[f"{key}.quant_state.bitsandbytes__nf4"] = torch.tensor([*text], dtype=torch.uint8)
        levels = NF4[torch.stack([codes // 16, codes % 16], 1).long()].view(-1, 64)
        weight.copy_((levels * absmax[:, None]).flatten()[: weight.numel()].view_as(weight))
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    edit_json(base / "config.json", quantization_config=settings)
    return model


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_model_that_bitsandbytes_has_stored(ranks, tmp_path, is_nested):
    base, spared = base_in(tmp_path), "model.layers.1.mlp.down_proj"
    reference = store_as_bitsandbytes(base, is_nested, spared)
    assert "add model.lora" in ranks.run(1, refusal, recipe_for(base, tmp_path))[0]
    recipe = recipe_for(base, tmp_path, LORA)
    [dtypes, _] = ranks.run(2, weights_in_training, recipe)
    assert dtypes[f"{spared}.base_layer.weight"] == torch.bfloat16
    assert dtypes["model.layers.1.mlp.up_proj.base_layer.weight"] == torch.uint8
    assert losses_of(recipe)[0] == loss_of(reference)
    adapted = peft.PeftModel.from_pretrained(reference, recipe.output / "adapter")
    assert loss_of(opened(recipe.output / "model")) == loss_of(adapted).expected


def test_quantization_needs_adapters_and_lasts_for_the_run(ranks, tmp_path):
    base = base_in(tmp_path)
    [message] = ranks.run(1, refusal, recipe_for(base, tmp_path, "--model.quantize=nf4"))
    assert "model.quantize is nf4, and such weights stay frozen; add model.lora" in message
    ranks.run(1, train, recipe_for(base, tmp_path, LORA, "--model.quantize=nf4"))
    [message] = ranks.run(1, refusal, recipe_for(base, tmp_path, LORA, "--train.steps=3"))
    assert "model.quantize was nf4 and is now None" in message
