"""Hugging Face models under fully_shard, against one process."""

import copy
import hashlib

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwise as sw
from models import (
    VOCABULARY,
    assert_same_gradients,
    assert_same_weights,
    language_model,
    relative_error,
    shard_language_model,
)

STRATEGIES = pytest.mark.parametrize("pooled", [True, False], ids=["pooled", "gathered"])


def train_both(reference, model, batches, lr=1e-3):
    """Trains with clipping and AdamW. Returns a digest of the bits of the final weights."""
    # With the default eps, Adam blows rounding errors in gradients near zero up to whole steps.
    expected_optimizer = torch.optim.AdamW(reference.parameters(), lr, eps=1e-4)
    optimizer = sw.optim.AdamW(model.parameters(), lr, eps=1e-4)
    for batch in batches:
        expected = reference(batch, labels=batch).loss
        expected.backward()
        mine = batch.chunk(dist.get_world_size())[dist.get_rank()]
        loss = model(mine, labels=mine).loss
        loss.backward()
        loss = loss.detach() / dist.get_world_size()
        dist.all_reduce(loss)
        assert_close(loss, expected.detach(), rtol=1e-5, atol=0)
        assert_same_gradients(model, reference)

        expected_norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        assert_close(sw.clip_grad_norm_(model.parameters(), 0.5), expected_norm, rtol=1e-5, atol=0)
        for one in (expected_optimizer, optimizer):
            one.step()
            one.zero_grad()
    assert_same_weights(model, reference)
    weights = [p.detach().full_tensor().numpy().tobytes() for p in model.parameters()]
    return hashlib.sha256(b"".join(weights)).hexdigest()


def train_family(family, mesh_shape, options):
    reference = language_model(family)
    mesh = sw.init_device_mesh("cpu", mesh_shape)
    model = shard_language_model(copy.deepcopy(reference), mesh=mesh, **options)
    return train_both(reference, model, torch.randint(VOCABULARY, (3, 12, 9)))


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3"])
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_both_strategies_match_one_process_and_repeat_bit_for_bit(ranks, family, size):
    digests = [
        digest
        for pooled in (True, True, False, False)
        for digest in ranks.run(size, train_family, family, (size,), {"pooled": pooled})
    ]
    assert len(set(digests)) == 1


@pytest.mark.parametrize("mesh_shape", [(2, 2), (4, 1), (1, 4)], ids=str)
@pytest.mark.parametrize(
    ("backend", "pooled"), [("shardwise", True), ("shardwise", False), ("gloo", None)]
)
def test_hybrid_sharding(ranks, mesh_shape, backend, pooled):
    digests = ranks.run(4, train_family, "llama", mesh_shape, {"pooled": pooled}, backend=backend)
    assert len(set(digests)) == 1


@pytest.mark.parametrize("reshard", [True, False])
def test_gloo(ranks, reshard):
    ranks.run(3, train_family, "gpt2", (3,), {"reshard_after_forward": reshard}, backend="gloo")


def check_real_weights():
    name = "distilbert/distilgpt2"
    text = "Shards of one weight lie side by side, so that the whole weight is there to be read."
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    batch = tokens[0, :20].view(2, 10)
    reference = AutoModelForCausalLM.from_pretrained(name)  # In evaluation mode: no dropout.
    model = shard_language_model(copy.deepcopy(reference))
    # Row by row, as the ranks do: a trained model magnifies the rounding of another batch shape.
    for row in batch.chunk(2):
        (reference(row, labels=row).loss / 2).backward()
    mine = batch.chunk(2)[dist.get_rank()]
    loss = model(mine, labels=mine).loss
    loss.backward()
    assert loss < 8  # An untrained model has 10.8.
    assert_same_gradients(model, reference)
    torch.optim.AdamW(reference.parameters(), 1e-4, eps=1e-4).step()
    sw.optim.AdamW(model.parameters(), 1e-4, eps=1e-4).step()
    assert_same_weights(model, reference)


def test_real_distilgpt2(ranks):
    AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")  # Downloads it, once.
    ranks.run(2, check_real_weights)


def check_recomputation(pooled, reentrant, shard_blocks, dtype):
    options = {"pooled": pooled, "mp_policy": sw.MixedPrecisionPolicy(dtype, torch.float32)}
    shard = shard_language_model if shard_blocks else sw.fully_shard
    plain, recomputed = (shard(language_model("llama"), **options) for _ in range(2))
    recomputed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    tokens = torch.randint(VOCABULARY, (2, 2, 9))[dist.get_rank()]
    for model in (plain, recomputed):
        for _ in range(2):
            model(tokens, labels=tokens, use_cache=False).loss.backward()
    for p, q in zip(recomputed.parameters(), plain.parameters(), strict=True):
        assert relative_error(p.grad, q.grad.full_tensor()) < 1e-6


@STRATEGIES
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("shard_blocks", [True, False])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
def test_recomputation_changes_nothing(ranks, pooled, reentrant, shard_blocks, dtype):
    ranks.run(2, check_recomputation, pooled, reentrant, shard_blocks, dtype)


def check_generate(pooled):
    reference = language_model("llama").eval()
    model = shard_language_model(copy.deepcopy(reference), pooled=pooled)
    prompt = torch.randint(1, VOCABULARY, (2, 1, 4))[dist.get_rank()]
    settings = {"max_new_tokens": 3 + 4 * dist.get_rank(), "do_sample": False}
    expected = reference.generate(prompt, synced_gpus=False, **settings)
    assert torch.equal(model.generate(prompt, **settings), expected)
    with torch.inference_mode():
        outputs = model(prompt, output_hidden_states=True)
    assert_close(outputs.logits, reference(prompt).logits)
    assert len(outputs.hidden_states) == 3
    model(prompt, labels=prompt).loss.backward()
    assert all(p.grad is not None for p in model.parameters())


@STRATEGIES
def test_ranks_generate_different_lengths_and_then_train(ranks, pooled):
    ranks.run(2, check_generate, pooled)


def check_meta_device(pooled, assign):
    reference = language_model("llama")
    with torch.device("meta"):
        model = language_model("llama")
    shard_language_model(model, pooled=pooled)
    tokens = torch.randint(VOCABULARY, (12, 9))
    with pytest.raises(sw.Error, match="to_empty"):
        model(tokens)
    model.to_empty(device="cpu")
    model.load_state_dict(copy.deepcopy(reference.state_dict()), assign=assign)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model.model.rotary_emb.inv_freq, reference.model.rotary_emb.inv_freq)
    assert_close(model(tokens).logits, reference(tokens).logits)
    train_both(reference, model, [tokens])


@STRATEGIES
@pytest.mark.parametrize("assign", [False, True])
def test_built_on_the_meta_device_then_loaded(ranks, pooled, assign):
    ranks.run(3, check_meta_device, pooled, assign)
