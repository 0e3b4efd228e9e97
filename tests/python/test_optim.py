import copy
import functools
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import shardwise as sw
from models import Stack, assert_same_weights, backward_both, sharded_twin, square_loss, whole
from shardwise import Partial, Replicate, Shard

STOCK = {
    f"{name}-{variant}": functools.partial(
        getattr(torch.optim, name), **settings, **{variant: flag}
    )
    for name, settings, variants in [
        ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}, ["fused"]),
        ("Adam", {"amsgrad": True}, ["fused"]),
        ("AdamW", {}, ["fused"]),
        ("Adagrad", {}, ["fused"]),
        ("RMSprop", {"centered": True, "momentum": 0.5}, []),
        ("Adadelta", {}, []),
        ("Adamax", {}, []),
        ("NAdam", {}, []),
        ("RAdam", {}, []),
        ("ASGD", {}, []),
        ("Adafactor", {}, []),
    ]
    for variant, flag in [("foreach", True), ("maximize", False), *((v, True) for v in variants)]
}


def check_stock_optimizer(name):
    reference = Stack(1).double()
    model = sharded_twin(reference)
    optimizers = [STOCK[name](one.parameters()) for one in (reference, model)]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "shardwise has no sharding rule")
        for step in range(3):
            backward_both(reference, model, lambda m, x, _: m(x.double()).square().mean(), step)
            for one, optimizer in zip((reference, model), optimizers, strict=True):
                torch.nn.utils.clip_grad_norm_(one.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad(set_to_none=step == 0)
    assert_same_weights(model, reference, tolerance=1e-9)


@pytest.mark.parametrize("name", STOCK)
def test_stock_optimizers_and_clipping_work_on_the_shards(ranks, name):
    ranks.run(3, check_stock_optimizer, name)


def assorted_parameters():
    """Twins of parameters with gradients: plain, and in all kinds of layout."""
    mesh = sw.init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
    cases = [
        (torch.randn(5, 3), mesh, [Shard(0), Shard(1)], [Shard(0), Shard(1)]),
        (torch.randn(1, 3), mesh, [Replicate(), Shard(0)], [Replicate(), Shard(0)]),
        (torch.randn(7), mesh["a"], [Shard(0)], [Partial()]),
        (torch.randn(3, 4, dtype=torch.double), mesh["b"], [Replicate()], [Shard(1)]),
        (torch.randn(600_001), mesh["b"], [Shard(0)], [Shard(0)]),
        (torch.randn(4, 3).t(), None, None, None),
        (torch.randn(3, dtype=torch.complex64), None, None, None),
    ]
    plain, spread = [], []
    for value, mesh, placements, gradient_placements in cases:
        plain.append(nn.Parameter(value.clone()))
        plain[-1].grad = gradient = torch.randn_like(value)
        if mesh is not None:
            value = sw.distribute_tensor(value, mesh, placements)
            gradient = sw.distribute_tensor(gradient, mesh, gradient_placements)
        spread.append(nn.Parameter(value))
        spread[-1].grad = gradient.clone()
    return plain, spread


def check_adamw(settings):
    plain, spread = assorted_parameters()
    theirs, ours = torch.optim.AdamW(plain, **settings), sw.optim.AdamW(spread, **settings)
    assert ours.state_dict()["state"] == {}
    for _ in range(3):
        theirs.step()
        ours.step()
    resumed = sw.optim.AdamW(spread, **settings)
    resumed.load_state_dict(copy.deepcopy(ours.state_dict()))
    theirs.step()
    assert resumed.step(lambda: 7) == 7
    for p, q in zip(spread, plain, strict=True):
        assert_close(whole(p.detach()), q.detach(), atol=1e-6, rtol=0)
        assert_close({k: whole(v) for k, v in resumed.state[p].items()}, theirs.state[q])


@pytest.mark.parametrize(
    "settings",
    [{}, {"lr": 0.1, "betas": (0.5, 0.8), "weight_decay": 0.3, "amsgrad": True, "maximize": True}],
    ids=["defaults", "all set"],
)
def test_adamw_matches_torchs_on_any_layout(ranks, settings):
    ranks.run(4, check_adamw, settings)


def check_clipping(order, max_norm):
    plain, spread = assorted_parameters()
    expected = torch.cat([p.grad.abs().double().flatten() for p in plain]).norm(order)
    norm = sw.clip_grad_norm_(spread + spread[:1], max_norm, order)
    assert type(norm) is torch.Tensor
    assert_close(norm, expected, rtol=1e-5, atol=0)
    for p, q in zip(spread, plain, strict=True):
        assert_close(whole(p.grad), q.grad * min(1, max_norm / expected), rtol=1e-5, atol=1e-9)

    spread[0].grad[0, 0] = torch.nan
    with pytest.raises(RuntimeError, match="non-finite"):
        sw.clip_grad_norm_(spread, 1, order, error_if_nonfinite=True)
    return norm.item()


@pytest.mark.parametrize(("order", "max_norm"), [(2, 1), (2, 1e9), (1, 1), (torch.inf, 1)])
def test_clipping_counts_each_element_once(ranks, order, max_norm):
    assert len(set(ranks.run(4, check_clipping, order, max_norm))) == 1


def count_clipping_collectives(mesh_shape):
    reference = Stack()
    model = sharded_twin(reference, mesh=sw.init_device_mesh("cpu", mesh_shape))
    backward_both(reference, model, square_loss)
    with torch.profiler.profile() as profile:
        sw.clip_grad_norm_(model.parameters(), 0.01)
    return sum(event.name.startswith("c10d::") for event in profile.events())


@pytest.mark.parametrize("mesh_shape", [(4,), (2, 2)], ids=str)
def test_clipping_takes_one_collective(ranks, mesh_shape):
    assert ranks.run(4, count_clipping_collectives, mesh_shape) == [1] * 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("create", [sw.optim.AdamW, sw.optim.Muon])
def test_low_precision_weights_follow_an_fp32_master(create, dtype):
    torch.manual_seed(0)
    narrow = nn.Parameter((torch.rand(6, 5) + 1).to(dtype).t())
    wide = nn.Parameter(narrow.detach().float())
    optimizer = create([narrow, wide], lr=1e-4)  # Each update is less than a rounding.
    for step in range(100):
        narrow.grad = (torch.rand(5, 6) + torch.eye(5, 6)).to(dtype)
        wide.grad = narrow.grad.float()
        if step == 50:
            narrow.data[0] = wide.data[0] = 3
        optimizer.step()
    assert_close(optimizer.state[narrow].pop("master"), wide.detach())
    assert_close(optimizer.state[narrow], optimizer.state[wide])
    assert_close(narrow.detach(), wide.detach().to(dtype))


@pytest.mark.parametrize("create", [sw.optim.AdamW, sw.optim.Muon])
def test_a_refused_step_changes_nothing(create):
    table, layer = nn.Embedding(5, 3, sparse=True), nn.Linear(3, 3, bias=False)
    layer(table(torch.tensor([1]))).sum().backward()
    before = layer.weight.detach().clone()
    with pytest.raises(ValueError, match="no sparse gradients"):
        create([layer.weight, table.weight]).step()
    assert layer.weight.equal(before)


def check_nan_in_the_largest():
    p = nn.Parameter(
        sw.zeros(4, device_mesh=sw.init_device_mesh("cpu", (2,)), placements=[Shard(0)])
    )
    p.grad = torch.ones_like(p)
    p.grad[3] = torch.nan
    assert sw.clip_grad_norm_([p], 1, torch.inf).isnan()


def test_the_infinity_norm_keeps_a_nan_on_gloo(ranks):
    ranks.run(2, check_nan_in_the_largest, backend="gloo")


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_adamw_refuses_a_misspelt_key_and_a_repeated_parameter():
    p = nn.Parameter(torch.ones(2))
    assert sw.optim.AdamW([{"params": [p], "layer": 3}]).param_groups[0]["layer"] == 3
    with pytest.raises(ValueError, match="did you mean 'weight_decay'"):
        sw.optim.AdamW([{"params": [p], "weight_decy": 0}])
    with pytest.raises(ValueError, match="twice"):
        sw.optim.AdamW([p, p])
