"""`model.init: random` gives the model's own initial weights, the same on any layout."""

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from model_folders import VOCABULARY, losses_of, recipe_for, stored_in, tokenizer
from shardwise._models.loading import random_weights
from shardwise._models.loading.source import Source
from training import refusal, train

WIDE = {"vocab_size": VOCABULARY, "hidden_size": 144, "intermediate_size": 200, "pad_token_id": 7}


def config_of(family, **changes):
    heads = {"num_hidden_layers": 2, "num_attention_heads": 4}
    if family == "qwen3_moe":
        heads |= {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 40,
            "num_key_value_heads": 2,
        }
    tokens = {"bos_token_id": 0, "eos_token_id": 0}
    return transformers.AutoConfig.for_model(family, **WIDE | heads | tokens | changes)


def folder_with(config, folder):
    config.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "family", ["llama", "gpt2", "gemma2", "mamba", "qwen3_moe", "modernbert-decoder"]
)
def test_each_weight_has_the_distribution_that_transformers_gives_it(family):
    config = config_of(family)
    torch.manual_seed(0)
    expected = AutoModelForCausalLM.from_config(config).state_dict()
    state = torch.get_rng_state()
    drawn = random_weights.of(Source(family, config, None, None), seed=5)
    assert drawn.keys() == expected.keys()
    for key, theirs in expected.items():
        ours = drawn[key].read(...)
        quantiles, margin = torch.tensor([0.1, 0.5, 0.9]), 12 * theirs.std() / theirs.numel() ** 0.5
        assert (ours.quantile(quantiles) - theirs.quantile(quantiles)).abs().max() <= margin, key
        assert torch.equal((ours == 0).all(-1), (theirs == 0).all(-1)), key
        part = tuple(slice(size // 3, size - 1) for size in ours.shape)
        assert torch.equal(drawn[key].read(part), ours[part])
    assert torch.equal(torch.get_rng_state(), state)


def test_a_part_of_a_weight_that_no_memory_could_hold():
    config = config_of("llama", vocab_size=2**24, hidden_size=128, tie_word_embeddings=True)
    drawn = random_weights.of(Source("llama", config, None, None), seed=0)
    with torch.profiler.profile(record_shapes=True) as profile:
        first, second = (
            drawn[key].read(slice(5, 900))
            for key in ("lm_head.weight", "model.embed_tokens.weight")
        )
    assert torch.equal(first, second)
    assert (first.std().item(), first[2].abs().sum().item()) == (pytest.approx(0.02, rel=0.02), 0)
    written = (event for event in profile.events() if event.name in ("aten::copy_", "aten::fill_"))
    assert not any(2**24 in event.input_shapes[0] for event in written)


@pytest.mark.parametrize(
    ("family", "layouts"),
    [
        ("gpt2", [(3, "shard=3"), (2, "tensor=2"), (2, "pipeline=2"), (2, "replicate=2")]),
        ("qwen3_moe", [(2, "expert=2"), (4, "tensor=2")]),
    ],
)
def test_a_seed_gives_the_same_weights_on_any_layout(ranks, tmp_path, family, layouts):
    model = folder_with(config_of(family), tmp_path / "config")

    def weights(size, option):
        recipe = recipe_for(
            model, tmp_path / option, "--model.init=random", "--optimizer.lr=0", f"--{option}"
        )
        ranks.run(size, train, recipe)
        return stored_in(recipe.output / "model")

    expected = weights(1, "train.seed=0")
    for size, layout in layouts:
        torch.testing.assert_close(weights(size, f"parallel.{layout}"), expected, rtol=0, atol=0)
    other = weights(1, "train.seed=1")
    assert not any(torch.equal(other[key], one) for key, one in expected.items() if one.dim() > 1)


def test_it_learns_resumes_and_is_asked_for_by_name(ranks, tmp_path):
    model = folder_with(config_of("llama"), tmp_path / "config")
    assert "set model.init to random" in ranks.run(1, refusal, recipe_for(model, tmp_path))[0]
    for size, steps in ((2, 2), (1, 6)):
        ranks.run(
            size,
            train,
            recipe := recipe_for(model, tmp_path, "--model.init=random", f"--train.steps={steps}"),
        )
    losses = losses_of(recipe)
    assert losses[0] == pytest.approx(torch.tensor(VOCABULARY).log().item(), rel=0.05)
    assert losses[-1] < losses[0] / 2
    _, info = AutoModelForCausalLM.from_pretrained(
        recipe.output / "model", output_loading_info=True
    )
    assert not any(info.values())
