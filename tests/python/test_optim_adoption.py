"""Our optimizers and clipping on a model that PyTorch has sharded."""

import copy

import pytest
import torch
import torch.distributed.tensor as theirs
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import shardwise as sw
from models import relative_error
from plain_muon import PlainMuon


def whole(tensor):
    return tensor.full_tensor() if sw.is_dtensor(tensor) else tensor


def network():
    return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 10), nn.Linear(10, 3))


def by_rank(model, ndim):
    return [p for p in model.parameters() if p.ndim == ndim]


def check_training(kind):
    reference = network()
    model, start = copy.deepcopy(reference), copy.deepcopy(reference)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    if "tp" in kind:
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if kind != "tp":
        data_mesh = {
            "fsdp": init_device_mesh("cpu", (4,)),
            "hsdp": mesh,
            "fsdp over tp": mesh["dp"],
        }
        fully_shard(model, mesh=data_mesh[kind])

    def create():
        muon = sw.optim.Muon(by_rank(model, 2), 0.02, ns_dtype=torch.float32)
        return sw.optim.Chained([muon, sw.optim.AdamW(by_rank(model, 1))])

    optimizer = create()
    references = [PlainMuon(by_rank(reference, 2), 0.02), torch.optim.AdamW(by_rank(reference, 1))]
    for step in range(3):
        x = torch.randn(16, 6)
        for one in (reference, model):
            one.zero_grad()
            one(x).square().mean().backward()
        norm = sw.clip_grad_norm_(model.parameters(), 0.1)
        assert type(norm) is torch.Tensor
        assert_close(norm, torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1))
        for one in (optimizer, *references):
            one.step()
        if step == 1:
            saved, optimizer = copy.deepcopy(optimizer.state_dict()), create()
            optimizer.load_state_dict(saved)

    for p, q, initial in zip(*(one.parameters() for one in (model, reference, start)), strict=True):
        assert relative_error(whole(p) - initial, q - initial) < 1e-3
        for name, state in optimizer.state[p].items():
            if name != "step" and isinstance(p, theirs.DTensor):
                assert (type(state), state.placements) == (theirs.DTensor, p.placements)


@pytest.mark.parametrize("backend", ["gloo", "shardwise"])
@pytest.mark.parametrize("kind", ["fsdp", "hsdp", "tp", "fsdp over tp"])
def test_stock_sharding_can_adopt_just_the_optimizer(ranks, kind, backend):
    ranks.run(4, check_training, kind, backend=backend)


def check_mixture(create, dtype):
    mesh = init_device_mesh("cpu", (3,))
    value, gradient = torch.randn(2, 10, 6).to(dtype)
    parameters = [
        nn.Parameter(value.clone()),
        nn.Parameter(sw.distribute_tensor(value, mesh, [sw.Shard(1)])),
        nn.Parameter(theirs.distribute_tensor(value.clone(), mesh, [theirs.Shard(0)])),
        nn.Parameter(theirs.distribute_tensor(value.clone(), mesh, [theirs.Replicate()])),
    ]
    share = gradient * (mesh.get_local_rank() == 1)
    parameters[0].grad = gradient.clone()
    parameters[1].grad = sw.DTensor.from_local(share.clone(), mesh, [sw.Partial()])
    for p in parameters[2:]:
        p.grad = theirs.DTensor.from_local(share.clone(), mesh, [theirs.Partial()])
    stale = parameters[2].square().sum()

    assert_close(sw.clip_grad_norm_(parameters, 1), 2 * gradient.float().norm())
    optimizer = create(parameters)
    for _ in range(3):
        optimizer.step()
    assert not parameters[0].equal(value)
    for p in parameters[1:]:
        assert_close(whole(p.detach()), parameters[0].detach())
        state = {name: whole(one) for name, one in optimizer.state[p].items()}
        assert_close(state, optimizer.state[parameters[0]])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("create", [sw.optim.AdamW, sw.optim.Muon])
def test_all_kinds_of_tensor_mix_and_partial_gradients_are_reduced(ranks, create, dtype):
    ranks.run(3, check_mixture, create, dtype)
