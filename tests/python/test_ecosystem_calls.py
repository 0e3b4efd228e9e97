"""`save_pretrained`, `dcp`, `AveragedModel` and `generate` on a sharded model, in a user's loop."""

import copy
import pickle

import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import shardwise as sw
from families import blocks_of, model_of, tokens
from models import assert_same_weights, relative_error
from test_state_dict_helpers import FULL, ON_RANK_0, get_model_state_dict, parallel, step

LAYOUTS = [("llama", "fsdp"), ("phi3", "tensor"), ("mixtral", "experts tensor fsdp")]


def assert_same_files(folder, reference):
    names = sorted(path.name for path in reference.iterdir())
    assert sorted(path.name for path in folder.iterdir()) == names
    for name in names:
        if name.endswith(".safetensors"):
            assert_close(load_file(folder / name), load_file(reference / name), rtol=0, atol=0)
        else:
            assert (folder / name).read_text() == (reference / name).read_text()


def save(family, kinds, folder):
    # The embedding is large enough to wait in a file.
    model = parallel(model_of(family, vocab_size=6001), kinds)
    model.save_pretrained(folder / "ours", max_shard_size="600KB")
    if 0 in model.lm_head.weight.device_mesh.mesh:  # Those ranks wait until it is written.
        assert (folder / "ours" / "model.safetensors.index.json").exists()
    state = get_model_state_dict(model, options=ON_RANK_0)
    if dist.get_rank() == 0:
        model.save_pretrained(folder / "given", state_dict=state)


@pytest.mark.parametrize(("family", "kinds"), LAYOUTS)
def test_save_pretrained_writes_what_the_plain_model_does(ranks, tmp_path, family, kinds):
    model_of(family, vocab_size=6001).save_pretrained(tmp_path / "plain", max_shard_size="600KB")
    ranks.run(4, save, family, kinds, tmp_path)
    assert_same_files(tmp_path / "ours", tmp_path / "plain")
    given = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "given")
    assert_same_weights(given, model_of(family, vocab_size=6001), 0)


def save_a_stage(folder):
    model = model_of("llama")
    sw.pipeline.split(model)
    with pytest.raises(sw.CheckpointError, match="so save_pretrained would give only this rank's"):
        model.save_pretrained(folder)
    with pytest.raises(sw.CheckpointError, match="so full_state_dict=True would give only"):
        get_model_state_dict(model, options=FULL)


def test_a_stage_is_not_saved_as_if_it_were_the_model(ranks, tmp_path):
    ranks.run(2, save_a_stage, tmp_path)
    assert not any(tmp_path.iterdir())


def sharded(model, **options):
    for module in [*blocks_of(model).values(), model]:
        sw.fully_shard(module, **options)
    return model


def save_adapters(folder):
    config = peft.LoraConfig(
        target_modules=["v_proj"], modules_to_save=["norm"], init_lora_weights=False
    )
    model = peft.get_peft_model(model_of("llama"), config)
    model.save_pretrained(
        folder / "plain", save_embedding_layers=True, is_main_process=dist.get_rank() == 0
    )
    sharded(model).save_pretrained(folder / "ours", save_embedding_layers=True)


def test_save_pretrained_writes_adapters(ranks, tmp_path):
    ranks.run(3, save_adapters, tmp_path)
    ours, plain = (load_file(tmp_path / n / "adapter_model.safetensors") for n in ("ours", "plain"))
    assert_close(ours, plain, rtol=0, atol=0)


def trained(family, kinds, steps, **changes):
    model = model_of(family, **changes)
    model = parallel(model, kinds) if kinds else model
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3)
    for seed in steps:
        step(model, optimizer, seed)
    return model, optimizer


def check_dcp(family, kinds, folder):
    def state_of(model, optimizer):
        return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))

    state = state_of(*trained(family, kinds, [0]))
    dcp.save(state, checkpoint_id=folder / "now")
    dcp.async_save(
        state, checkpoint_id=folder / "later", process_group=dist.new_group(backend="gloo")
    ).result()
    reference, _ = trained(family, "", [0, 1])
    for name, other_kinds in [("now", ""), ("now", "tensor fsdp"), ("later", "fsdp")]:
        model, optimizer = trained(family, other_kinds, [], initializer_range=0.1)
        state = state_of(model, optimizer)
        dcp.load(state, checkpoint_id=folder / name)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        step(model, optimizer, 1)
        loaded = get_model_state_dict(model, options=FULL)
        assert_close(loaded, reference.state_dict(), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(("family", "kinds"), LAYOUTS)
def test_dcp_saves_on_one_layout_and_loads_on_others(ranks, tmp_path, family, kinds):
    ranks.run(4, check_dcp, family, kinds, tmp_path)


def check_dcp_corners(folder):
    mesh = sw.init_device_mesh("cpu", (3,))
    wholes = {"short": torch.randn(2, 5), "empty": torch.randn(0, 5), "scalar": torch.randn(())}
    placed = {"short": sw.Shard(0), "empty": sw.Shard(0), "scalar": sw.Replicate()}
    state = {key: sw.distribute_tensor(wholes[key], mesh, [placed[key]]) for key in wholes}
    dcp.save(state, checkpoint_id=folder)
    loaded = {key: torch.zeros_like(value) for key, value in wholes.items()}
    dcp.load(loaded, checkpoint_id=folder)
    assert_close(loaded, wholes)
    partial = sw.DTensor.from_local(torch.ones(2), mesh, [sw.Partial()])
    with pytest.raises(dcp.CheckpointException, match="redistribute it"):
        dcp.save({"partial": partial}, checkpoint_id=folder)


def test_dcp_with_empty_shards_and_partial_sums(ranks, tmp_path):
    ranks.run(3, check_dcp_corners, tmp_path)


def check_averaging(family, kinds, is_exponential):
    options = {"multi_avg_fn": get_ema_multi_avg_fn(0.7)} if is_exponential else {}
    pairs = trained(family, kinds, []), trained(family, "", [])
    averages = [AveragedModel(model, **options) for model, _ in pairs]
    for seed in range(3):
        for (model, optimizer), average in zip(pairs, averages, strict=True):
            step(model, optimizer, seed)
            average.update_parameters(model)
    assert_same_weights(*averages, 1e-4)
    assert_same_weights(pairs[0][0], pairs[1][0], 1e-4)
    assert [sw.to_local(p).shape for p in averages[0].parameters()] == [
        sw.to_local(p).shape for p in pairs[0][0].parameters()
    ]
    assert relative_error(*(average(tokens()).logits for average in averages)) < 1e-4


@pytest.mark.parametrize("is_exponential", [False, True])
@pytest.mark.parametrize(("family", "kinds"), LAYOUTS)
def test_an_averaged_model_is_sharded_as_its_model_is(ranks, family, kinds, is_exponential):
    ranks.run(4, check_averaging, family, kinds, is_exponential)


def check_copy(options):
    model, reference = model_of("llama"), model_of("llama")
    sw.fully_shard(list(model.model.layers), **options)
    sw.fully_shard(model, **options)
    sw.register_fsdp_forward_method(model, "forward")
    twin = copy.deepcopy(model)
    assert twin.lm_head.weight is twin.model.embed_tokens.weight
    for one in (twin, reference):
        step(one, torch.optim.SGD(one.parameters(), lr=0.1), 0)
    assert_same_weights(model, model_of("llama"), 0)
    assert_same_weights(twin, reference)
    assert relative_error(twin(tokens()).logits, reference(tokens()).logits) < 1e-5
    sw.undo(twin)
    assert_same_weights(twin, reference)
    with pytest.raises((TypeError, pickle.PicklingError)):
        pickle.dumps(model)


def test_a_deep_copy_trains_apart_from_its_original(every_way):
    every_way(2, check_copy)


def collectives_of_generate(pooled):
    sizes = {"d_model": 24, "d_kv": 8, "d_ff": 37, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=97, decoder_start_token_id=0, **sizes)
    reference = transformers.T5ForConditionalGeneration(config).eval()
    model = sharded(copy.deepcopy(reference), pooled=pooled)
    counts = []
    for length in (2, 2, 4 + 5 * dist.get_rank()):
        lengths = {"min_new_tokens": length, "max_new_tokens": length}
        with sw.debug.CommDebugMode() as mode:
            generated = model.generate(tokens(seed=dist.get_rank()), **lengths)
        assert torch.equal(generated, reference.generate(tokens(seed=dist.get_rank()), **lengths))
        counts.append(mode.get_total_counts())
    return counts[1:]


@pytest.mark.parametrize("pooled", [True, False])
def test_pooled_ranks_generate_at_their_own_pace(ranks, pooled):
    for short, long in ranks.run(2, collectives_of_generate, pooled):
        assert (short == long) == pooled
