"""Pooled weights are shared, so a fast rank must not write while a slow one reads."""

import copy
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import shardwise as sw
from models import (
    Stack,
    assert_same_gradients,
    assert_same_weights,
    backward_both,
    sharded_twin,
    square_loss,
)


def check_slow_rank(slow):
    def dawdle(*_):
        if dist.get_rank() == slow:
            time.sleep(0.03)

    def call(index, block, x):
        dawdle()
        if x.requires_grad:
            x.register_hook(dawdle)
        return block(x)

    reference = Stack()
    model = sharded_twin(reference, pooled=True)
    state = copy.deepcopy(reference.state_dict())
    probe = torch.randn(3, 5)

    def evaluate_then(change):
        with torch.no_grad():
            actual, expected = model(probe, call), reference(probe)
        change(model)  # At once: the other rank may still be in its forward.
        change(reference)
        assert_close(actual, expected)

    def step(one):
        torch.optim.SGD(one.parameters(), lr=1).step()

    def late_step(one):
        dawdle()
        step(one)

    for syncs in (False, True):
        model.set_requires_gradient_sync(syncs)
        backward_both(reference, model, lambda m, batch, _: m(batch, call).square().mean())
        for one in (model, reference):
            one.blocks[0][1].weight.data.mul_(2)
    evaluate_then(step)
    evaluate_then(late_step)
    evaluate_then(lambda one: one.load_state_dict(state))
    evaluate_then(step)
    assert_same_weights(model, reference)


@pytest.mark.parametrize("slow", [0, 1])
def test_backward_evaluation_and_writes_with_one_slow_rank(ranks, slow):
    ranks.run(2, check_slow_rank, slow)


def check_memory_is_shared():
    layer = sw.fully_shard(nn.Linear(4, 6, bias=False))
    shard = layer.weight.to_local()
    offsets = []
    layer.register_forward_pre_hook(
        lambda m, _: offsets.append(shard.data_ptr() - torch._C._data_address(m.weight))
    )
    layer(torch.ones(4))
    assert shard.untyped_storage().nbytes() == 3 * 4 * 4
    return offsets[0]


def test_the_whole_weight_is_the_shards_side_by_side(ranks):
    assert ranks.run(2, check_memory_is_shared) == [0, 3 * 4 * 4]


class Clamping(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            self.weight.clamp_(-0.1, 0.1)
        return super().forward(x)


def check_writing_forward():
    reference = Clamping(5, 3)
    pooled = sharded_twin(reference)
    with pytest.raises(sw.PooledWriteError, match="pooled=False"):
        pooled(torch.ones(5))
    assert_same_weights(pooled, reference, tolerance=0)

    gathered = sharded_twin(reference, pooled=False)
    backward_both(reference, gathered, square_loss)
    assert_same_weights(gathered, reference, tolerance=0)


def test_a_forward_that_writes_to_a_pooled_weight_raises(ranks):
    ranks.run(2, check_writing_forward)


def check_swap_and_restore(every):
    layer = sw.fully_shard(nn.Linear(2, 3, bias=False), **every)
    nn.init.ones_(layer.weight)
    backup = layer.weight.data
    layer.weight.data = torch.full_like(backup, 7)
    assert layer(torch.ones(2)).tolist() == [14] * 3
    layer.weight.data = backup
    assert layer(torch.ones(2)).tolist() == [2] * 3


def test_weights_swapped_out_and_back_keep_their_values(every_way):
    every_way(2, check_swap_and_restore)


class Table(nn.Linear):
    def forward(self, reassigns=False):
        if reassigns:
            self.weight.data = self.weight.data * 2
        return self.weight[:, 0]


def check_returned_view():
    table = sw.fully_shard(Table(1, 4, bias=False))
    nn.init.ones_(table.weight)
    with torch.no_grad():
        column = table()
        if dist.get_rank() == 0:
            table.weight.zero_()
    dist.barrier()
    assert column.detach()[:2].tolist() == [1, 1]
    assert table().tolist() == [0, 0, 1, 1]
    with pytest.raises(sw.PooledWriteError, match="pooled=False"):
        table(reassigns=True)


def test_a_returned_view_of_a_pooled_weight_ignores_peers_later_writes(ranks):
    ranks.run(2, check_returned_view)


def check_unshard_by_hand():
    layer = sw.fully_shard(nn.Linear(2, 3))
    weight = layer.weight
    layer.unshard()
    with torch.no_grad():
        layer.bias.fill_(5)
        weight.fill_(1)
    assert layer(torch.ones(2)).tolist() == [7, 7, 7]


def test_writes_to_either_form_survive_a_manual_unshard(ranks):
    ranks.run(2, check_unshard_by_hand)


def check_recovery(every, error):
    def fail(*_):
        raise error("on purpose")

    def fail_in_backward(index, block, x):
        if index == 1:
            x.register_hook(fail)
        return block(x)

    reference = Stack()
    model = sharded_twin(reference, **every)
    handle = model.blocks[1][2].register_forward_hook(fail)
    with pytest.raises(error, match="on purpose"):
        model(torch.ones(2, 5))
    handle.remove()
    with pytest.raises(error, match="on purpose"):
        model(torch.ones(2, 5), fail_in_backward).sum().backward()
    assert all(isinstance(p, sw.DTensor) for p in model.parameters())

    model.zero_grad()
    backward_both(reference, model, square_loss)
    assert_same_gradients(model, reference)

    loss = model(torch.ones(2, 5)).sum()
    sw.optim.AdamW(model.parameters()).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_training_goes_on_after_an_exception(every_way, error):
    every_way(2, check_recovery, error)


def check_lost_rank_in_backward():
    model = sharded_twin(Stack())
    loss = model(torch.ones(2, 5)).sum()
    if dist.get_rank() == 0:
        with pytest.raises(sw.RankFailedError) as caught:
            loss.backward()
        assert caught.value.ranks == [1]


def test_a_lost_rank_is_named_through_autograd(ranks):
    ranks.run(2, check_lost_rank_in_backward)
