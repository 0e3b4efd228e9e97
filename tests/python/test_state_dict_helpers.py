"""The helpers of `torch.distributed.checkpoint.state_dict`, on models that Shardwise shards."""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import shardwise as sw
from families import model_of, tokens
from models import whole

FULL = StateDictOptions(full_state_dict=True)
ON_RANK_0 = StateDictOptions(full_state_dict=True, cpu_offload=True)
BROADCAST = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
OPTIMIZERS = {
    "stock": lambda model: torch.optim.AdamW(model.parameters(), eps=1e-3),
    "ours": lambda model: sw.optim.muon_with_adamw(
        model, ns_dtype=torch.float32, adamw={"eps": 1e-3}
    ),
}


def parallel(model, kinds):
    mesh = sw.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    if "experts" in kinds:
        sw.expert_parallel(model, mesh["dp"])
    if "tensor" in kinds:
        sw.parallelize_module(model, mesh["tp"])
    if "fsdp" in kinds:
        for module in [*model.model.layers, model]:
            sw.fully_shard(module, mesh=mesh["dp"] if "tensor" in kinds else mesh)
    return model


def step(model, optimizer, seed):
    model(tokens(seed=seed), labels=tokens(seed=seed)).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def assert_whole_and_close(actual, expected):
    assert not any(map(sw.is_dtensor, tree_leaves(actual)))
    assert_close(actual, expected, rtol=1e-3, atol=1e-5)


def check_round_trip(family, kinds, optimizer_name):
    make = OPTIMIZERS[optimizer_name]
    reference, model = model_of(family), parallel(model_of(family), kinds)
    theirs, ours = make(reference), make(model)
    step(reference, theirs, 0)
    step(model, ours, 0)
    weights, state = copy.deepcopy(get_state_dict(reference, theirs))
    assert_whole_and_close(get_model_state_dict(model, options=FULL), weights)
    gathered = get_optimizer_state_dict(model, ours, options=FULL)
    assert_whole_and_close(gathered["state"], state["state"])
    assert gathered["param_groups"] == state["param_groups"]

    on_rank_0 = get_state_dict(model, ours, options=ON_RANK_0)
    if dist.get_rank() == 0:
        assert_whole_and_close([on_rank_0[0], on_rank_0[1]["state"]], [weights, state["state"]])
    else:
        assert on_rank_0 == ({}, {})
    shards = get_state_dict(model, ours, options=StateDictOptions(cpu_offload=True))
    assert any(map(sw.is_dtensor, shards[0].values()))

    step(reference, theirs, 1)
    for (saved_weights, saved_state), options in [
        ((weights, state), FULL),
        (on_rank_0, BROADCAST),
        (shards, None),
    ]:
        resumed = parallel(model_of(family, initializer_range=0.1), kinds)
        optimizer = make(resumed)
        set_model_state_dict(resumed, saved_weights, options=options)
        set_optimizer_state_dict(resumed, optimizer, copy.deepcopy(saved_state), options=options)
        for weight, values in optimizer.state.items():
            for value in (value for value in values.values() if value.dim() > 0):
                assert sw.to_local(value).shape == sw.to_local(weight).shape
        step(resumed, optimizer, 1)
        assert_whole_and_close(get_model_state_dict(resumed, options=FULL), reference.state_dict())

    with pytest.raises(sw.Error, match="broadcast_from_rank0=True"):
        set_model_state_dict(model, on_rank_0[0], options=ON_RANK_0)
    with pytest.raises(sw.Error, match="broadcast_from_rank0=True"):
        set_optimizer_state_dict(model, ours, on_rank_0[1], options=ON_RANK_0)
    with pytest.raises(sw.Error, match="broadcast_from_rank0=True"):
        set_state_dict(
            model,
            ours,
            model_state_dict=on_rank_0[0],
            optim_state_dict=on_rank_0[1],
            options=ON_RANK_0,
        )


@pytest.mark.parametrize(
    ("family", "kinds", "optimizer"),
    [
        ("llama", "fsdp", "stock"),
        ("phi3", "tensor", "stock"),
        ("mixtral", "experts tensor fsdp", "ours"),
    ],
)
def test_whole_state_dicts_come_out_and_go_in(ranks, family, kinds, optimizer):
    ranks.run(4, check_round_trip, family, kinds, optimizer)


def check_meta_model():
    reference = model_of("phi3")
    for kinds in ("tensor", "fsdp"):
        model = parallel(model_of("phi3").to("meta"), kinds)
        kinds_before = [sw.is_dtensor(weight) for weight in model.parameters()]
        state = reference.state_dict() if dist.get_rank() == 0 else {}
        set_model_state_dict(model, state, options=BROADCAST)
        assert [sw.is_dtensor(weight) for weight in model.parameters()] == kinds_before
        assert_close([whole(p) for p in model.parameters()], list(reference.parameters()))


def check_uninitialised_model():
    model = parallel(model_of("llama"), "fsdp")
    with torch.no_grad():
        sw.to_local(model.model.norm.weight).fill_(dist.get_rank())  # As `to_empty` may leave it.
    _, state = get_state_dict(model, OPTIMIZERS["stock"](model))
    assert len(state["state"]) == len(list(model.parameters()))


def test_the_state_to_load_into_may_be_taken_while_replicas_differ(ranks):
    ranks.run(4, check_uninitialised_model)


def test_a_model_on_the_meta_device_is_loaded_and_stays_sharded(ranks):
    ranks.run(4, check_meta_model)


def check_pipeline():
    reference = model_of("llama")
    for options in (FULL, BROADCAST):
        model = model_of("llama", initializer_range=0.1)
        sw.pipeline.split(model)
        has_state = options is FULL or dist.get_rank() == 0
        set_model_state_dict(model, reference.state_dict() if has_state else {}, options=options)
        for name, weight in model.named_parameters():
            assert torch.equal(weight, reference.get_parameter(name))
    with pytest.raises(RuntimeError, match=r"Unexpected key.*\"model.layers.7.weight\"\. $"):
        model.load_state_dict(reference.state_dict() | {"model.layers.7.weight": torch.ones(1)})
    with pytest.raises(sw.Error, match=r"sw.checkpoint.save"):
        get_model_state_dict(model, options=FULL)
    with pytest.raises(sw.Error, match=r"sw.checkpoint.save"):
        get_optimizer_state_dict(model, OPTIMIZERS["stock"](model), options=FULL)


def test_a_split_model_loads_a_whole_state_dict_and_says_how_to_save_one(ranks):
    ranks.run(2, check_pipeline)


def test_a_module_is_adapted_whether_it_is_imported_before_or_after(tmp_path, monkeypatch):
    from shardwise._utils.import_hook import when_imported

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    (tmp_path / "slow_to_import.py").write_text("value = 1")

    def increment(module):
        module.value += 1

    when_imported("slow_to_import", increment)
    assert "slow_to_import" not in sys.modules
    from slow_to_import import value

    when_imported("slow_to_import", increment)
    assert (value, sys.modules.pop("slow_to_import").value) == (2, 3)
