"""What the planner learns from a model without weights, beside what a real step does."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

import shardwise as sw
from shardwise._planner import profile
from shardwise._planner.profile import Profile, Storing
from shardwise._planner.workload import Data, Kind, Scaling
from tiny_models import tiny_config, tiny_model

LENGTH = 101


@pytest.fixture(autouse=True)
def _trace_even_tiny_models(monkeypatch):
    monkeypatch.setattr(profile, "_NEGLIGIBLE_BYTES", 0)


def profile_of(family, length=LENGTH, **changes):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(tiny_config(family, **changes))
    before = str(found := sw.describe(model))
    made = Profile(model, found, torch.float32, Data(4, length, length), is_packed=False)
    assert str(sw.describe(model)) == before
    assert all(weight.is_meta for weight in model.parameters())
    return made


def traces_of_blocks(made):
    workload = made.workload(Storing(), [])
    return [workload.kinds[kind].usual for kind in workload.blocks]


def saved_in(trace):
    return [one for one in trace.allocations if one.born < trace.backward < one.freed]


def really_saved_by_blocks(family):
    model, sizes, running = sw.fuse(tiny_model(family)).train(), {}, []
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}

    def note(tensor):
        storage = tensor.untyped_storage()
        if running and tensor.is_floating_point() and storage.data_ptr() not in weights:
            sizes[storage.data_ptr()] = storage.nbytes()
        return tensor

    for block in map(model.get_submodule, sw.describe(model).blocks):
        block.register_forward_pre_hook(lambda *_: running.append(True))
        block.register_forward_hook(lambda *_: running.clear())
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(torch.randint(2, 100, (1, LENGTH)), use_cache=False)
    return sum(sizes.values())


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "bloom", "qwen3_moe", "lfm2"])
def test_a_trace_saves_what_a_real_forward_does(family):
    made = profile_of(family)
    assert made.obstacle is None
    saved = sum(one.bytes for trace in traces_of_blocks(made) for one in saved_in(trace))
    assert saved == pytest.approx(really_saved_by_blocks(family), rel=0.05)


def test_a_trace_has_the_products_of_a_real_step():
    model = tiny_model("llama").train()
    with FlopCounterMode(display=False) as counter:
        model.model(torch.randint(100, (1, LENGTH))).last_hidden_state.sum().backward()
    operations = [
        one for trace in traces_of_blocks(profile_of("llama")) for one in trace.operations
    ]
    products = sum(one.flops for one in operations if one.kind == Kind.PRODUCT)
    assert products == counter.get_flop_counts()["Global"][torch.ops.aten.mm]


def test_a_trace_knows_what_tensor_parallelism_splits_and_what_is_not_kept():
    [trace, *_] = traces_of_blocks(profile_of("llama"))
    widths = {(scaling, cheap): 0 for scaling in Scaling for cheap in (False, True)}
    for one in saved_in(trace):
        widths[one.scaling, one.is_cheap] += one.bytes / LENGTH / 4
    assert widths[Scaling.WHOLE, False] == 2 * 32  # These are the two residual sums.
    assert widths[Scaling.WHOLE, True] == 2 * 32
    # These are the queries, keys, values, outputs and log-sum-exps, and the MLP's gates and ups.
    assert widths[Scaling.SPLIT, False] == 32 + 16 + 16 + 32 + 4 + 2 * 48
    assert widths[Scaling.SPLIT, True] == 48


def test_only_one_block_of_each_kind_is_traced_and_a_huge_one_takes_no_memory():
    assert profile_of("gemma2").workload(Storing(), []).blocks == [0, 1, 0, 1]
    sw.accelerator.reset_peak_memory_stats()
    before = sw.accelerator.max_memory_allocated()
    sizes = {"hidden_size": 2**14, "intermediate_size": 2**16, "max_position_embeddings": 2**15}
    [trace, *_] = traces_of_blocks(profile_of("llama", 2**15, **sizes))
    assert sum(one.bytes for one in saved_in(trace)) > 2**34
    assert sw.accelerator.max_memory_allocated() - before < 2**28


def test_a_model_that_loops_over_its_positions_is_traced_on_a_short_row():
    made = profile_of("mamba", 4096, num_hidden_layers=1)
    assert made.obstacle is None
    assert traces_of_blocks(made)[0].length == 64


def test_a_model_that_needs_values_is_estimated_from_its_description():
    made = profile_of("jetmoe", 1024)
    assert "split_with_sizes" in made.obstacle
    assert all(sum(one.bytes for one in saved_in(trace)) > 0 for trace in traces_of_blocks(made))
