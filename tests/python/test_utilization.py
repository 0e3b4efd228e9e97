"""The trainer's `mfu`: the work that it counts, and the rate that it divides by."""

import itertools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

from models import language_model
from shardwise._C import DOCUMENT_START, LABELLED, PADDING
from shardwise._models.structure import describe
from shardwise._train import utilization
from shardwise._train.recipe_file import load_recipe
from training import metrics_of, train


@pytest.mark.parametrize("is_frozen", [False, True])
def test_useful_work_is_that_of_each_document_alone(is_frozen):
    model = language_model("llama").requires_grad_(not is_frozen)
    model.enable_input_require_grads()
    lengths = [5, 1, 3]
    with FlopCounterMode(display=False) as counter:
        for length in lengths:
            model(torch.ones(1, length, dtype=torch.long)).logits.sum().backward()
    products = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    config = model.config
    width = config.num_hidden_layers * config.num_attention_heads * config.head_dim
    attention = 12 * width * sum(length * (length + 1) // 2 for length in lengths)

    documents = ([DOCUMENT_START | LABELLED] + [LABELLED] * (length - 1) for length in lengths)
    rows = torch.tensor([[*itertools.chain(*documents), PADDING, PADDING]], dtype=torch.int32)
    assert utilization.UsefulWork.of(model, describe(model)).in_batch(rows) == products + attention


def train_after_a_slow_start(recipe):
    rates = itertools.chain([1e-9, 1e15], itertools.repeat(1e-9))
    is_due = mock.Mock(return_value=dist.get_rank() == 1)  # The ranks' clocks disagree.
    with (
        mock.patch.object(utilization, "product_rate", side_effect=rates),
        mock.patch.object(utilization.Utilization, "is_due", is_due),
    ):
        train(recipe)


def test_a_slow_moment_does_not_inflate_the_rest_of_a_run(ranks, recipe_path, tmp_path):
    recipe = load_recipe(recipe_path, [f"--output={tmp_path}"])
    ranks.run(2, train_after_a_slow_start, recipe)
    first, *others = (line["mfu"] for line in metrics_of(tmp_path))
    assert first > 1 > max(others)


def measurements_in_an_hour():
    with (
        mock.patch.object(utilization, "time") as clock,
        mock.patch.object(utilization, "product_rate", return_value=1.0) as product_rate,
    ):
        clock.monotonic.return_value = 0
        meter = utilization.Utilization(None, torch.float32, torch.device("cpu"))
        for second in range(3600):
            clock.monotonic.return_value = second
            if meter.is_due():
                meter.measure()
    return product_rate.call_count


def test_measurements_become_rare(ranks):
    assert ranks.run(1, measurements_in_an_hour) == [2 + int(math.log2(3600 / 5))]
