"""A project whose chats have pictures, and the loss that stock transformers gives each alone."""

import json

import torch
import torch.nn.functional as F
import transformers
import yaml
from PIL import Image

from vision_models import noise, tiny_processor, tiny_vision_model

LR = 2e-3
# The sizes of each record's pictures. Some records have none, and one is longer than a row.
SIZES = {
    "train": [
        [(20, 16)],
        [],
        [(9, 31), (16, 16)],
        [],
        [],
        [(33, 12)],
        [(8, 8)] * 5,
        [],
        [(17, 40)],
    ],
    "eval": [[(16, 24)], [], [], [(40, 17), (12, 12)], []],
}


def records_of(split):
    """A second picture comes with a second question."""
    for index, sizes in enumerate(SIZES[split]):
        words = [{"type": "text", "text": "what" + " so" * (index % 3)}]
        first, rest = [{"type": "image"}] * len(sizes[:1]), [{"type": "image"}] * len(sizes[1:])
        answer = {
            "role": "assistant",
            "content": [{"type": "text", "text": "cat "[: 2 + index % 3] + "dog"}],
        }
        messages = [{"role": "user", "content": first + words}, answer]
        messages += [{"role": "user", "content": words + rest}, answer] * bool(rest)
        names = [f"pictures/{split}-{index}-{number}.png" for number in range(len(sizes))]
        yield {"messages": messages, "images": names}


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_project(folder, family, dtype="float32", **changes):
    """Its one step takes all records. `changes` go to the model's config."""
    processor = tiny_processor(family)
    processor.save_pretrained(folder / "model")
    tiny_vision_model(family, processor, **changes).save_pretrained(folder / "model")
    (folder / "pictures").mkdir()
    for split, sizes in SIZES.items():
        write_records(folder / f"{split}.jsonl", records := list(records_of(split)))
        for record, own in zip(records, sizes, strict=True):
            for name, size in zip(record["images"], own, strict=True):
                noise(*size, seed=sum(name.encode())).save(folder / name)
    recipe = {
        "model": {"name": "model", "dtype": dtype},
        "data": {"path": "train.jsonl", "eval_path": "eval.jsonl", "seq_len": 80},
        "train": {"global_batch": 12, "micro_batch": 2, "clip": None},
        "optimizer": {"lr": LR, "weight_decay": 0},
        "output": "out",
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "recipe.yaml"


def inputs_of(processor, record, folder):
    text = processor.apply_chat_template(record["messages"], tokenize=False)
    images = [Image.open(folder / name).convert("RGB") for name in record["images"]]
    return processor(text=[text], images=[images] if images else None, return_tensors="pt")


def which_are_learnt(ids, tokenizer):
    """Each answer, with the token that ends it."""
    header = tokenizer.encode("<|turn|>assistant\n", add_special_tokens=False)
    is_learnt = torch.zeros(len(ids), dtype=torch.bool)
    for start in range(len(header), len(ids)):
        if ids[start - len(header) : start] == header:
            is_learnt[start : ids.index(tokenizer.eos_token_id, start) + 1] = True
    return is_learnt


def mean_loss(model, folder, split, records=None):
    processor = transformers.AutoProcessor.from_pretrained(model.name_or_path)
    losses = []
    for record in records or records_of(split):
        inputs = inputs_of(processor, record, folder).to(model.dtype)
        ids = inputs["input_ids"][0]
        logits = model(**inputs, use_cache=False).logits[0, :-1].float()
        each = F.cross_entropy(logits, ids[1:], reduction="none")
        losses.append(each[which_are_learnt(ids.tolist(), processor.tokenizer)[1:]])
    return torch.cat(losses).mean()


def reopened(folder, dtype="float32"):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
