"""The stored format: a checkpoint of version 1, and what the reader makes of changes to it."""

import copy
import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import shardwise as sw
from checkpoints import flip_bit
from shardwise._checkpoint import manifest_file
from shardwise._checkpoint.reader import Reader

# From two ranks, after one step of AdamW with gradients of 1. It must never be written again.
VERSION_1 = Path(__file__).parent / "fixtures" / "checkpoint-v1"


def load(path):
    model = nn.Linear(3, 5)
    optimizer = torch.optim.AdamW(model.parameters())
    return model, optimizer, sw.checkpoint.load(path, model, optimizer)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "checkpoint")


def content_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def write_with_checksum(folder, content):
    content = {key: value for key, value in content.items() if key != "crc32c"}
    checksum = manifest_file.crc32c(json.dumps(content, separators=(",", ":")).encode())
    (folder / "manifest.json").write_text(json.dumps(content | {"crc32c": checksum}, indent=1))


def test_version_1_opens_whole():
    model, optimizer, extra = load(VERSION_1)
    assert torch.equal(model.weight, torch.arange(15.0).view(5, 3))
    assert torch.equal(model.bias, -torch.arange(5.0))
    assert optimizer.param_groups[0]["betas"] == (0.5, 0.75)
    state = optimizer.state[model.weight]
    assert (state["step"], *state["exp_avg"].unique(), *state["exp_avg_sq"].unique()) == (
        1,
        0.5,
        0.25,
    )
    assert model.bias not in optimizer.state
    assert extra.pop("ids").tolist() == [1, 2]
    assert extra == {"step": 1, 2: (None, float("inf"), b"ok", {"a"}, torch.bfloat16)}


def test_a_newer_version_is_refused_by_name(folder):
    (folder / "manifest.json").write_text(
        json.dumps({"format": manifest_file.FORMAT, "version": 2})
    )
    with pytest.raises(sw.CheckpointError, match=r"format version 2, .* up to version 1; upgrade"):
        load(folder)


def test_a_flipped_bit_in_the_version_is_damage(folder):
    (folder / "manifest.json").write_text(json.dumps(content_of(folder) | {"version": 3}))
    with pytest.raises(sw.CheckpointError, match="is damaged"):
        load(folder)


@pytest.mark.parametrize("name", ["../outside", "/etc/hostname", "a/../../b", "..", "", "a\0"])
def test_paths_cannot_leave_the_folder(folder, name):
    content = content_of(folder)
    old = json.dumps(next(iter(content["files"])))
    write_with_checksum(folder, json.loads(json.dumps(content).replace(old, json.dumps(name))))
    with pytest.raises(sw.CheckpointError, match="outside the checkpoint's folder"):
        load(folder)


def test_no_flipped_bit_goes_unnoticed(folder):
    draw = random.Random(0)
    for file in sorted(folder.iterdir()):
        for offset in draw.sample(range(file.stat().st_size), 100):
            flip_bit(file, offset)
            with pytest.raises(sw.CheckpointError, match=file.name):
                load(folder)
            flip_bit(file, offset)


def slots_in(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from slots_in(node[key])


def test_any_manifest_loads_or_is_refused(folder):
    draw = random.Random(0)
    original = content_of(folder)
    odd = [None, True, -1, 0, 1, 3, 2**62, 2**70, 0.5, "", "float64", [], [[]], {}, {"tensor": "x"}]
    refused = 0
    for _ in range(1500):
        content = copy.deepcopy(original)
        slots = list(slots_in(content))
        (node, key), (other, its_key) = draw.choices(slots, k=2)
        node[key] = draw.choice([*odd, copy.deepcopy(other[its_key])])
        if draw.random() < 0.2:
            del node[key]
        write_with_checksum(folder, content)
        try:
            reader = Reader(folder)
            for name in reader.manifest["tensors"]:
                assert list(reader.whole(name).shape) == reader.shape_of(name)
            reader.value(reader.manifest["extra"])
        except sw.CheckpointError:
            refused += 1
    assert 1000 < refused < 1500


@pytest.mark.parametrize("text", ["", "[" * 100_000, "null", '{"format": 1e999}', "\xff"])
def test_so_is_any_text(folder, text):
    (folder / "manifest.json").write_text(text, encoding="latin-1")
    with pytest.raises(sw.CheckpointError, match=r"manifest\.json is damaged"):
        load(folder)
