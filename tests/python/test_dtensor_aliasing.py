import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import shardwise as sw
from shardwise import DTensor, Partial, Replicate, Shard, StridedShard


def sharded(tensor, placement=None):
    return sw.distribute_tensor(tensor, sw.init_device_mesh("cpu", (2,)), [placement or Shard(0)])


VIEWS = {
    "leading rows": lambda x: x[:2],
    "inner block": lambda x: x[1:4, 1:3],
    "one row": lambda x: x[3],
    "one element": lambda x: x[4][2],
    "every other row": lambda x: x[::2],
    "transposed": lambda x: x.t()[1:],
    "flat": lambda x: x.view(-1)[3:17],
    "reshaped": lambda x: x.view(4, 5).t(),
    "diagonal": lambda x: x.diagonal(),
    "chunk": lambda x: x.chunk(2)[1],
    "strided": lambda x: x.as_strided((2, 2), (4, 1), 9),
    "detached": lambda x: x.detach(),
    "data": lambda x: x.data,
}


def check_view_aliases(name):
    for placement in [Shard(0), Shard(1), StridedShard(0, 2), Partial(), Replicate()]:
        plain = torch.arange(20.0).view(5, 4)
        x = sharded(plain, placement)
        views = VIEWS[name](plain), VIEWS[name](x)
        assert views[0].stride() == views[1].stride()
        for base, view in zip((plain, x), views, strict=True):
            base.add_(1)
            view.clamp_(max=7).neg_()
            base.mul_(2)
        assert x.placements == (placement,)
        assert torch.equal(x.full_tensor(), plain), placement
        assert torch.equal(views[1].full_tensor(), views[0]), placement


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_and_its_base_see_each_others_writes(ranks, name):
    ranks.run(2, check_view_aliases, name)


def check_views_of_mirrors():
    plain = torch.arange(60.0).view(5, 4, 3)
    x = sw.distribute_tensor(plain, sw.init_device_mesh("cpu", (2, 2)), [Shard(0), Shard(1)])
    assert x[:, 2].placements == (Shard(0), Replicate())
    for base in (plain, x):
        row = base[:, 2][3]
        base.mul_(2)
        row.neg_()
    assert torch.equal(x.full_tensor(), plain)


def test_a_view_keeps_the_splits_that_it_can(ranks):
    ranks.run(4, check_views_of_mirrors)


def check_assignment():
    x = sharded(torch.ones(4, 4))
    x[:2].zero_()
    assert x.sum().item() == 8

    def edit(leaf):
        y = leaf * 2
        y[1:3].mul_(leaf[:2])
        y[4] = 1
        y.square().sum().backward()
        return leaf.grad

    plain = torch.randn(5, 3, requires_grad=True)
    assert_close(edit(sharded(plain)).full_tensor(), edit(plain))


def test_writes_through_views_reach_values_and_gradients(ranks):
    ranks.run(2, check_assignment)


def check_data():
    plain = torch.randn(5, 3)
    layer = nn.Linear(3, 5, bias=False)
    layer.weight = p = nn.Parameter(sharded(plain))
    assert type(p) is DTensor
    assert isinstance(p, nn.Parameter)

    layer.to(torch.bfloat16)
    assert layer.weight is p
    assert p.dtype == p.to_local().dtype == torch.bfloat16
    assert torch.equal(p.full_tensor(), plain.bfloat16())

    p.data = sharded(plain * 2, Shard(1))
    assert (p.placements, p.to_local().shape[0]) == ((Shard(1),), 5)
    assert torch.equal(p.full_tensor(), plain * 2)
    p.data = plain
    assert p.placements == (Shard(1),)
    with torch.inference_mode():
        assert_close(layer(torch.ones(2, 3)).full_tensor(), torch.ones(2, 3) @ plain.t())

    twin = copy.deepcopy(layer)
    p.data.zero_()
    assert isinstance(twin.weight, nn.Parameter)
    assert torch.equal(twin.weight.full_tensor(), plain)


def test_data_assignment_and_module_conversion_reach_the_shard(ranks):
    ranks.run(2, check_data)


def check_refusals():
    x = sharded(torch.ones(4))
    plain = torch.zeros(4)
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        plain.data = x
    with pytest.raises(TypeError, match="set_"):
        plain.set_(x)
    assert plain.tolist() == [0] * 4
    for attempt in [lambda: torch.save(x, io.BytesIO()), x.numpy, x.untyped_storage]:
        with pytest.raises((TypeError, RuntimeError), match="full_tensor"):
            attempt()
    with pytest.raises(RuntimeError, match=r"to_local\(\).data_ptr"):
        x.data_ptr()
    assert "shape=(4,), placements=(Shard(0),)" in repr(x)


def test_what_would_lose_the_contents_is_refused(ranks):
    ranks.run(2, check_refusals)


def check_shape_changes():
    plain = torch.randn(5, 3)
    x = sharded(plain)
    alias = x.detach()
    assert x.t_() is x
    assert (x.shape, x.placements, alias.shape) == ((3, 5), (Shard(1),), (5, 3))
    assert torch.equal(x.unsqueeze_(0).full_tensor(), plain.t()[None])
    assert torch.equal(x.squeeze_().full_tensor(), plain.t())

    for out in [sharded(torch.empty(0)), sharded(torch.empty(3, 5)), torch.empty(0)]:
        assert torch.add(x, 1, out=out) is out
        assert out.tolist() == (plain.t() + 1).tolist()
    values, indices = sharded(torch.empty(0)), sharded(torch.empty(0, dtype=torch.long))
    torch.max(alias, 0, out=(values, indices))
    assert (values.tolist(), indices.tolist()) == tuple(part.tolist() for part in plain.max(0))
    assert sharded(torch.arange(6.0)).resize_(2, 2).tolist() == [[0, 1], [2, 3]]


def test_ops_that_change_the_shape_in_place(ranks):
    ranks.run(2, check_shape_changes)


def check_versions():
    for change in [
        lambda y: y.add_(1),
        lambda y: torch._foreach_add_([y], 1),
        lambda y: y[3].zero_(),
        lambda y: y.to_local().zero_(),
        lambda y: torch.neg(y, out=y),
    ]:
        saved = sharded(torch.ones(4, requires_grad=True)).exp()
        with torch.no_grad():
            change(saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            saved.sum().backward()

    normal = sharded(torch.ones(4, 2))
    with torch.inference_mode():
        inferred = normal + 1
        assert not normal.t().is_inference()
        assert not normal[1:].is_inference()
    assert inferred.t().is_inference()


def test_autograd_sees_every_write(ranks):
    ranks.run(2, check_versions)


def check_lifetime():
    gc.disable()
    try:
        x = sharded(torch.ones(4, requires_grad=True))
        (x * 2)[1].backward()
        references = [weakref.ref(x), weakref.ref(x.grad)]
        del x
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_dtensors_are_freed_without_the_collector(ranks):
    ranks.run(2, check_lifetime)
