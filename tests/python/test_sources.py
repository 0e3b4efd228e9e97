"""Several sources, records that are held out, and a limit on how many are read."""

import collections
import contextlib
import io
import json
import re
import shutil
from unittest import mock

import datasets
import pytest
import yaml
from transformers import AutoModelForCausalLM

from shardwise._C import ID_BITS
from shardwise._train import preparation
from shardwise._train.recipe_file import load_recipe
from shardwise._train.trainer import Trainer
from shardwise.errors import InputError
from training import (
    documents_in,
    mean_loss,
    metrics_of,
    refusal,
    train,
)


def write(path, numbers, key="input_ids"):
    """Each record fills a row of 8, and its first token is its number."""
    path.write_text("".join(json.dumps({key: [n, *range(1, 8)]}) + "\n" for n in numbers))
    return path.name


@pytest.fixture
def recipe(recipe_path, tmp_path):
    def load(data, *overrides):
        model = {"name": str(recipe_path.parent / "llama"), "dtype": "float32"}
        content = {"model": model, "data": {"seq_len": 8} | data, "output": "out"}
        (tmp_path / "recipe.yaml").write_text(
            yaml.safe_dump(content | {"train": {"global_batch": 4}})
        )
        return load_recipe(tmp_path / "recipe.yaml", overrides)

    return load


def numbers_in(rows):
    return [int(document[0] & ID_BITS) for document in documents_in(rows)]


def records_seen(recipe):
    """Returns the numbers of the records that are trained on, in order, and the held-out rows."""
    with (
        mock.patch.object(Trainer, "step", autospec=True, side_effect=Trainer.step) as step,
        mock.patch.object(Trainer, "evaluate", autospec=True, side_effect=Trainer.evaluate) as test,
    ):
        train(recipe)
    corpus = test.call_args[0][1] if test.called else None
    held_out = corpus and corpus.take(range(len(corpus)))
    return [number for call in step.call_args_list for number in numbers_in(call[0][1])], held_out


def dry_run(recipe):
    with contextlib.redirect_stdout(out := io.StringIO()):
        preparation.dry_run(recipe, 1, "cpu")
    return out.getvalue()


def dry_run_on_hub(recipe):
    """Returns what a dry run prints, and how many records it has asked an endless dataset for."""

    def endless():
        for asked.count in range(10**9):
            yield {"input_ids": [asked.count % 100, 1, 2]}

    asked = mock.Mock()
    dataset = datasets.IterableDataset(
        datasets.iterable_dataset.ExamplesIterable(lambda: enumerate(endless()), {})
    )
    with mock.patch("datasets.load_dataset", return_value=dataset):
        return dry_run(recipe), asked.count


def test_sources_without_weights_are_each_learnt_once(ranks, recipe, tmp_path):
    paths = [write(tmp_path / "a.jsonl", range(100, 109)), write(tmp_path / "b.jsonl", range(3))]
    seen, _ = ranks.run(1, records_seen, recipe({"path": paths}))[0]
    assert sorted(seen) == [*range(3), *range(100, 109)]
    shown = ranks.run(1, dry_run, recipe({"path": paths}))[0]
    assert re.search(r"75.0% from \S+a.jsonl.*\n.*25.0% from \S+b.jsonl", shown)


def test_weights_give_the_same_mixture_on_any_layout_and_across_a_resume(ranks, recipe, tmp_path):
    large = {"path": write(tmp_path / "a.jsonl", range(100, 107))}
    small = {"path": write(tmp_path / "b.jsonl", range(5), "ids"), "columns": {"input_ids": "ids"}}
    data = {"path": [large, small | {"weight": 3}]}
    shown = ranks.run(1, dry_run, recipe(data))[0]
    assert re.search(r"25.0% from \S+a.jsonl.* 1.00 times\n.*75.0% from \S+b.jsonl.* 4.20 t", shown)

    whole, _ = ranks.run(1, records_seen, recipe(data, f"--output={tmp_path / 'whole'}"))[0]
    counts = collections.Counter(whole)
    assert [counts[n] for n in range(100, 107)] == [1] * 7
    assert sorted(counts[n] for n in range(5)) == [4, 4, 4, 4, 5]
    assert all(sum(n >= 100 for n in whole[at : at + 4]) == 1 for at in range(0, 28, 4))
    assert metrics_of(tmp_path / "whole")[-1]["epoch"] == 1

    first, _ = ranks.run(2, records_seen, recipe(data, "--train.steps=3", "--parallel.tensor=2"))[1]
    other = recipe({"path": [large, small | {"weight": 2}]})
    assert "weights in data.path were [None, 3.0] and are now" in ranks.run(1, refusal, other)[0]
    rest, _ = ranks.run(3, records_seen, recipe(data))[2]
    assert first + rest == whole
    losses = [[line["loss"] for line in metrics_of(tmp_path / name)] for name in ("out", "whole")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_a_fraction_is_held_out_by_record_with_copies_on_one_side(ranks, recipe, tmp_path):
    paths = [write(tmp_path / "a.jsonl", range(30)), write(tmp_path / "b.jsonl", range(20, 41))]
    data, sides = {"path": paths, "eval_fraction": 0.3, "seq_len": 24}, []
    for size, seed in [(1, 0), (2, 0), (1, 1)]:
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        seen, rows = ranks.run(size, records_seen, recipe(data, f"--train.seed={seed}"))[0]
        held_out = numbers_in(rows)
        assert len(held_out) == 15
        assert not set(seen) & set(held_out)
        assert sorted(seen + held_out) == sorted([*range(30), *range(20, 41)])
        sides.append(held_out)
    assert sides[0] == sides[1] != sides[2]
    result = AutoModelForCausalLM.from_pretrained(tmp_path / "out" / "model")
    expected = pytest.approx(mean_loss(result, rows).item(), rel=1e-5)
    assert metrics_of(tmp_path / "out")[-1]["eval_loss"] == expected

    other = recipe(data | {"eval_fraction": 0.5}, "--train.seed=1", "--train.epochs=2")
    assert "data.eval_fraction was 0.3 and is now 0.5" in ranks.run(1, refusal, other)[0]


@pytest.mark.parametrize(
    ("numbers", "fraction", "message"),
    [
        (range(5), 0.05, "rounds to none of the 5 records"),
        (range(5), 0.95, "set it between 0.2 and 0.8"),
        ([7], 0.5, "has only one record"),
        ([7] * 9, 0.5, "all 9 records of"),
        ([], 0.5, "has no text to learn from"),
    ],
)
def test_a_split_that_leaves_a_side_empty_is_refused(
    ranks, recipe, tmp_path, numbers, fraction, message
):
    data = {"path": write(tmp_path / "a.jsonl", numbers), "eval_fraction": fraction}
    assert all(message in text for text in ranks.run(2, refusal, recipe(data)))


def test_a_limit_ends_the_reading_of_each_source(ranks, recipe, tmp_path):
    paths = [write(tmp_path / "a.jsonl", range(9)), write(tmp_path / "b.jsonl", range(50, 52))]
    with (tmp_path / "a.jsonl").open("a") as file:
        file.write("not JSON")
    seen, _ = ranks.run(1, records_seen, recipe({"path": paths, "limit": 3}))[0]
    assert sorted(seen) == [0, 1, 2, 50, 51]

    on_hub = recipe({"path": "owner/huge", "limit": 40}, f"--output={tmp_path / 'other'}")
    shown, asked = ranks.run(1, dry_run_on_hub, on_hub)[0]
    assert "of 40 documents" in shown
    assert "only the first 40 record(s) of owner/huge are read" in shown
    assert asked < 2000


def test_a_listed_file_is_not_both_learnt_and_held_out(recipe, tmp_path):
    paths = [write(tmp_path / "a.jsonl", range(9)), write(tmp_path / "b.jsonl", range(3))]
    with pytest.raises(InputError, match=r"nothing is held out; take it out of data\.path"):
        recipe({"path": paths, "eval_path": paths[1]}).origins()


def test_columns_that_fit_only_one_source_say_so(ranks, recipe, tmp_path):
    paths = [write(tmp_path / "a.jsonl", range(9), "ids"), write(tmp_path / "b.jsonl", range(3))]
    data = {"path": paths, "columns": {"input_ids": "ids"}}
    assert "give this source its own in a list" in ranks.run(1, refusal, recipe(data))[0]
    data["path"][1] = {"path": paths[1], "columns": {}}
    assert "of 12 documents" in ranks.run(1, dry_run, recipe(data))[0]


def test_an_empty_source_and_an_endless_epoch_are_refused(ranks, recipe, tmp_path):
    full, empty = write(tmp_path / "a.jsonl", range(9)), write(tmp_path / "b.jsonl", [])
    assert "b.jsonl has no text" in ranks.run(1, refusal, recipe({"path": [full, empty]}))[0]
    uneven = recipe({"path": [full, {"path": full, "weight": 1e-12}]})
    assert "weights in data.path are too uneven" in ranks.run(1, refusal, uneven)[0]
    with pytest.raises(InputError, match=r"c\.jsonl does not exist"):
        recipe({"path": [full, "c.jsonl"]}).origins()
