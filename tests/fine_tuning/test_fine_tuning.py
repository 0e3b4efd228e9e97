"""The README's recipe on a real model and chats of mixed length, for `make test-fine-tuning`."""

import collections
import json
import random
import re
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardwise._C import ID_BITS, LABELLED
from shardwise._train.progress import sampler_for
from shardwise._train.recipe_file import load_recipe
from training import SHARDWISE, corpus_of, documents_in, metrics_of

README = Path(__file__).parents[2] / "README.md"
TRAINED, HELD_OUT = 300, 24


def chats_about_python(count):
    """Questions on passages of Python's manual, of one to three turns and 50 to 1,500 tokens."""
    draw = random.Random(0)
    manual = " ".join(" ".join(text.split()) for text in sorted(set(topics.values())))
    sentences = iter(re.findall(r"[A-Z][a-z ][^.]{20,200}\.(?= )", manual))
    for _ in range(count):
        chat = []
        for _ in range(draw.choice([1, 1, 1, 2, 3])):
            size = draw.choices([1, 2, 4, 10, 45], [40, 30, 20, 9, 1])[0]
            passage = [next(sentences) for _ in range(size)]
            which, sentence = draw.choice([("first", passage[0]), ("last", passage[-1])])
            question = f"{' '.join(passage)}\n\nQuote the {which} sentence."
            chat.append({"role": "user", "content": question})
            chat.append({"role": "assistant", "content": f"The manual says: {sentence}"})
        yield chat


def ids_and_labels(tokenizer, chat):
    """The labels are each answer and the token that ends its turn."""
    ids = tokenizer.apply_chat_template(chat)["input_ids"]
    labels = [-100] * len(ids)
    for turn in range(1, len(chat), 2):
        start = len(
            tokenizer.apply_chat_template(chat[:turn], add_generation_prompt=True).input_ids
        )
        end = ids.index(tokenizer.eos_token_id, start) + 1
        labels[start:end] = ids[start:end]
    return tuple(ids), tuple(labels)


@torch.no_grad()
def mean_loss(model, examples):
    losses = []
    for ids, labels in (map(torch.tensor, example) for example in examples):
        logits = model(ids[None]).logits[0, :-1]
        losses.append(F.cross_entropy(logits, labels[1:], reduction="none")[labels[1:] >= 0])
    return torch.cat(losses).mean().item()


def examples_in(rows):
    for marked in documents_in(rows):
        ids = marked & ID_BITS
        yield tuple(ids.tolist()), tuple(ids.where(marked & LABELLED != 0, -100).tolist())


def test_three_keys_fine_tune_a_chat_model(tmp_path):
    chats = list(chats_about_python(TRAINED + HELD_OUT))
    lines = (json.dumps({"messages": chat}) + "\n" for chat in chats[:TRAINED])
    (tmp_path / "chats.jsonl").write_text("".join(lines))
    path = tmp_path / "recipe.yaml"
    path.write_text(re.search(r"```yaml\n(.*?)```", README.read_text(), re.DOTALL)[1])
    subprocess.run([*SHARDWISE, path, "--nproc=2"], check=True)

    recipe = load_recipe(path)
    tokenizer = AutoTokenizer.from_pretrained(recipe.output / "model")
    before, after = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        for name in (recipe.model.name, recipe.output / "model")
    )
    examples = [ids_and_labels(tokenizer, chat) for chat in chats]
    corpus, metrics = corpus_of(recipe.data.path, recipe.data, tokenizer), metrics_of(recipe.output)
    sampler, taken = sampler_for(recipe.train, len(corpus)), []
    for line in metrics:
        taken += sampler.next_batch(len(taken))
        assert line["epoch"] == len(taken) / len(corpus)
    learnt = collections.Counter(examples_in(corpus.take(taken)))
    assert learnt == collections.Counter(examples[:TRAINED])
    first = mean_loss(before, examples_in(corpus.take(taken[: recipe.train.global_batch])))
    assert abs(metrics[0]["loss"] - first) < 0.02 * first  # The run may compute in bf16.

    losses = [mean_loss(model, examples[TRAINED:]) for model in (before, after)]
    ends = 0
    for chat in chats[TRAINED:]:
        prompt = tokenizer.apply_chat_template(
            chat[:1], add_generation_prompt=True, return_tensors="pt"
        )
        answer = after.generate(**prompt, max_new_tokens=100)[0]
        ends += int(answer[-1] == tokenizer.eos_token_id)
    print(f"held-out loss {losses[0]:.3f} to {losses[1]:.3f}; {ends} of {HELD_OUT} answers end")
    assert losses[1] < losses[0] / 2
    assert ends == HELD_OUT
