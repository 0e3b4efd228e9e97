import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from models import whole
from shardwise import DTensor, Partial, Replicate, Shard, StridedShard

# Each takes two tensors of shape (5, 6).
WITH_RULES = {
    "arithmetic": lambda x, y: (x + y) * (x - 2 * y) / (y.abs() + 1) + 3,
    "linear": lambda x, y: -(x * 2 + y) / 4,
    "broadcast": lambda x, y: x.exp() * y.sum(0) + y.mean(1, keepdim=True),
    "where": lambda x, y: torch.where(x > y, x.sin(), 0.5),
    "in place": lambda x, y: x.clone().mul_(y).add_(1).clamp_(min=0).lerp_(y, 0.25),
    "cast": lambda x, y: x.double() * y.to(torch.int32),
    "sum": lambda x, y: x.sum() + y.sum((0, 1)) + 10,
    "extremes": lambda x, y: x.max() - y.min() + x.amax(0) + y.amin(1, keepdim=True),
    "norms": lambda x, y: x.norm() + y.norm(1, dim=0) + x.norm(torch.inf) + y.norm(3),
    "truth": lambda x, y: (x > 1).any() & (y > -9).all(),
    "product": lambda x, y: x @ y.t(),
    "inner product": lambda x, y: x.t() @ y,
    "like": lambda x, y: torch.ones_like(x) + y.new_full((5, 6), 2) + x.new_ones(6),
    "foreach": lambda x, y: sum(torch._foreach_addcmul([x, y], [y, y], [x, x], value=2)),
    "foreach norm": lambda x, y: sum(torch._foreach_norm([x, y])),
    "permute": lambda x, y: x[None].permute(2, 0, 1).expand(-1, 3, -1) * 2,
}
OTHERS = {
    "reshape": lambda x, y: x.reshape(3, 10) + y.t().reshape(3, 10),
    "unflatten": lambda x, y: x.view(5, 2, 3).flatten(0, 1) + y.view(10, 3),
    "slices": lambda x, y: x[1:4, 2:] * y[-3:, :4] + x[::2, ::2].sum(),
    "select": lambda x, y: x[2] * y[:, 3].sum() + x[:1].squeeze(),
    "split": lambda x, y: sum(x.unbind(0)) + torch.cat(y.chunk(2, 1), 0).sum(),
    "softmax": lambda x, y: F.layer_norm(x.softmax(0), (6,)) + y.cumsum(1),
    "sort": lambda x, y: x.sort(0).values + y.argmax(),
    "index": lambda x, y: x[torch.tensor([4, 0, 0])] + y.std(),
    "diagonal": lambda x, y: x.diagonal() * y.max(1).values,
    "addmm": lambda x, y: F.linear(x, y, y[:, 0]),
}
PLACEMENTS = [Replicate(), Shard(0), Shard(1), StridedShard(1, 2), Partial()]


def spread(tensor, mesh, placements):
    """As distribute_tensor, but every rank's partial value is not zero."""
    x = sw.distribute_tensor(tensor, mesh, placements)
    for dim, placement in enumerate(placements):
        if placement.is_partial():
            x.detach().to_local().add_(2 * mesh.get_local_rank(dim) - (mesh.size(dim) - 1))
    return x


def check_op(name, shape):
    function = (WITH_RULES | OTHERS)[name]
    mesh = sw.init_device_mesh("cpu", shape)
    inputs = [torch.randn(5, 6, dtype=torch.double, requires_grad=True) for _ in range(2)]
    expected = function(*inputs)
    if expected.requires_grad:
        expected.square().sum().backward()

    layouts = list(itertools.product(PLACEMENTS, repeat=len(shape)))
    for pair in list(itertools.product(layouts, layouts))[:: 1 if len(shape) == 1 else 7]:
        sharded = [
            spread(tensor, mesh, layout) for tensor, layout in zip(inputs, pair, strict=True)
        ]
        result = function(*sharded)
        assert type(result) is DTensor
        assert_close(result.full_tensor(), expected, msg=lambda text, pair=pair: f"{pair}: {text}")
        if expected.requires_grad:
            result.square().sum().backward()
            for x, plain in zip(sharded, inputs, strict=True):
                assert_close(None if x.grad is None else whole(x.grad), plain.grad)
        with torch.inference_mode():
            assert_close(function(*sharded).full_tensor(), expected)


@pytest.mark.parametrize("name", WITH_RULES | OTHERS)
@pytest.mark.parametrize(("size", "shape"), [(4, (4,)), (4, (2, 2))])
def test_values_and_gradients_under_every_placement(ranks, name, size, shape):
    ranks.run(size, check_op, name, shape)


def check_fallback_warnings():
    mesh = sw.init_device_mesh("cpu", (2,))
    x = sw.distribute_tensor(torch.randn(5, 6), mesh, [Shard(0)])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for function in WITH_RULES.values():
            function(x, x)
        assert (x * x.sqrt()).placements == (Shard(0),)
        x.cummax(0)
        x.cummax(1)
    assert ["cummax" in str(w.message) for w in caught] == [True]


def test_only_an_op_without_a_rule_warns_and_only_once(ranks):
    ranks.close()  # Other tests may have had the warnings already.
    ranks.run(2, check_fallback_warnings)


def check_partial_values():
    mesh = sw.init_device_mesh("cpu", (2,))
    assert (sw.distribute_tensor(torch.arange(10.0), mesh, [Shard(0)]).sum() + 10).item() == 55

    p = DTensor.from_local(torch.tensor([[1.0, 3], [2.0, 1]][dist.get_rank()]), mesh, [Partial()])
    assert [p.norm().item(), p.max().item(), p.min().item(), p[0].item()] == [5, 4, 3, 3]
    ones = sw.distribute_tensor(torch.ones(2), mesh, [Replicate()])
    assert ones.mul_(p).tolist() == [3, 4]

    s = sw.distribute_tensor(torch.arange(12.0), mesh, [Shard(0)]).sum()
    alias = s.detach()
    s.clamp_(max=2)
    assert s.placements == (Partial(),)
    assert [s.item(), alias.item(), f"{s:.1f}"] == [2, 2, "2.0"]

    for rows, mean in [(3, 5.5), (1, 1.5)]:
        x = sw.distribute_tensor(torch.arange(rows * 4.0).view(rows, 4), mesh, [Shard(0)])
        assert [x.mean().item(), x.max().item()] == [mean, rows * 4 - 1]


def test_a_partial_sum_is_reduced_before_it_is_used(ranks):
    ranks.run(2, check_partial_values)


def check_flatten():
    mesh = sw.init_device_mesh("cpu", (4,))
    plain = torch.randn(6, 256)
    x = sw.distribute_tensor(plain, mesh, [Shard(0)])
    assert x.flatten().to_local().numel() == x.to_local().numel()
    assert torch.equal(x.flatten().full_tensor(), plain.flatten())


def test_uneven_shards_flatten_where_they_are(ranks):
    ranks.run(4, check_flatten)


def check_plain_operands():
    mesh = sw.init_device_mesh("cpu", (2,))
    plain = torch.randn(5, 3)
    x = sw.distribute_tensor(plain, mesh, [Shard(0)])
    scale = torch.randn(3, requires_grad=True)
    seen = []
    scale.register_hook(lambda gradient: seen.append(type(gradient)))
    for _ in range(2):
        checkpoint(lambda: x * scale + x * scale.tanh(), use_reentrant=False).sum().backward()
    assert seen == [torch.Tensor] * 2
    assert type(scale.grad) is torch.Tensor
    assert_close(scale.grad, 2 * plain.sum(0) * (2 - scale.tanh() ** 2))

    assert torch.equal(torch.zeros(5, 3).add_(x), plain)
    with pytest.raises(RuntimeError, match="must match"):
        x + sw.distribute_tensor(torch.ones(6, 3), mesh, [Shard(0)])
    with pytest.raises(TypeError, match="to_local"):
        dist.all_reduce(x)


def test_a_plain_operand_is_replicated_and_gets_a_plain_gradient(ranks):
    ranks.run(2, check_plain_operands)


class Recorder(TorchDispatchMode):
    def __init__(self, declines):
        super().__init__()
        self.declines = declines
        self.shapes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if self.declines and DTensor in types:
            return NotImplemented
        self.shapes.append(tuple(args[0].shape))
        return func(*args, **(kwargs or {}))


def check_other_dispatch():
    mesh = sw.init_device_mesh("cpu", (2,))
    x = sw.distribute_tensor(torch.arange(4.0), mesh, [Shard(0)])
    for declines, shape in [(False, (4,)), (True, (2,))]:
        with Recorder(declines) as mode:
            y = x.neg()
        assert (mode.shapes, y.tolist()) == ([shape], [0, -1, -2, -3])

    @torch.library.custom_op("shardwise_test::reverse", mutates_args=())
    def reverse(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.flip(0)

    assert reverse(x).tolist() == [3, 2, 1, 0]
    with torch._subclasses.FakeTensorMode():
        assert (torch.ones(2, 3) @ torch.ones(3, 4)).shape == (2, 4)
    with torch.autocast("cpu", torch.bfloat16):
        assert (x[:, None] @ x[None]).dtype == torch.bfloat16


def test_modes_later_ops_and_other_subclasses_still_work(ranks):
    ranks.run(2, check_other_dispatch)
