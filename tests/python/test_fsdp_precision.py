"""Accumulation, token means and mixed precision."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from models import (
    Stack,
    assert_same_gradients,
    backward_both,
    relative_error,
    samples,
    sharded_twin,
    square_loss,
)


def loss_using(blocks):
    def loss_of(model, batch, rank):
        return (
            model(batch, lambda i, block, x: block(x) if i in blocks else x).float().square().mean()
        )

    return loss_of


# The blocks that each microbatch uses.
SCHEDULES = {
    "steady": [{0, 1, 2}] * 3,
    "first used last": [{0}, {0}, {0, 1}],
    "not used last": [{0, 1}, {0, 2}, {0}],
}


def check_accumulation(every, schedule, syncs):
    reference = Stack()
    model = sharded_twin(reference, **every)
    for _ in range(2):
        for index, blocks in enumerate(SCHEDULES[schedule]):
            assert syncs or all(p.grad is None for p in model.parameters())
            model.set_requires_gradient_sync(syncs or index == 2)
            backward_both(reference, model, loss_using(blocks), seed=index)
        assert_same_gradients(model, reference)
        model.zero_grad()
        reference.zero_grad()


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("syncs", [True, False])
def test_accumulation(every_way, schedule, syncs):
    every_way(2, check_accumulation, schedule, syncs)


def check_bf16(every, schedule, syncs):
    master = Stack()
    master.blocks[0][1].weight.requires_grad_(False)
    policy = sw.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = sharded_twin(master, mp_policy=policy, **every)
    half = copy.deepcopy(master).bfloat16()
    for index, blocks in enumerate(SCHEDULES[schedule]):
        batches = samples(4, 5, seed=index)
        for batch in batches:
            loss_using(blocks)(half, batch.bfloat16(), None).backward()
            for p, q in zip(master.parameters(), half.parameters(), strict=True):
                if q.grad is not None:
                    p.grad = q.grad.float() / 2 + (0 if p.grad is None else p.grad)
            half.zero_grad()
        model.set_requires_gradient_sync(syncs or index == 2)
        loss_using(blocks)(model, batches[dist.get_rank()], None).backward()
    assert_same_gradients(model, master)


@pytest.mark.parametrize("schedule", ["first used last", "not used last"])
@pytest.mark.parametrize("syncs", [True, False])
def test_bf16_compute_sums_in_fp32_beside_frozen_weights(every_way, schedule, syncs):
    every_way(2, check_bf16, schedule, syncs)


def check_dtypes(every):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    policy = MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float64)
    layer = sw.fully_shard(nn.Linear(5, 3), mp_policy=policy, **every)
    seen = []
    layer.register_forward_hook(lambda m, args, out: seen.extend([m.weight.dtype, args[0].dtype]))
    output = layer(torch.ones(2, 5))
    output.sum().backward()
    assert seen == [torch.bfloat16] * 2
    assert output.dtype == torch.float64
    assert layer.weight.dtype == layer.weight.grad.dtype == torch.float32


def test_pytorchs_policy_casts_weights_inputs_and_outputs(every_way):
    every_way(2, check_dtypes)


def check_conversion(every):
    reference = Stack()
    model = sharded_twin(reference, **every)
    backward_both(reference, model, square_loss)
    for one in (reference, model):
        one.to(torch.bfloat16)
        one.head.weight.data = torch.full((1, 7), 0.5, dtype=torch.bfloat16)
    x = torch.randn(64, 5, dtype=torch.bfloat16)
    assert model.stem.weight.grad.to_local().dtype == torch.bfloat16
    assert torch.equal(model(x), reference(x))
    for one in (reference, model):
        one.zero_grad()
        one(x).sum().backward()
    assert_same_gradients(model, reference)
    with torch.autocast("cpu", torch.bfloat16):
        assert relative_error(model.float()(x.float()), reference.float()(x.float())) == 0


def test_converting_a_sharded_model(every_way):
    every_way(2, check_conversion)
