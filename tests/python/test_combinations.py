"""Trains drawn recipes, and compares each with one rank. COMBINATIONS=300 runs more of them."""

import contextlib
import json
import os
import random
import signal
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import shardwise as sw
from families import FAMILIES, model_of
from models import relative_error
from shardwise._train import run
from shardwise._train.recipe import Recipe
from shardwise._train.signals import StoppedError, StopRequest
from training import TEXTS, metrics_of, small_tokenizer, train

STEPS = 3
VOCABULARY = 303
# For 1 to 8 ranks. Each costs time, and a prime number of them has only one axis.
RANK_WEIGHTS = [1, 5, 3, 12, 1, 3, 1, 4]
MIXTURES = ["mixtral", "qwen3_moe", "olmoe", "deepseek_v3"]
# The first two are one weight, and so are adapted only together.
EXPERT_LAYERS = ["gate_proj", "up_proj", "down_proj"]
STAGES_PER_RANK = {"gpipe": 1, "1f1b": 1, "interleaved": 2, "zbv": 2}
# They compute attention themselves, so docs/context-parallel.md rules out splitting the sequence.
WITH_OWN_ATTENTION = ["bloom", "falcon", "gptj"]
# AdamW magnifies the rounding of gradients near zero, which the next norm feels more than the loss.
TOLERANCES = {
    "float32": {"loss": 1e-5, "eval_loss": 1e-5, "grad_norm": 1e-4, "expert_imbalance": 1e-5},
    "bfloat16": {"loss": 1e-2, "eval_loss": 1e-2},
}


class Leg(NamedTuple):
    """A run, or the part of one before or after a resume."""

    hosts: str
    parallel: dict
    micro_batch: int = 2
    memory: dict | None = None


class Case(NamedTuple):
    family: str
    legs: list[Leg]
    layers: int = 2
    is_tied: bool = False
    dtype: str = "float32"
    optimizer: str = "adamw"
    lora: dict | None = None
    seq_len: int = 16
    global_batch: int = 5
    clip: float | None = 0.5


def draw_leg(draw, family, seq_len):
    ranks = draw.choices(range(1, 9), RANK_WEIGHTS)[0]
    axes = ["replicate", "shard", "shard", "tensor", "tensor", "pipeline", "pipeline"]
    axes += [] if family in WITH_OWN_ATTENTION else ["context", "context"]
    sizes, left = dict.fromkeys(axes, 1), ranks
    for prime in (2, 2, 2, 3, 5, 7):
        if left % prime == 0:
            sizes[draw.choice(axes)] *= prime
            left //= prime
    batches = sizes["replicate"] * sizes["shard"]
    if family in MIXTURES and batches > 1 and draw.random() < 0.75:
        sizes["expert"] = draw.choice([n for n in range(2, batches + 1) if batches % n == 0])
    parallel = {axis: size for axis, size in sizes.items() if size > 1}
    if "tensor" in parallel:
        parallel["sequence"] = draw.random() < 0.5
    if "pipeline" in parallel:
        parallel["schedule"] = draw.choice(list(STAGES_PER_RANK))
    parallel["pooled"] = draw.random() < 0.6

    micro_batch = draw.randint(1, 3)
    memory = {"recompute": draw.random() < 0.35}
    if draw.random() < 0.35:  # Room for the largest op, and for about one block.
        memory["activation_budget"] = max(5000 * micro_batch * seq_len, 60_000)
    on_first_host = draw.randint(1, ranks) if draw.random() < 0.25 else ranks
    return Leg(("a" * on_first_host).ljust(ranks, "b"), parallel, micro_batch, memory)


def draw_lora(draw, family):
    lora = {"rank": draw.randint(1, 4)}
    if draw.random() < 0.5:
        model = model_of(family)
        paths = list(sw.describe(model).linears)
        paths += [path for path, m in model.named_modules() if m is model.get_input_embeddings()]
        names = {path.rpartition(".")[2] for path in paths}
        names -= set(EXPERT_LAYERS if family in MIXTURES else ())
        lora["targets"] = draw.sample(sorted(names), draw.randint(1, 3))
        if family in MIXTURES:
            lora["targets"] += EXPERT_LAYERS
    return lora


def draw_case(seed):
    draw = random.Random(seed)
    family = draw.choice(MIXTURES if draw.random() < 0.25 else list(FAMILIES))
    seq_len = draw.choice([7, 12, 16])
    legs = [draw_leg(draw, family, seq_len) for _ in range(draw.choice([1, 1, 2]))]
    layers, rows = 2, draw.randint(1, 6)
    for leg in legs:
        if stages := leg.parallel.get("pipeline"):
            layers = max(layers, stages * STAGES_PER_RANK[leg.parallel["schedule"]])
        if stages and leg.parallel["schedule"] != "gpipe":  # It needs a microbatch for each rank.
            batches = leg.parallel.get("replicate", 1) * leg.parallel.get("shard", 1)
            rows = max(rows, (stages - 1) * leg.micro_batch * batches + draw.randint(1, 3))
    return Case(
        family,
        legs,
        layers + (draw.random() < 0.25),
        is_tied=draw.random() < 0.5,
        dtype="bfloat16" if draw.random() < 0.1 else "float32",
        optimizer=draw.choice(["adamw", "muon"]),
        lora=draw_lora(draw, family) if draw.random() < 0.35 else None,
        seq_len=seq_len,
        global_batch=rows,
        clip=draw.choice([0.5, None]),
    )


def write_data(folder):
    """Texts that run on, and short records that leave padding and unlabelled tokens."""
    sums = [{"prompt": f"{n}+1=", "completion": f"{n + 1}"} for n in range(5, 15)]
    texts = [{"text": text[:40]} for text in TEXTS]
    files = {"train": texts[:4] + sums[:8], "eval": texts[4:5] + sums[8:]}
    for name, records in files.items():
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    return folder, small_tokenizer()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


def save_model(case, tokenizer, folder):
    changes = {"num_hidden_layers": case.layers, "tie_word_embeddings": case.is_tied}
    if kinds := FAMILIES[case.family].get("layer_types"):
        changes["layer_types"] = (kinds * case.layers)[: case.layers]
    model_of(case.family, vocab_size=VOCABULARY, **changes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def recipe_of(case, leg, data_folder, output):
    return Recipe(
        model={"name": str(output.parent / "base"), "dtype": case.dtype, "lora": case.lora},
        data={
            "path": data_folder / "train.jsonl",
            "eval_path": data_folder / "eval.jsonl",
            "seq_len": case.seq_len,
        },
        train={
            "steps": STEPS,
            "global_batch": case.global_batch,
            "micro_batch": leg.micro_batch,
            "clip": case.clip,
            "balancing_loss": 0,
        },
        optimizer={"name": case.optimizer, "lr": 2e-3},
        parallel=leg.parallel,
        memory=leg.memory or {},
        output=output,
    )


def train_one_step(recipe):
    stop = contextlib.nullcontext(StopRequest(signal.SIGTERM))
    with mock.patch.object(run, "deferred_signals", return_value=stop), pytest.raises(StoppedError):
        train(recipe)


def weights_in(folder):
    return load_file(folder / "model.safetensors")


def assert_trains_as_one_rank(ranks, data, folder, case):
    print(case)
    data_folder, tokenizer = data
    save_model(case, tokenizer, folder / "base")
    plain = Leg("a", {}, case.global_batch)
    ranks.run(1, train, recipe_of(case, plain, data_folder, folder / "plain"))
    for leg in case.legs:
        function = train if leg is case.legs[-1] else train_one_step
        ranks.run(leg.hosts, function, recipe_of(case, leg, data_folder, folder / "drawn"))

    tolerances = TOLERANCES[case.dtype]
    for ours, expected in zip(*(metrics_of(folder / n) for n in ("drawn", "plain")), strict=True):
        for key, tolerance in tolerances.items():  # A norm may be zero but for rounding.
            close = pytest.approx(expected.get(key, 0), rel=tolerance, abs=1e-6)
            assert ours.get(key, 0) == close, f"{key} differs: {ours} against {expected}"

    ours, expected = (weights_in(folder / name / "model") for name in ("drawn", "plain"))
    assert ours.keys() == expected.keys()
    if case.dtype == "float32":
        start = weights_in(folder / "base")
        # A key's bias has no gradient but rounding, of which AdamW makes a step.
        names = [name for name in start if not name.endswith("bias")]
        updates = (
            torch.cat([(weights[name] - start[name]).flatten() for name in names])
            for weights in (ours, expected)
        )
        error = relative_error(*updates)
        assert error < 1e-3, f"the exports differ by {error} of the update"


@pytest.mark.parametrize("seed", range(int(os.environ.get("COMBINATIONS", 6))))
def test_a_drawn_recipe_trains_as_one_rank_does(ranks, data, tmp_path, seed):
    assert_trains_as_one_rank(ranks, data, tmp_path, draw_case(seed))


ON_EXPERTS = {"rank": 2, "targets": EXPERT_LAYERS}
RARE_CASES = {
    "adapters on pooled experts": Case("olmoe", [Leg("aa", {})], lora=ON_EXPERTS),
    "adapters on cast experts": Case(
        "olmoe", [Leg("aa", {"pooled": False})], lora=ON_EXPERTS, dtype="bfloat16"
    ),
    "a block recomputed for its weights' gradients alone": Case(
        "olmoe",
        [Leg("aaaa", {"pipeline": 2, "schedule": "zbv", "pooled": False}, 1, {"recompute": True})],
        layers=4,
        lora=ON_EXPERTS,
    ),
    "default adapters on spread experts": Case(
        "deepseek_v3",
        [
            Leg("aaaa", {"expert": 2, "context": 2}, memory={"recompute": True}),
            Leg("aabb", {"expert": 2, "pipeline": 2, "schedule": "gpipe"}),
        ],
        layers=3,
        lora={"rank": 2},
    ),
    "only one replica spans hosts": Case("llama", [Leg("abbb", {"replicate": 2})]),
}


@pytest.mark.parametrize("name", RARE_CASES)
def test_so_does_one_that_is_rarely_drawn(ranks, data, tmp_path, name):
    assert_trains_as_one_rank(ranks, data, tmp_path, RARE_CASES[name])
