"""What a recipe of three keys does: one epoch on whole records, with held-out data held out."""

import collections
import json
import random
import shutil
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from chats import CLOSED, bot, tokenizer_with, user
from families import model_of
from shardwise._C import ID_BITS, LABELLED
from shardwise._data.files import origins_of
from shardwise._data.settings import Data
from shardwise._train.output import is_written_by_run
from shardwise._train.progress import Progress, sampler_for
from shardwise._train.recipe import Train
from shardwise._train.recipe_file import load_recipe
from shardwise._train.trainer import Trainer
from shardwise.errors import InputError
from training import corpus_of, documents_in, metrics_of, printed_by, refusal, train


def write_chats(path, lengths):
    """Each has about so many tokens, and its own answer."""
    draw = random.Random(0)
    texts = ["".join(draw.choices("0123456789", k=length - 6)) for length in lengths]
    chats = [[user(text[: len(text) // 2]), bot(text[len(text) // 2 :])] for text in texts]
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return chats


@pytest.fixture
def project(tmp_path):
    """A recipe of three keys, for a base model whose config does not stop at a turn's end."""
    tokenizer = tokenizer_with(CLOSED)
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 1, "max_position_embeddings": 2048}
    for part in (tokenizer, model_of("llama", **sizes)):
        part.save_pretrained(tmp_path / "base")
    text = "model: {name: base}\ndata: {path: chats.jsonl}\noutput: out\n"
    (tmp_path / "recipe.yaml").write_text(text)
    return tmp_path / "recipe.yaml"


def documents_seen(recipe):
    """The steps are left out, which would take long."""
    seen, step = [], Trainer.step

    def recording(trainer, batch, *arguments):
        seen.extend(document.tolist() for document in documents_in(batch))
        return step(trainer, batch[:1, :8], *arguments)

    with mock.patch.object(Trainer, "step", recording):
        train(recipe)
    return seen


def test_every_labelled_token_is_learnt_once(ranks, project):
    draw = random.Random(1)
    chats = write_chats(
        project.parent / "chats.jsonl", [draw.randint(150, 900) for _ in range(1000)]
    )
    recipe, tokenizer = load_recipe(project), tokenizer_with(CLOSED)
    [seen] = ranks.run(1, documents_seen, recipe)

    def decoded(tokens):
        return tokenizer.decode([token & ID_BITS for token in tokens])

    learnt = [(decoded(one), decoded(filter(LABELLED.__and__, one))) for one in seen]
    texts = tokenizer.apply_chat_template(chats, tokenize=False)
    answers = [chat[1]["content"] + "<|end|>" for chat in chats]
    assert collections.Counter(learnt) == collections.Counter(zip(texts, answers, strict=True))
    assert metrics_of(recipe.output)[-1]["epoch"] == 1


def loss_on_whole(model, tokenizer, chats):
    losses = []
    for chat in chats:
        ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"][0, :-1]
        start = len(
            tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
        )
        logits = model(ids[None]).logits[0]
        losses.append(F.cross_entropy(logits[start - 1 : -1], ids[start:], reduction="none"))
    return torch.cat(losses).mean().item()


@pytest.mark.parametrize("size", [1, 2])
def test_records_longer_than_a_row_are_learnt_and_evaluated_whole(ranks, project, size):
    folder = project.parent
    chats = write_chats(folder / "chats.jsonl", [500, 30, 97, 96, 40, 333])
    held_out = write_chats(folder / "eval.jsonl", [20, 501, 140])
    options = ["--data.seq_len=96", f"--data.eval_path={folder / 'eval.jsonl'}"]
    ranks.run(size, train, load_recipe(project, [*options, "--model.dtype=float32"]))
    [line], tokenizer = metrics_of(folder / "out"), tokenizer_with(CLOSED)
    before, after = map(
        AutoModelForCausalLM.from_pretrained, (folder / "base", folder / "out/model")
    )
    assert line["loss"] == pytest.approx(loss_on_whole(before, tokenizer, chats), rel=1e-5)
    assert line["eval_loss"] == pytest.approx(loss_on_whole(after, tokenizer, held_out), rel=1e-5)


@pytest.mark.parametrize("record", ["chat", "pair"])
def test_the_export_gives_the_answer_and_stops(ranks, project, record):
    folder, chat = project.parent, [user("Colour?"), bot("red")]
    pair = {"prompt": "Colour: ", "completion": "red"}
    (folder / "chats.jsonl").write_text(
        json.dumps({"messages": chat} if record == "chat" else pair)
    )
    ranks.run(1, train, load_recipe(project, ["--train.epochs=30", "--optimizer.lr=0.01"]))
    tokenizer = AutoTokenizer.from_pretrained(folder / "out" / "model")
    model = AutoModelForCausalLM.from_pretrained(folder / "out" / "model")
    prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, tokenize=False)
    ids = tokenizer(prompt if record == "chat" else pair["prompt"], return_tensors="pt")[
        "input_ids"
    ]
    answer = tokenizer.decode(model.generate(ids, max_new_tokens=20)[0, ids.shape[1] :])
    assert answer == ("red<|end|>" if record == "chat" else "red</s>")


@pytest.mark.parametrize(
    ("lengths", "max_len", "expected"),
    [
        ([20] * 9, 8192, 128),
        ([150, 256] * 9, 8192, 256),
        ([100] * 200 + [700], 8192, 128),
        ([100, 3000], 8192, 1024),
        ([50, 60], 64, 64),
    ],
)
def test_the_row_length_comes_from_the_data(tmp_path, lengths, max_len, expected):
    write_chats(path := tmp_path / "a.jsonl", lengths)
    summary = corpus_of(path, Data(path=path, max_len=max_len), tokenizer_with(CLOSED)).summary
    assert (summary.seq_len, summary.tokens) == (expected, sum(lengths))


def test_a_record_is_cut_or_dropped_only_if_the_user_asks(ranks, project):
    write_chats(path := project.parent / "chats.jsonl", [20, 2049, 2048])
    [message] = ranks.run(1, refusal, load_recipe(project))
    assert "chats.jsonl, line 2: the record has more than 2,048 tokens (data.max_len)" in message
    options = ["--data.overlong=drop", "--data.max_len=100"]
    assert "2 record(s) of" in ranks.run(1, printed_by, load_recipe(project, options))[0]

    _, start, end = write_chats(path, [20, 50, 200])
    tokenizer = tokenizer_with(CLOSED)
    corpus = corpus_of(path, Data(path=path, max_len=40, overlong="truncate"), tokenizer)
    found = [(one & ID_BITS).tolist() for one in documents_in(corpus.take(range(len(corpus))))]
    start, end = tokenizer.apply_chat_template([start, end])["input_ids"]
    assert (found[1:], corpus.summary.truncated) == ([start[:40], end[-40:]], 2)


@pytest.mark.parametrize("key", ["prompt", "messages"])
def test_a_huge_prompt_is_refused_before_much_of_it_is_tokenised(tmp_path, key):
    prompt, tokenizer = "red lamp " * 1_800_000, tokenizer_with(CLOSED)
    record = {"prompt": prompt, "completion": "b", "messages": [user(prompt), bot("b")]}
    (path := tmp_path / "a.json").write_text(
        json.dumps({k: record[k] for k in (key, "completion")})
    )
    kind = type(tokenizer)
    with (
        mock.patch.object(kind, "__call__", autospec=True, side_effect=kind.__call__) as spy,
        pytest.raises(InputError, match="more than 8,192 tokens"),
    ):
        corpus_of(path, Data(path=path), tokenizer)
    assert 0 < sum(len(text) for one in spy.call_args_list for text in one.args[1]) < 300_000


@pytest.mark.parametrize(("rows", "batch"), [(1, 8), (10, 3), (16, 8), (30, 7)])
@pytest.mark.parametrize("epochs", [0.1, 1, 2, 2.5])
def test_each_epoch_takes_each_row_once(rows, batch, epochs):
    sampler = sampler_for(Train(epochs=epochs, global_batch=batch), rows)
    progress, taken = Progress(), []
    last = sampler.last_step(progress.step, progress.rows)
    while progress.step < last:
        taken += (indices := sampler.next_batch(progress.rows))
        progress = Progress(progress.step + 1, len(taken))
        assert 0 < len(indices) <= batch
        assert sampler.last_step(progress.step, progress.rows) == last
    assert len(taken) == -(-int(10 * epochs) * rows // 10)
    for start in range(0, len(taken), rows):
        assert len(set(epoch := taken[start : start + rows])) == len(epoch)


def test_more_epochs_go_on_as_one_longer_run_would(ranks, project):
    write_chats(project.parent / "chats.jsonl", [100] * 11)
    for output, epochs in [("longer", 1), ("longer", 2), ("whole", 2)]:
        options = [f"--output={project.parent / output}", f"--train.epochs={epochs}"]
        ranks.run(2, train, load_recipe(project, options))
    longer, whole = (
        [(line["epoch"], line["loss"]) for line in metrics_of(project.parent / name)]
        for name in ("longer", "whole")
    )
    assert longer == whole
    assert [epoch for epoch, _ in whole] == [8 / 11, 1, 19 / 11, 2]
    shorter = load_recipe(project, [f"--output={project.parent / 'whole'}"])
    assert "train.epochs is 1.0, but 2.00 are done" in ranks.run(1, refusal, shorter)[0]


def test_training_and_evaluation_share_no_file(tmp_path):
    data, output = tmp_path / "data", tmp_path / "data" / "run"
    (output / "model").mkdir(parents=True)
    for name in ("train.jsonl", "valid.jsonl", "run/metrics.jsonl", "run/model/config.json"):
        (data / name).write_text("{}")
    (tmp_path / "link.jsonl").symlink_to(data / "valid.jsonl")

    def names(path, eval_path):
        origins = origins_of(
            Data(path=path, eval_path=eval_path), lambda file: is_written_by_run(file, output)
        )
        return [[file.name for file in one.files] for [one] in origins]

    apart = [["train.jsonl"], ["valid.jsonl"]]
    assert names(data, data / "valid.jsonl") == apart
    assert names(data / "*.jsonl", data / ".." / "data" / "valid.jsonl") == apart
    assert names(data / "train.jsonl", data) == apart
    assert names(data, tmp_path / "link.jsonl")[0] == ["train.jsonl"]
    assert names(data / "valid.jsonl", data / "valid.jsonl") == [["valid.jsonl"]] * 2
    (data / "train.jsonl").rename(data / "train.xlsx")
    with pytest.raises(InputError, match="nothing is held out"):
        names(data, data / "valid.jsonl")


def test_a_held_out_file_in_the_data_folder_is_not_trained_on(ranks, project):
    (data := project.parent / "data").mkdir()
    write_chats(data / "valid.jsonl", [30] * 4)
    write_chats(data / "train.jsonl", [40] * 3)
    for name, options in [("all", []), ("apart", [f"--data.eval_path={data / 'valid.jsonl'}"])]:
        recipe = load_recipe(project, [f"--data.path={data}", *options])
        assert len(ranks.run(1, documents_seen, recipe)[0]) == {"all": 7, "apart": 3}[name]
        shutil.rmtree(recipe.output)
