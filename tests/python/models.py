"""Small models of awkward sizes, and comparisons with their unsharded twins."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    Qwen3Config,
    Qwen3ForCausalLM,
    Qwen3MoeConfig,
    Qwen3MoeForCausalLM,
)

import shardwise as sw

VOCABULARY = 97


def language_model(family, vocabulary=VOCABULARY):
    torch.manual_seed(0)
    tokens = {"vocab_size": vocabulary, "bos_token_id": 0, "eos_token_id": 0}
    if family == "gpt2":
        no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        return GPT2LMHeadModel(
            GPT2Config(n_embd=30, n_layer=2, n_head=3, n_positions=64, **tokens, **no_dropout)
        )
    sizes = {
        "hidden_size": 30,
        "intermediate_size": 71,
        "num_hidden_layers": 2,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "head_dim": 10,
        **tokens,
    }
    if family == "llama":
        return LlamaForCausalLM(LlamaConfig(tie_word_embeddings=True, **sizes))
    if family == "qwen3":
        return Qwen3ForCausalLM(Qwen3Config(**sizes))
    sizes |= {"hidden_size": 32, "moe_intermediate_size": 16}
    return Qwen3MoeForCausalLM(Qwen3MoeConfig(num_experts=5, num_experts_per_tok=2, **sizes))


def shard_language_model(model, **options):
    body = model.base_model
    for block in body.h if hasattr(body, "h") else body.layers:
        sw.fully_shard(block, **options)
    return sw.fully_shard(model, **options)


class Stack(nn.Module):
    """Blocks of one shape between a stem and a head. The head has fewer rows than most meshes."""

    def __init__(self, depth=3):
        super().__init__()
        self.stem = nn.Linear(5, 7)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(7), nn.Linear(7, 11), nn.Tanh(), nn.Linear(11, 7))
            for _ in range(depth)
        )
        self.head = nn.Linear(7, 1)

    def forward(self, x, call=lambda index, block, x: block(x)):
        x = self.stem(x)
        for index, block in enumerate(self.blocks):
            x = call(index, block, x)
        return self.head(x)


def sharded_twin(model, **options):
    twin = copy.deepcopy(model)
    for block in getattr(twin, "blocks", ()):
        sw.fully_shard(block, **options)
    return sw.fully_shard(twin, **options)


def samples(*shape, seed=0):
    """A batch for each rank, the same list on all of them."""
    generator = torch.Generator().manual_seed(seed)
    return list(torch.randn(dist.get_world_size(), *shape, generator=generator))


def backward_both(reference, model, loss_of, seed=0, shape=(4, 5)):
    """The mean of all ranks' losses on `reference`, and this rank's on `model`."""
    batches = samples(*shape, seed=seed)
    for rank, batch in enumerate(batches):
        (loss_of(reference, batch, rank) / len(batches)).backward()
    loss_of(model, batches[dist.get_rank()], dist.get_rank()).backward()


def square_loss(model, batch, rank):
    return model(batch).float().square().mean()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, sw.DTensor) else tensor


def relative_error(actual, expected):
    actual, expected = whole(actual.detach()).double(), expected.detach().double()
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def assert_same_gradients(model, reference, tolerance=1e-5):
    for (name, p), q in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert (p.grad is None) == (q.grad is None), name
        if q.grad is not None:
            assert p.grad.placements == p.placements, name
            assert p.grad.dtype == q.grad.dtype, name
            assert relative_error(p.grad, q.grad) <= tolerance, name


def assert_same_weights(model, reference, tolerance=1e-5):
    for (name, p), q in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert relative_error(p, q) <= tolerance, name
