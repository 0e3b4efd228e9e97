"""LoRA in the trainer: which layers it reaches, and adapters that peft has saved."""

import copy
import json
from unittest import mock

import peft
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from families import model_of
from model_folders import (
    VOCABULARY,
    assert_goes_in_and_comes_out,
    edit_json,
    loss_of,
    losses_of,
    recipe_for,
    saved,
    stored_in,
    tokenizer,
)
from shardwise._models.adapters import lora, lora_targets
from shardwise._models.adapters.settings import Lora
from shardwise._models.loading.source import Source
from shardwise.errors import InputError
from tiny_models import tiny_model
from training import metrics_of, refusal, train

pytestmark = pytest.mark.filterwarnings("ignore")

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def base_in(folder, family="llama", **changes):
    return saved(model_of(family, **{"vocab_size": VOCABULARY} | changes), folder / "base")


def adapters_for(base, grown_to=None, **settings):
    model = AutoModelForCausalLM.from_pretrained(base)
    if grown_to:
        model.resize_token_embeddings(grown_to)
    settings = {"r": 2, "target_modules": ["q_proj", "v_proj"]} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    for name, weight in model.named_parameters():
        if weight.requires_grad or (grown_to and "embed_tokens.weight" in name):
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(base.parent / "adapter")
    return base.parent / "adapter"


def opened_by_peft(base, adapter, grown_to=None):
    model = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(grown_to)
    return peft.PeftModel.from_pretrained(model, adapter)


CHECKED = {
    "patterns": {
        "use_rslora": True,
        "rank_pattern": {"q_proj": 3},
        "alpha_pattern": {"v_proj": 5},
        "layers_to_transform": [1],
        "layers_pattern": "layers",
        "init_lora_weights": "gaussian",
    },
    "dora": {"use_dora": True, "target_modules": "all-linear", "exclude_modules": ["o_proj"]},
    "biases": {"family": "qwen2", "bias": "all", "lora_bias": True},
    "conv1d": {
        "family": "gpt2",
        "target_modules": ["c_attn"],
        "fan_in_fan_out": True,
        "init_lora_weights": "eva",
    },
    "experts": {
        "family": "olmoe",
        "target_parameters": ["experts.down_proj"],
        "init_lora_weights": False,
    },
    "embeddings": {"target_modules": ["embed_tokens", "v_proj"], "init_lora_weights": "orthogonal"},
    "added tokens": {"grown_to": 310},
    "added tokens with rows": {"grown_to": 310, "trainable_token_indices": [5, 308]},
    "added tokens with layers": {
        "family": "qwen3",
        "grown_to": 310,
        "modules_to_save": ["embed_tokens", "lm_head"],
    },
    "a copy of tied embeddings": {"modules_to_save": ["embed_tokens"], "parallel": "{pipeline: 2}"},
}


@pytest.mark.parametrize("case", CHECKED)
def test_stored_adapters_give_the_loss_that_peft_gives(ranks, tmp_path, case):
    settings = dict(CHECKED[case])
    base = base_in(tmp_path, settings.pop("family", "llama"))
    layout = f"--parallel={settings.pop('parallel', {})}"
    adapter, size = adapters_for(base, **settings), settings.get("grown_to")
    reference = opened_by_peft(base, adapter, size)
    output = assert_goes_in_and_comes_out(ranks, 2, reference, adapter, tmp_path, layout)
    merged = AutoModelForCausalLM.from_pretrained(output / "model")
    assert loss_of(opened_by_peft(base, output / "adapter", size)).expected == loss_of(merged)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"init_lora_weights": "pissa"}, 'init_lora_weights: "pissa"'),
        ({"init_lora_weights": "olora"}, 'init_lora_weights: "olora"'),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [7]}, "alora_invocation_tokens"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"use_later_idea": True, "another_idea": None}, "use_later_idea: true"),
        ({"target_modules": ["q_proj"]}, "no place for the tensors"),
        ({"target_modules": ["q_proj", "k_proj", "v_proj"]}, "k_proj.lora_A.weight"),
        ({"base_model_name_or_path": None}, "name no model"),
    ],
)
def test_other_adapters_are_refused(ranks, tmp_path, changes, message):
    adapter = adapters_for(base_in(tmp_path))
    edit_json(adapter / "adapter_config.json", **changes)
    assert message in ranks.run(1, refusal, recipe_for(adapter, tmp_path))[0]


def test_adapters_in_their_models_folder_are_applied(ranks, tmp_path):
    base = base_in(tmp_path)
    for file in adapters_for(base).glob("adapter_*"):
        file.rename(base / file.name)
    edit_json(base / "adapter_config.json", a_later_setting_that_is_off=None)
    reference = AutoModelForCausalLM.from_pretrained(base)
    assert lora.has_adapters(reference)
    assert_goes_in_and_comes_out(ranks, 1, reference, base, tmp_path)


def test_the_template_and_the_tokenizer_of_adapters_are_used(tmp_path):
    base = base_in(tmp_path)
    (base / "chat_template.jinja").write_text("the base's")
    adapter = adapters_for(base)

    def opened():
        found = Source.open(str(adapter)).tokenizer
        return found.chat_template, len(found)

    size = len(tokenizer())
    assert opened() == ("the base's", size)
    (adapter / "tokenizer_config.json").write_text(json.dumps({"chat_template": "inline"}))
    assert opened() == ("inline", size)
    grown = copy.deepcopy(tokenizer())
    grown.add_tokens(["<new>"])
    grown.save_pretrained(adapter)
    assert opened() == ("the base's", size + 1)
    (adapter / "chat_template.jinja").write_text("its own")
    assert opened() == ("its own", size + 1)


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
def test_the_default_is_pefts_all_linear(family):
    ours = model_of(family)
    lora.inject(ours, lora.config_for(ours, Lora()))
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    theirs = peft.inject_adapter_in_model(config, model_of(family))

    def adapters(model):
        layers = [(path, one) for path, one in model.named_modules() if hasattr(one, "lora_A")]
        return {path: (one.r, one.scaling) for path, one in layers}

    assert adapters(ours) == adapters(theirs)
    assert any(path.endswith(".experts") for path in adapters(ours))


def test_default_adapters_on_experts_train_alike_on_any_layout(ranks, tmp_path):
    base = base_in(tmp_path, "qwen3_moe")
    reference = AutoModelForCausalLM.from_pretrained(base)
    output = assert_goes_in_and_comes_out(ranks, 1, reference, base, tmp_path, "--model.lora={}")
    before, after = stored_in(base), stored_in(output / "model")
    assert any("experts" in key and not torch.equal(before[key], after[key]) for key in before)
    expected = stored_in(output / "adapter")
    layouts = [
        (2, "{tensor: 2}"),
        (2, "{expert: 2}"),
        (4, "{expert: 2}"),
        (4, "{expert: 2, tensor: 2}"),
    ]
    for number, (size, layout) in enumerate(layouts):
        options = "--model.lora={}", "--train.steps=3", f"--parallel={layout}"
        recipe = recipe_for(base, tmp_path / str(number), *options)
        ranks.run(size, train, recipe)
        for ours, theirs in zip(metrics_of(recipe.output), metrics_of(output), strict=True):
            for key in ("loss", "grad_norm"):
                assert ours[key] == pytest.approx(theirs[key], rel=1e-4), layout
        assert stored_in(recipe.output / "adapter").keys() == expected.keys()


@pytest.mark.parametrize("family", ["llama4_text", "mamba2"])
def test_the_default_fits_layers_that_pefts_does_not(ranks, tmp_path, family):
    model = tiny_model(family)
    base = saved(model, tmp_path / "base")
    output = assert_goes_in_and_comes_out(ranks, 1, model, base, tmp_path, "--model.lora={}")
    trained = AutoModelForCausalLM.from_pretrained(output / "model").state_dict()
    names = [
        name for name in trained if name.endswith(("_proj", "router.weight", "in_proj.weight"))
    ]
    assert names
    assert not any(torch.equal(trained[name], model.get_parameter(name)) for name in names)


def train_without_adapters_on_experts(recipe):
    def without_parameters(*arguments, resolve=lora_targets.resolve):
        return resolve(*arguments)._replace(parameters=[])

    with mock.patch.object(lora_targets, "resolve", without_parameters):
        train(recipe)


def test_a_run_keeps_the_adapters_that_it_began_with(ranks, tmp_path):
    # With this many layers peft shortens the targets to names that the experts have too.
    base = base_in(tmp_path, "deepseek_v3", num_hidden_layers=3)
    options = "--model.lora={}", "--train.steps=3"
    whole = recipe_for(base, tmp_path / "whole", *options)
    for recipe in (whole, recipe_for(base, tmp_path, "--model.lora={}")):
        ranks.run(1, train_without_adapters_on_experts, recipe)
    resumed = recipe_for(base, tmp_path, *options)
    ranks.run(1, train, resumed)
    assert losses_of(resumed) == losses_of(whole)
    merged = AutoModelForCausalLM.from_pretrained(resumed.output / "model")
    assert loss_of(opened_by_peft(base, resumed.output / "adapter")).expected == loss_of(merged)


def test_dropout_beside_adapters_on_experts(ranks, tmp_path):
    base = base_in(tmp_path, "olmoe")
    losses = []
    for rate in (0, 0.5):
        recipe = recipe_for(base, tmp_path / str(rate), f"--model.lora.dropout={rate}")
        ranks.run(1, train, recipe)
        losses.append(losses_of(recipe))
    assert losses[0][0] == losses[1][0]
    assert losses[0][1] != losses[1][1]
    merged = AutoModelForCausalLM.from_pretrained(recipe.output / "model")
    assert loss_of(opened_by_peft(base, recipe.output / "adapter")).expected == loss_of(merged)


@pytest.mark.parametrize(
    ("family", "targets", "message"),
    [
        ("llama", ["q_proj", "k_porj"], "has k_porj, .* did you mean k_proj"),
        ("llama", ["q_proj", "self_attn.vproj"], r"did you mean self_attn\.v_proj"),
        ("llama", ["q_proj", "w2"], "has w2, but"),
        ("olmoe", ["q_proj", "up_proj"], "gate_proj and up_proj in one weight; name both"),
    ],
)
def test_a_target_that_matches_nothing_is_refused(family, targets, message):
    with pytest.raises(InputError, match=message):
        lora.config_for(model_of(family), Lora(targets=targets))


def base_that_never_learnt_to_stop(folder, is_tied):
    grown = copy.deepcopy(tokenizer())
    grown.add_tokens(["<|spare|>", "<|end|>"], special_tokens=True)
    grown.chat_template = TEMPLATE
    model = model_of("llama", vocab_size=320, tie_word_embeddings=is_tied)
    for layer in (model.model.embed_tokens, model.lm_head):
        layer.weight.data[len(tokenizer()) :] = layer.weight.data.mean(0)
    model.model.norm.weight.data *= 4  # Or the frozen head could never be sure of a token.
    model.save_pretrained(folder)
    grown.save_pretrained(folder)
    return folder


CHAT = [{"role": "user", "content": "name"}, {"role": "assistant", "content": "class"}]


@pytest.mark.parametrize("is_tied", [True, False])
def test_lora_learns_an_end_token_that_the_base_never_did(ranks, tmp_path, is_tied):
    base = base_that_never_learnt_to_stop(tmp_path / "base", is_tied)
    options = "--model.lora={}", "--train.steps=25", "--optimizer.lr=0.005"
    recipe = recipe_for(base, tmp_path, *options, record={"messages": CHAT})
    ranks.run(2, train, recipe)

    exported = AutoTokenizer.from_pretrained(recipe.output / "adapter")
    prompt = exported.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_tensors="pt")
    end, start = exported.convert_tokens_to_ids("<|end|>"), prompt["input_ids"].shape[1]
    merged = AutoModelForCausalLM.from_pretrained(recipe.output / "model")
    assert merged.config.tie_word_embeddings == is_tied
    for model in (merged, opened_by_peft(base, recipe.output / "adapter")):
        answer = model.generate(**prompt, max_new_tokens=9, eos_token_id=end)[0, start:]
        assert exported.decode(answer) == "class<|end|>"
    before, after = (
        stored_in(one)["model.embed_tokens.weight"] for one in (base, recipe.output / "model")
    )
    assert (before != after).any(1).nonzero().flatten().tolist() == [end]


@pytest.mark.parametrize("layout", ["{tensor: 2}", "{pipeline: 2}", "{context: 2}"])
def test_token_rows_train_alike_on_any_layout(ranks, tmp_path, layout):
    base = base_that_never_learnt_to_stop(tmp_path / "base", is_tied=True)
    losses = []
    for size, parallel in [(1, "{}"), (2, layout)]:
        options = "--model.lora={}", "--train.steps=3", f"--parallel={parallel}"
        recipe = recipe_for(base, tmp_path / str(size), *options, record={"messages": CHAT})
        ranks.run(size, train, recipe)
        losses.append(losses_of(recipe))
    assert_close(*losses, rtol=1e-4, atol=0)
