"""What may be in a unit, and what it may return."""

import copy
import dataclasses
import gc
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from models import (
    Stack,
    assert_same_gradients,
    assert_same_weights,
    backward_both,
    sharded_twin,
    square_loss,
)


@dataclasses.dataclass(frozen=True)
class Record:
    value: torch.Tensor


class Box:
    def __init__(self, value):
        self.inner = [Record(value)]


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


WRAPPERS = {
    "dataclass": (Record, lambda out: out.value),
    "dict": (lambda y: {"a": None, "b": (y,)}, lambda out: out["b"][0]),
    "object": (Box, lambda out: out.inner[0].value),
    "slots": (Slotted, lambda out: out.value),
    "view changed in place": (lambda y: (y * 2).view(-1, 7), lambda out: out.mul_(2)),
}


class Wrapping(nn.Linear):
    def forward(self, x, wrap):
        return wrap(super().forward(x.tanh()))


def check_wrapped_output(every, name):
    wrap, unwrap = WRAPPERS[name]
    reference = Stack()
    reference.blocks = nn.ModuleList(Wrapping(7, 7) for _ in range(2))
    model = sharded_twin(reference, **every)

    def loss_of(model, batch, rank):
        return model(batch, lambda _, block, x: unwrap(block(x, wrap))).square().mean()

    backward_both(reference, model, loss_of)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("name", WRAPPERS)
def test_backward_finds_outputs_in_any_wrapper(every_way, name):
    every_way(2, check_wrapped_output, name)


class Choice(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleDict({name: nn.Linear(7, 7) for name in "ABC"})

    def forward(self, x, name):
        return x if name is None else self.branches[name](x)


def check_unused(every, choices):
    reference = Stack()
    reference.blocks = nn.ModuleList(Choice() for _ in range(2))
    model = sharded_twin(reference, **every)

    def loss_of(model, batch, rank):
        return model(batch, lambda _, block, x: block(x, choices[rank])).square().mean()

    backward_both(reference, model, loss_of)
    assert_same_gradients(model, reference)
    unused = model.blocks[0].branches["C"].weight
    before = unused.full_tensor()
    sw.optim.AdamW(model.parameters(), weight_decay=0.5).step()
    assert unused.grad is None
    assert torch.equal(unused.full_tensor(), before)


@pytest.mark.parametrize("choices", [("A", "B"), ("A", None), (None, None)], ids=str)
def test_ranks_may_use_different_parameters_or_none(every_way, choices):
    every_way(2, check_unused, choices)


def check_skipped_blocks(pooled, has_root):
    model = Stack(4)
    for block in model.blocks:
        sw.fully_shard(block, pooled=pooled)
    if has_root:
        sw.fully_shard(model, pooled=pooled)
    skipped = dist.get_rank() + 1
    with pytest.raises(sw.CollectiveMismatchError) as caught:
        model(
            torch.ones(2, 5), lambda i, block, x: x if i == skipped else block(x)
        ).sum().backward()
    for name in ("blocks.1", "blocks.2") if has_root else ("Sequential #1", "Sequential #2"):
        assert name in str(caught.value)
    assert model.blocks[1][1].weight.grad is None
    assert model.blocks[2][1].weight.grad is None
    assert all(isinstance(p, sw.DTensor) for p in model.blocks.parameters())


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("has_root", [True, False])
def test_ranks_that_skip_different_blocks_are_told_so(ranks, pooled, has_root):
    ranks.run(2, check_skipped_blocks, pooled, has_root)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(13, 6, padding_idx=9)
        self.middle = nn.Linear(6, 6)
        self.head = nn.Linear(6, 13, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, x):
        return self.head(self.middle(self.embedding((x.abs() * 4).long() % 13)))


def check_tied(every, units):
    reference = Tied()
    model = copy.deepcopy(reference)
    for names in units:
        sw.fully_shard([getattr(model, name) for name in names], **every)
    sw.fully_shard(model, **every)
    assert model.head.weight is model.embedding.weight
    for step in range(2):
        backward_both(reference, model, square_loss, seed=step)
        assert_same_gradients(model, reference)
        expected = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        assert_close(sw.clip_grad_norm_(model.parameters(), 0.1), expected)
        for one in (reference, model):
            torch.optim.SGD(one.parameters(), lr=1).step()
            one.zero_grad()
    assert_same_weights(model, reference)


@pytest.mark.parametrize(
    "units",
    [[], [["embedding"]], [["embedding"], ["head"]], [["middle"], ["embedding", "head"]]],
    ids=str,
)
def test_a_tied_weight_stays_one_weight(every_way, units):
    every_way(3, check_tied, units)


def check_structure(every, case):
    reference = Stack(4)
    if case == "shared block":
        reference.blocks[2] = reference.blocks[0]
    if case == "frozen":
        for frozen in (reference.stem, reference.blocks[0], reference.blocks[2]):
            frozen.requires_grad_(False)
        reference.blocks[1][1].weight.requires_grad_(False)
    model = copy.deepcopy(reference)
    blocks = list(dict.fromkeys(model.blocks))
    if case == "nested":
        sw.fully_shard(blocks[1][3], **every)
    for unit in [blocks[:3], blocks[3]] if case.startswith("list") else blocks:
        sw.fully_shard(unit, **every)
    if case.endswith("no root"):
        sw.fully_shard(model.stem, **every)
        sw.fully_shard(model.head, **every)
    else:
        sw.fully_shard(model, **every)

    def call(index, block, x):
        if case == "list cut short" and index == 2:
            return x
        if case.endswith("recomputed"):
            return checkpoint(block, x, use_reentrant=index == 1)
        return block(x)

    def loss_of(model, batch, rank):
        if case == "two forwards":
            return (model(batch) - model(batch.flip(1))).square().mean()
        if case == "recomputed as a whole":
            return checkpoint(model, batch, use_reentrant=False).square().mean()
        loss = model(batch, call).square().mean()
        if case == "two backwards":
            (loss / (2 if model is reference else 1)).backward(retain_graph=True)
        return loss

    for step in range(2):
        backward_both(reference, model, loss_of, seed=step)
        assert_same_gradients(model, reference)
        assert all(isinstance(p, sw.DTensor) for p in model.parameters())


@pytest.mark.parametrize(
    "case",
    [
        "nested",
        "list",
        "list cut short",
        "list recomputed",
        "list with no root",
        "no root",
        "shared block",
        "frozen",
        "two forwards",
        "two backwards",
        "recomputed",
        "recomputed as a whole",
    ],
)
def test_structures_of_units(every_way, case):
    every_way(2, check_structure, case)


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.double_precision = nn.Linear(5, 3, dtype=torch.double)
        self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm2d(3)
        self.scalar = nn.Parameter(torch.tensor(1.5))
        self.nothing = nn.Parameter(torch.empty(0, 4))
        self.transposed = nn.Parameter(torch.randn(3, 5).t())
        self.counts = nn.Parameter(torch.arange(3), requires_grad=False)
        self.sparse = nn.Embedding(5, 3, sparse=True)

    def forward(self, x):
        y = self.double_precision(x.double()).float() * self.scalar + x @ self.transposed
        image = self.norm(self.conv(x.view(1, 2, 2, 5)).tanh()).sin().mean()
        return y + self.counts + self.nothing.sum() + image + self.sparse(self.counts + 1).sum(0)


def check_assorted(every):
    reference = Assorted()
    model = sharded_twin(reference, **every)
    backward_both(reference, model, square_loss)
    reference.sparse.weight.grad = reference.sparse.weight.grad.to_dense()
    assert_same_gradients(model, reference)


def test_mixed_dtypes_scalars_strides_and_empty_shards(every_way):
    every_way(4, check_assorted)


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(9, 7))

    def forward(self, x):
        return self.table[: len(x)]


def check_returned_weight(every):
    reference = Stack()
    reference.blocks = nn.ModuleList([Positions()])
    model = sharded_twin(reference, **every)
    backward_both(
        reference, model, lambda m, batch, _: m(batch, lambda _, block, x: x * block(x)).sum()
    )
    assert_same_gradients(model, reference)


def test_a_unit_may_return_a_view_of_its_weight(every_way):
    every_way(2, check_returned_weight)


def check_hooks_and_functional_gradients(every):
    reference = Stack()
    model = sharded_twin(reference, **every)
    batch = torch.randn(4, 5, requires_grad=True)
    actual, expected = (
        torch.autograd.grad(one(batch).sum(), [batch, one.stem.weight])
        for one in (model, reference)
    )
    assert_close([actual[0], actual[1].full_tensor()], expected)
    assert all(p.grad is None for p in model.parameters())

    seen = []
    for p in model.parameters():
        p.register_post_accumulate_grad_hook(lambda p: seen.append(type(p.grad)))
    model(batch).sum().backward()
    assert seen == [sw.DTensor] * len(list(model.parameters()))


def test_autograd_grad_and_parameter_hooks(every_way):
    every_way(2, check_hooks_and_functional_gradients)


def check_penalties(every):
    def loss_of(model, batch, rank):
        batch = batch.clone().requires_grad_()
        output = model(batch).sum()
        (slope,) = torch.autograd.grad(output, batch, create_graph=True)
        return slope.square().mean() + output + model.stem.weight.square().sum() / 9

    reference = Stack()
    model = sharded_twin(reference, **every)
    backward_both(reference, model, loss_of)
    assert_same_gradients(model, reference)
    with pytest.raises(sw.Error, match="outside the forward"):
        model(torch.ones(1, 5)).sum() * model.head.bias.exp().sum()


def test_penalties_on_gradients_and_weights_work_and_a_weighted_loss_is_refused(every_way):
    every_way(2, check_penalties)


def check_frozen_differently():
    model = Choice()
    model.branches["AB"[dist.get_rank()]].requires_grad_(False)
    sw.fully_shard(model)
    with pytest.raises(sw.CollectiveMismatchError, match=r"parameters 0, 1, 4, 5"):
        model(torch.ones(7), "C").sum().backward()


def test_ranks_that_freeze_different_parameters_are_told_so(ranks):
    ranks.run(2, check_frozen_differently)


def check_lifetime(every):
    model = sharded_twin(Stack(), **every)
    model(torch.ones(1, 5)).sum().backward()
    model(torch.ones(1, 5))
    references = [weakref.ref(p) for p in model.parameters()]
    del model
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_a_dropped_model_is_freed(every_way):
    every_way(2, check_lifetime)


def check_misuse():
    model = sw.fully_shard(Stack())
    with pytest.raises(ValueError, match="inner modules first"):
        sw.fully_shard(model.blocks[0])
    with pytest.raises(ValueError, match="no forward"):
        sw.fully_shard(Stack().blocks)
    with pytest.raises(ValueError, match="1-D mesh, or a 2-D one"):
        sw.fully_shard(Stack(), mesh=sw.init_device_mesh("cpu", (1, 1, 2)))
    gloo = dist.DeviceMesh.from_group(dist.new_group(backend="gloo"), "cpu")
    with pytest.raises(ValueError, match="on gloo are not"):
        sw.fully_shard(Stack(), mesh=gloo, pooled=True)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(model._fsdp)
    with pytest.raises(sw.Error, match="outside the forward"):
        model.stem(torch.ones(1, 5))

    model.embed = lambda x: model.stem(x)
    sw.register_fsdp_forward_method(model, "embed")
    assert type(model.embed(torch.ones(1, 5))) is torch.Tensor
    model.unshard()
    assert type(model.stem(torch.ones(1, 5))) is torch.Tensor
    model.reshard()
    assert isinstance(model.stem.weight, sw.DTensor)

    partly = Stack()
    sw.fully_shard(partly, ignored_params={partly.head.bias})
    assert type(partly.head.bias) is nn.Parameter


def test_misuse_is_explained_and_has_a_way_out(ranks):
    ranks.run(2, check_misuse)
