"""Whole models whose parameters and activations are DTensors."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import shardwise as sw
from models import VOCABULARY, Stack, language_model, relative_error
from shardwise import Replicate, Shard


def distributed_twin(model, mesh, placements_of):
    twin, spread = copy.deepcopy(model), {}
    for name, p in list(twin.named_parameters(remove_duplicate=False)):
        if p not in spread:
            spread[p] = nn.Parameter(sw.distribute_tensor(p, mesh, placements_of(name, p)))
        owner, _, attribute = name.rpartition(".")
        setattr(twin.get_submodule(owner), attribute, spread[p])
    return twin


def by_rows(name, parameter):
    return [Shard(0)]


def assert_gradients_match(model, reference):
    for (name, p), q in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert (p.grad - q.grad).abs().max().item() < 1e-5 * (1 + q.grad.abs().max()), name


def check_training_step(family, attention):
    mesh = sw.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

    def by_tensor(name, p):
        sums_its_input = any(part in name for part in ("o_proj", "down_proj", "c_attn", "c_fc"))
        return [Replicate(), Shard(int(sums_its_input)) if p.ndim == 2 else Replicate()]

    reference = language_model(family)
    reference.set_attn_implementation(attention)
    model = distributed_twin(reference, mesh, by_tensor)
    tokens = torch.randint(VOCABULARY, (3, 7))
    mask = torch.ones_like(tokens)
    mask[1, 5:] = 0
    batch = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.where(mask > 0, -100)}
    spread = {k: sw.distribute_tensor(v, mesh, [Shard(0), Replicate()]) for k, v in batch.items()}

    def step(one, batch):
        loss = one(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(one.parameters(), 0.5)
        torch.optim.AdamW(one.parameters()).step()
        return loss.item()

    found = sw.debug.explain(step, model, spread)
    assert found.fallbacks == []
    assert found.result == pytest.approx(step(reference, batch), rel=1e-5)
    assert_gradients_match(model, reference)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3"])
def test_a_training_step_needs_no_fallback(ranks, family, attention):
    ranks.run(4, check_training_step, family, attention)


def twins():
    reference = Stack(1)
    return reference, distributed_twin(reference, sw.init_device_mesh("cpu", (2,)), by_rows)


def check_state_dict():
    reference, model = twins()
    saved = copy.deepcopy(model.state_dict())
    assert all(value.placements == (Shard(0),) for value in saved.values())
    other = Stack(1)
    for state, expected in [(other.state_dict(), other), (saved, reference)]:
        model.load_state_dict(state)
        for p, q in zip(model.parameters(), expected.parameters(), strict=True):
            assert p.placements == (Shard(0),)
            assert torch.equal(p.full_tensor(), q)
    other.load_state_dict(saved)
    assert_close(other.state_dict(), reference.state_dict())


def test_state_dicts_load_between_plain_and_distributed_models(ranks):
    ranks.run(2, check_state_dict)


def check_double_backward():
    reference, model = twins()
    x = torch.randn(3, 5, requires_grad=True)
    for one in (reference, model):
        (slope,) = torch.autograd.grad(one(x).square().sum(), x, create_graph=True)
        assert type(slope) is torch.Tensor
        slope.square().sum().backward()
    assert_gradients_match(model, reference)


def test_a_gradient_penalty(ranks):
    ranks.run(2, check_double_backward)


def check_autocast():
    reference, model = twins()
    x = torch.randn(3, 5)
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = model(x), reference(x)
    assert actual.dtype == torch.bfloat16
    assert relative_error(actual, expected) < 0.03
    actual.sum().backward()
    assert model.stem.weight.grad.dtype == torch.float32


def test_autocast(ranks):
    ranks.run(2, check_autocast)


def check_compile(backend):
    reference, model = twins()
    x = torch.randn(3, 5)
    expected = reference(x)
    expected.sum().backward()
    for batch in (x, sw.distribute_tensor(x, placements=[Shard(0)])):
        model.zero_grad()
        actual = torch.compile(model, backend=backend)(batch)
        actual.sum().backward()
        assert_close(actual.full_tensor(), expected)
        assert_gradients_match(model, reference)
    assert_close(torch.compile(reference, backend=backend, fullgraph=True)(x), expected)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_torch_compile_gives_the_eager_result(ranks, backend):
    ranks.run(2, check_compile, backend)
