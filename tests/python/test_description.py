"""`describe` finds what a model is made of and what is applied to it, which `undo` takes back."""

import copy
import gc
import re
import weakref

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from families import FAMILIES, assert_same_step, blocks_of, model_of, tokens, twins
from shardwise._models import families
from shardwise._nn.changes import Patch


def lines_of(model):
    return [re.sub(" {2,}", " | ", line.strip()) for line in str(sw.describe(model)).splitlines()]


def test_the_printed_description():
    assert lines_of(model_of("llama")) == [
        "LlamaForCausalLM, causal, takes position_ids and attention_mask, up to 64 positions",
        "embedding | model.embed_tokens | Embedding",
        "block | model.layers.* (2) | LlamaDecoderLayer",
        "attention | model.layers.*.self_attn (2) | LlamaAttention, head size 8, rotary",
        "norm | model.layers.*.input_layernorm (2) | LlamaRMSNorm, RMS",
        "norm | model.layers.*.post_attention_layernorm (2) | LlamaRMSNorm, RMS",
        "norm | model.norm | LlamaRMSNorm, RMS",
        "MLP | model.layers.*.mlp (2) | LlamaMLP, SwiGLU",
        "head | lm_head | Linear",
        "tied | lm_head.weight | to model.embed_tokens.weight",
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_parts_of_each_family(family):
    model = model_of(family)
    found = sw.describe(model)
    assert found.blocks == [f"{found.decoder}.0", f"{found.decoder}.1"]
    assert [path.rpartition(".")[0] for path in found.attention] == found.blocks
    assert model.get_submodule(found.head) is model.get_output_embeddings()
    assert model.get_submodule(found.token_embedding) is model.get_input_embeddings()
    assert found.tied == model.all_tied_weights_keys
    assert bool(found.experts) == ("num_experts_per_tok" in FAMILIES[family])
    assert not any(experts.obstacle for experts in found.experts.values())
    assert found.width == 48
    assert found.is_causal in (True, None)
    with torch.device("meta"):
        assert sw.describe(type(model)(model.config)) == found


def test_an_adapter_counts_as_the_layer_that_it_wraps():
    plain = sw.describe(model_of("llama"))
    config = peft.LoraConfig(target_modules="all-linear")
    adapted = sw.describe(peft.inject_adapter_in_model(config, model_of("llama")))
    assert (adapted.linears, adapted.mlps) == (plain.linears, plain.mlps)
    wrapped = sw.describe(peft.get_peft_model(model_of("llama"), config))
    assert wrapped.blocks == [f"base_model.model.{path}" for path in plain.blocks]
    assert wrapped.arguments == plain.arguments


def test_a_model_that_is_not_from_transformers():
    def block():
        return nn.TransformerEncoderLayer(8, 2, 16)

    model = nn.Sequential(nn.Embedding(11, 8), block(), block(), nn.LazyLinear(4), nn.Linear(4, 11))
    found = sw.describe(model)
    assert (found.blocks, found.embeddings, found.heads) == (["1", "2"], ["0"], ["4"])
    assert found.attention["1.self_attn"][:2] == (2, 4)
    assert sw.describe(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))).blocks == []
    assert str(sw.describe(nn.ReLU())) == "ReLU"
    with pytest.raises(TypeError, match="got a str"):
        sw.describe("gpt2")


def test_describing_leaves_no_trace():
    model, calls = model_of("mixtral").eval(), []
    for module in model.modules():
        module.register_forward_pre_hook(lambda *_: calls.append(None))
    state, weights = torch.get_rng_state(), copy.deepcopy(model.state_dict())
    with torch.inference_mode():
        assert all(sw.describe(model).norms.values())
    assert not calls
    assert not any(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)


def test_an_odd_family_is_one_entry(monkeypatch):
    from shardwise._models.adapters.lora_targets import resolve

    monkeypatch.setitem(families.FAMILIES, "llama", families.Family(bypassed_layers=("o_proj",)))
    names = {path.rpartition(".")[2] for path in resolve(sw.describe(model_of("llama")), None)[0]}
    assert names == {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "down_proj"}


def test_a_patch_that_is_not_kept_is_undone():
    model = nn.Sequential(nn.Linear(2, 2))
    [layer], before = model, dict(vars(model[0]))
    with pytest.raises(KeyError), Patch() as patch:  # noqa: PT012
        patch.set(layer, "in_features", 3)
        patch.set(layer, "new", 1)
        patch.hook(layer, print)
        patch.mix_in(layer, nn.Identity)
        patch.replace(model, {"0": nn.ReLU()})
        raise KeyError
    assert (model[0], type(layer), vars(layer)) == (layer, nn.Linear, before)
    assert not layer._forward_hooks


def test_a_fused_model_is_freed_without_the_collector():
    model = sw.fuse(model_of("llama"))
    gc.collect()
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    del model
    assert weight() is None


def state_of(model):
    """All that a change could leave behind."""
    hooks = ["_forward_hooks", "_forward_pre_hooks", "_load_state_dict_post_hooks"]
    return [
        (type(one), sorted(vars(one)), [len(vars(one)[table]) for table in hooks])
        for one in model.modules()
    ]


def check_undo(family, kinds):
    model, reference = twins(family)
    before = state_of(model)
    mesh = sw.init_device_mesh("cpu", (dist.get_world_size(),))
    sw.fuse(model)
    for kind in kinds:
        for module in [*blocks_of(model).values(), model] if kind == "fully_shard" else [model]:
            getattr(sw, kind)(module, **{"device_mesh" if "module" in kind else "mesh": mesh})
    for kind in kinds:
        assert any(
            re.match(rf"applied \| .* \| {kind} over 2 rank", one) for one in lines_of(model)
        )
    assert_same_step(model, reference, may_fall_back=True)
    optimizers = [torch.optim.SGD(one.parameters(), lr=0.1) for one in (model, reference)]
    for optimizer in optimizers:
        optimizer.step()
    with pytest.raises(ValueError, match="was given a model around this one"):
        sw.undo(model.model)

    sw.undo(model)
    assert state_of(model) == before
    assert lines_of(model) == lines_of(reference)
    assert {type(weight) for weight in model.parameters()} == {nn.Parameter}
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert_same_step(model, reference, input_ids=tokens(seed=dist.get_rank()))
    with pytest.raises(sw.Error, match="taken before undo"):
        optimizers[0].step()


@pytest.mark.parametrize(
    ("family", "kinds"),
    [
        ("llama", ["fully_shard"]),
        ("llama", ["parallelize_module"]),
        ("llama", ["context_parallel", "fully_shard"]),
        ("mixtral", ["expert_parallel", "fully_shard"]),
    ],
)
def test_undo_gives_back_the_plain_model_with_its_trained_weights(ranks, family, kinds):
    ranks.run(2, check_undo, family, kinds)


def check_split():
    model = model_of("llama")
    whole = sw.describe(model)
    sw.pipeline.split(model)
    assert sw.describe(model).blocks == whole.blocks
    own = f"{dist.get_rank()} to {dist.get_rank()}"
    assert lines_of(model)[-1].endswith(f"pipeline.split: 2 stages, with blocks {own} on this rank")
    with pytest.raises(ValueError, match=r"pipeline\.split cannot be undone"):
        sw.undo(model)


def test_a_split_model_is_described_whole_and_cannot_be_undone(ranks):
    ranks.run(2, check_split)
