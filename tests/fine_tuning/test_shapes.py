"""A real vision-language model learns to name shapes, for `make test-fine-tuning`."""

import json
import re
import subprocess

import torch
import yaml
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import shape_chats
from training import SHARDWISE

TRAINED, HELD_OUT = 200, 40
WORDS = re.compile("|".join([*shape_chats.COLOURS, *shape_chats.SHAPES]))


@torch.no_grad()
def share_named(name, path, **settings):
    """With stock transformers. A right answer has the right colours and shapes in turn."""
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    processor, right = AutoProcessor.from_pretrained(name, **settings), []
    for record in map(json.loads, path.read_text().splitlines()):
        question, answer = record["messages"]
        text = processor.apply_chat_template([question], add_generation_prompt=True)
        images = [Image.open(path.parent / file) for file in record["images"]]
        inputs = processor(text=text, images=images, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=24, do_sample=False)
        said = processor.decode(ids[0, inputs["input_ids"].shape[1] :]).lower()
        right.append(WORDS.findall(said) == WORDS.findall(answer["content"][0]["text"]))
    return sum(right) / len(right)


def test_it_names_the_shapes_in_pictures_that_it_has_not_seen(tmp_path):
    trained = shape_chats.write(tmp_path / "trained.jsonl", TRAINED, seed=0)
    held_out = shape_chats.write(tmp_path / "held-out.jsonl", HELD_OUT, seed=1)
    recipe = {
        "model": {"name": shape_chats.MODEL, "processor": shape_chats.PROCESSOR},
        "data": {"path": trained.name},
        "train": {"global_batch": 4},
        "optimizer": {"schedule": "linear", "warmup": 0.1},
        "output": "out",
    }
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    subprocess.run([*SHARDWISE, tmp_path / "recipe.yaml", "--nproc=2"], check=True)

    before = share_named(shape_chats.MODEL, held_out, **shape_chats.PROCESSOR)
    after = share_named(tmp_path / "out/model", held_out)
    print(f"{before:.0%} of the held-out chats are answered right before, and {after:.0%} after")
    assert after >= max(0.75, before + 0.25)
