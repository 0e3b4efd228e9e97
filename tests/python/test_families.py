"""Packing, padding and precision change no family's results, on any layout."""

import contextlib
import io
import itertools
import random
import re
from unittest import mock

import pytest
import torch

from family_sweep import differences, reopened, stock_metrics, write_project
from shardwise._C import DOCUMENT_START, ID_BITS, LABELLED, PADDING, Batching, microbatches_for_rank
from shardwise._parallelize.layout import apply_layout
from shardwise._parallelize.settings import Parallel
from shardwise._train import run
from shardwise._train.recipe import Recipe
from shardwise._train.recipe_file import load_recipe
from shardwise._train.trainer import Trainer
from tiny_models import VOCABULARY, tiny_model
from training import RECIPE, refusal, train

PACKED, PADDED, UNPADDED = Batching.PACKED, Batching.PADDED, Batching.UNPADDED


def train_and_tell_batching(recipe):
    with (
        mock.patch.object(Trainer, "probe", autospec=True, side_effect=Trainer.probe) as probe,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        train(recipe)
    return probe.call_args.args[0].batching


@pytest.mark.parametrize(
    ("family", "batching", "size", "layout"),
    [
        ("roberta", PADDED, 1, "{}"),  # Its positions start after the padding index.
        ("prophetnet", UNPADDED, 1, "{}"),
        ("qwen4_exp_text", UNPADDED, 1, "{}"),
        ("llama4_text", PADDED, 1, "{}"),
        ("deepseek_v32", UNPADDED, 2, "{expert: 2}"),
        ("doge", UNPADDED, 3, "{}"),
        ("phi3", UNPADDED, 2, "{pipeline: 2, schedule: zbv}"),  # With LongRoPE.
        ("phi3", UNPADDED, 4, "{context: 2, tensor: 2, sequence: true}"),
        ("falcon_h1", PADDED, 2, "{pipeline: 2}"),
        ("rwkv", PADDED, 1, "{}"),  # It scales its weights for evaluation.
        ("gemma3n_text", PACKED, 1, "{}"),  # It clamps weights in training.
        ("llama", PACKED, 4, "{pipeline: 2}"),
        ("llama", PACKED, 3, "{context: 3}"),
    ],
)
def test_a_family_trains_as_on_each_document_alone(ranks, tmp_path, family, batching, size, layout):
    recipe = load_recipe(write_project(tmp_path, family), [f"--parallel={layout}"])
    assert ranks.run(size, train_and_tell_batching, recipe) == [batching] * size
    assert differences(tmp_path, stock_metrics(tmp_path)) == []


@pytest.mark.parametrize(
    ("family", "changes", "layout", "message"),
    [
        ("bert", {"is_decoder": False}, "{}", 'its label; .* set "is_decoder": true'),
        ("xlnet", {}, "{}", "each token sees those after it"),
        ("cpmant", {}, "{}", "each token sees those after it"),
        ("llama", {"is_causal": False}, "{pipeline: 2}", "each token sees those after it"),
        ("whisper", {}, "{}", "without the encoder"),
        ("gemma3n_text", {}, "{pipeline: 2}", "another layout"),  # Its layers share their keys.
        ("reformer", {}, "{}", "cannot be trained in shards"),  # It has its own backward.
        ("xmod", {"default_language": None}, "{}", "fails on plain token ids .*language unknown"),
    ],
)
def test_what_cannot_be_right_is_refused(ranks, tmp_path, family, changes, layout, message):
    recipe = load_recipe(write_project(tmp_path, family, **changes), [f"--parallel={layout}"])
    first, second = ranks.run(2, refusal, recipe)
    assert first == second
    assert re.search(message, first)


def probed(model, dtype, seq_len):
    recipe = Recipe.model_validate(RECIPE).with_values({"data.seq_len": seq_len})
    trainer = Trainer(model, recipe, apply_layout(model, Parallel(), dtype, "cpu"))
    state = torch.get_rng_state()
    trainer.probe(torch.arange(2, VOCABULARY, dtype=torch.int32)[None])
    assert torch.equal(state, torch.get_rng_state())
    return trainer


def check_verdicts(dtype):
    for family, changes, seq_len, batching in [
        ("llama", {}, 128, PACKED),
        ("gpt2", {}, 2, PACKED),
        ("qwen3_moe", {"num_experts": 32, "num_hidden_layers": 8}, 128, PACKED),
        ("deepseek_v3", {}, 128, PACKED),
        # Each falls back further only once its rows pass the threshold.
        ("phi3", {"original_max_position_embeddings": 100}, 100, PACKED),
        ("phi3", {"original_max_position_embeddings": 100}, 101, UNPADDED),
        ("llama4_text", {"floor_scale": 100, "attention_chunk_size": 128}, 99, PACKED),
        ("llama4_text", {"floor_scale": 100, "attention_chunk_size": 128}, 104, PADDED),
        ("deepseek_v32", {"index_topk": 100}, 100, PADDED),
        ("deepseek_v32", {"index_topk": 100}, 101, UNPADDED),
    ]:
        trainer = probed(tiny_model(family, **changes), dtype, seq_len)
        assert trainer.batching == batching, (family, seq_len)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rows_are_packed_wherever_that_is_right(ranks, dtype):
    ranks.run(2, check_verdicts, dtype)


def check_cost_of_probe():
    model, tokens, logits = tiny_model("llama", max_position_embeddings=2048), [], []
    model.model.embed_tokens.register_forward_hook(lambda _, ids, __: tokens.append(ids[0].numel()))
    model.lm_head.register_forward_hook(lambda _, __, output: logits.append(output.shape[1]))
    assert probed(model, torch.float32, 2048).batching == PACKED
    assert max(tokens) == 2048
    assert sum(tokens) < 2 * 2048  # Of the three rows' worth that the two ranks share.
    assert max(logits) < 256


def test_the_probe_runs_few_tokens_and_makes_few_logits(ranks):
    ranks.run(2, check_cost_of_probe)


def check_weights_in_float32(recipe, expected):
    seen = {}

    def note(name, module, _args):
        weights = module.named_parameters(name, recurse=False)
        if module.training:
            seen.update({key: weight.dtype for key, weight in weights})

    def parallelize(model, *args, original=apply_layout, **options):
        for name, module in model.named_modules():
            module.register_forward_pre_hook(lambda *call, name=name: note(name, *call))
        return original(model, *args, **options)

    with mock.patch.object(run, "apply_layout", parallelize):
        train(recipe)
    assert set(seen.values()) == {torch.float32, torch.bfloat16}
    assert seen == {name: expected[name] for name in seen}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("inkling2_text", ["--memory.recompute=true"]),
        ("deepseek_v3", ["--parallel={pipeline: 2}"]),
        ("kimi_linear", ["--parallel.pooled=false"]),
    ],
)
def test_weights_that_a_family_keeps_in_float32_stay_so(ranks, tmp_path, family, options):
    recipe = load_recipe(write_project(tmp_path, family, "bfloat16"), options)
    stock = reopened(tmp_path, "model", "bfloat16")
    dtypes = {name: w.dtype for name, w in stock.named_parameters(remove_duplicate=False)}
    ranks.run(2, check_weights_in_float32, recipe, dtypes)
    assert differences(tmp_path, stock_metrics(tmp_path, "bfloat16"), "bfloat16") == []


@pytest.mark.parametrize("batching", [PACKED, PADDED, UNPADDED], ids=str)
def test_every_document_is_dealt_once_and_no_row_is_padded_to_a_long_one(batching):
    draw = random.Random(0)
    for _ in range(100):
        seq_len, size, ranks = draw.randint(4, 9), draw.randint(1, 3), draw.randint(1, 5)
        rows = [
            [draw.randint(seq_len + 1, 30)]
            if draw.random() < 0.3
            else [draw.randint(2, seq_len // 2) for _ in range(draw.randint(1, 2))]
            for _ in range(draw.randint(1, 7))
        ]
        ids = itertools.count(1)
        batch = torch.full((len(rows), max(seq_len, *map(sum, rows))), PADDING, dtype=torch.int32)
        for row, lengths in zip(batch, rows, strict=True):
            marks = [
                LABELLED if at else DOCUMENT_START for length in lengths for at in range(length)
            ]
            row[: len(marks)] = torch.tensor([next(ids) | mark for mark in marks])

        shares = [
            microbatches_for_rank(batch, batching, seq_len, size, rank, ranks, 0.0)
            for rank in range(ranks)
        ]
        assert len({len(share) for share in shares}) == 1
        pieces = [piece for share in shares for piece in share if (piece >= 0).any()]
        dealt = torch.cat([piece[piece >= 0] for piece in pieces]) & ID_BITS
        assert sorted(dealt.tolist()) == list(range(1, next(ids)))
        for piece in pieces:
            if batching == UNPADDED or piece.shape[1] > seq_len:
                assert len(piece) == 1
                assert (piece >= 0).all()
            assert len(piece) == 1 or piece.numel() <= size * seq_len
            if batching != PACKED:
                assert not (piece[:, 1:] & DOCUMENT_START).any()
