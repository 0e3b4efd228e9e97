import copy
import io
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

import shardwise as sw
from models import Stack, language_model


def chained(model):
    matrices = [p for p in model.parameters() if p.ndim == 2]
    vectors = [p for p in model.parameters() if p.ndim == 1]
    groups = [{"params": matrices[:2], "lr": 0.05}, {"params": matrices[2:]}]
    return sw.optim.Chained([sw.optim.Muon(groups, 0.02), sw.optim.AdamW(vectors, 0.01)])


def backward(model, step):
    dtype = next(model.parameters()).dtype
    loss = model(torch.randn(4, 5, generator=torch.manual_seed(step)).to(dtype)).square().mean()
    loss.backward()
    return loss


def test_a_step_is_each_optimizers_own_with_one_closure_and_hooks():
    model = Stack()
    twin = copy.deepcopy(model)
    optimizer, calls = chained(model), []
    assert isinstance(optimizer, torch.optim.Optimizer)
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    with torch.no_grad():
        loss = optimizer.step(lambda: calls.append("closure") or backward(model, 0))
    assert calls == ["before", "closure", "after"]
    assert loss == backward(twin, 0)
    for one in chained(twin).optimizers:
        one.step()
    assert_close(model.state_dict(), twin.state_dict(), atol=0, rtol=0)
    assert set(optimizer.state) == set(model.parameters())
    assert optimizer.state[model.stem.bias] is optimizer.optimizers[1].state[model.stem.bias]
    optimizer.zero_grad()
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "schedule_for",
    [
        lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.5),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, [0.1, 0.2, 0.3], total_steps=10),
        lambda optimizer: transformers.get_cosine_schedule_with_warmup(optimizer, 2, 10),
    ],
    ids=["exponential", "one cycle", "transformers"],
)
def test_a_scheduled_run_resumes_bit_for_bit(schedule_for, dtype):
    def start():
        torch.manual_seed(0)
        model = Stack().to(dtype)
        optimizer = chained(model)
        return model, optimizer, schedule_for(optimizer)

    def train(model, optimizer, schedule, steps):
        for step in steps:
            backward(model, step)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()

    first, second = start(), start()
    assert first[1].state_dict()["state"] == {}
    train(*first, range(3))
    file = io.BytesIO()
    torch.save([part.state_dict() for part in first], file)
    file.seek(0)
    for part, saved in zip(second, torch.load(file), strict=True):
        part.load_state_dict(saved)
    for run in (first, second):
        train(*run, range(3, 6))
    assert_close(second[0].state_dict(), first[0].state_dict(), atol=0, rtol=0)
    assert_close(second[1].state_dict()["state"], first[1].state_dict()["state"], atol=0, rtol=0)
    rates = [group["lr"] for one in second[1].optimizers for group in one.param_groups]
    assert rates == second[2].get_last_lr() != [0.05, 0.02, 0.01]


def test_groups_copies_and_state_dict_hooks():
    model = Stack()
    optimizer, calls = chained(model), []
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(3))], "lr": 7})
    assert [group["lr"] for group in optimizer.param_groups] == [0.05, 0.02, 0.01, 7]
    with pytest.raises(ValueError, match="updated twice"):
        optimizer.add_param_group({"params": [model.stem.weight]})
    with pytest.raises(ValueError, match="updated twice"):
        sw.optim.Chained([optimizer, torch.optim.SGD([model.stem.bias])])
    with pytest.raises(ValueError, match=r"groups of \[2, 6, 14\] parameters"):
        optimizer.load_state_dict(chained(model).state_dict())

    backward(model, 0)
    optimizer.step()
    for twin in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        assert_close(twin.state_dict()["state"], optimizer.state_dict()["state"])
        twin.step()

    optimizer.register_state_dict_post_hook(lambda _, saved: {"inner": saved})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["inner"])
    optimizer.register_load_state_dict_post_hook(calls.append)
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == [optimizer]


def muons_names(model, **options):
    optimizer = sw.optim.muon_with_adamw(model, **options)
    taken = [p for group in optimizer.param_groups for p in group["params"]]
    assert sorted(map(id, taken)) == sorted(id(p) for p in model.parameters() if p.requires_grad)
    muons = [one for one in optimizer.optimizers if isinstance(one, sw.optim.Muon)]
    return {name for one in muons for group in one.param_groups for name in group["param_names"]}


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3", "qwen3_moe"])
def test_a_language_models_hidden_matrices_are_those_of_its_blocks(family):
    for model in (language_model(family), language_model(family).base_model):
        in_blocks = {
            n for n, p in model.named_parameters() if p.ndim > 1 and (".0." in n or ".1." in n)
        }
        assert muons_names(model) == in_blocks


def test_the_roles_in_other_models():
    layers = [
        nn.Conv1d(2, 4, 3),
        nn.LayerNorm((4, 5)),
        nn.Linear(5, 5),
        nn.Linear(5, 5),
        nn.Linear(5, 2),
    ]
    model = nn.Sequential(*layers)
    model.pos_embed = nn.Parameter(torch.zeros(1, 4, 5))
    model[2].expert_bias = nn.Parameter(torch.zeros(4, 5))
    model[3].weight.requires_grad_(False)
    assert muons_names(model) == {"0.weight", "2.weight"}
    assert muons_names(model, exclude=["0.*"]) == {"2.weight"}
    assert [g.get("flatten") for g in sw.optim.muon_with_adamw(model).param_groups] == [
        True,
        None,
        None,
    ]
    assert muons_names(nn.LayerNorm(3)) == set()
    assert muons_names(nn.Linear(3, 3, bias=False)) == {"weight"}


def test_heads_and_embeddings_are_found_wherever_they_are():
    wrapper = nn.ModuleDict({"lm": language_model("qwen3"), "v_head": nn.Linear(30, 2)})
    assert all(".layers." in name for name in muons_names(wrapper))
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
    vision = transformers.DeiTForImageClassificationWithTeacher(transformers.DeiTConfig(**sizes))
    assert muons_names(vision) == {
        n for n, p in vision.named_parameters() if ".0." in n and p.ndim > 1
    }

    def linear():
        return nn.Linear(4, 4)

    grouped = nn.Sequential(
        nn.Sequential(linear(), linear()), nn.Sequential(nn.Dropout(), linear())
    )
    assert muons_names(grouped) == {"0.0.weight", "0.1.weight"}
    assert muons_names(nn.ModuleDict({"fc": linear(), "out": linear()})) == {"fc.weight"}
    normed = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 3)), linear())
    assert sw.optim.muon_with_adamw(normed).param_groups[0]["flatten"]


def test_it_stands_in_for_a_single_optimizer():
    model = Stack()
    optimizer = sw.optim.muon_with_adamw(model)
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(3))]})
    lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10, max_momentum=0.7, base_momentum=0.6)
    backward(model, 0)
    optimizer.step()
    assert optimizer.param_groups[0]["momentum"] == optimizer.param_groups[1]["betas"][0] == 0.7
    optimizer.state = {}
    assert not any(one.state for one in optimizer.optimizers)
    muon, adamw = (create([model.stem.weight]) for create in (sw.optim.Muon, sw.optim.AdamW))
    with pytest.raises(ValueError, match="not a state dict of Muon"):
        muon.load_state_dict(adamw.state_dict())


def test_arguments_reach_their_optimizers_and_the_split_is_printed(capsys):
    model = language_model("gpt2")
    optimizer = sw.optim.muon_with_adamw(
        model, 0.02, momentum=0.5, adamw={"lr": 3e-4}, split={"*.c_attn.weight": 3}, verbose=True
    )
    fused, hidden, rest = optimizer.param_groups
    assert (fused["split"], fused["split_dim"], len(fused["params"])) == (3, 1, 2)
    assert (hidden["lr"], hidden["momentum"], rest["lr"]) == (0.02, 0.5, 3e-4)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "Muon transformer.h.*.attn.c_attn.weight 2 of (30, 90) hidden matrix" in lines
    assert "AdamW transformer.wte.weight 1 of (97, 30) embedding" in lines

    with pytest.raises(TypeError, match="momentun"):
        sw.optim.muon_with_adamw(model, momentun=0.9)
    with pytest.raises(TypeError, match="momentum"):
        sw.optim.muon_with_adamw(model, adamw={"momentum": 0.9})
    with pytest.raises(ValueError, match="matches none"):
        sw.optim.muon_with_adamw(model, split={"qkv": 3})
    with pytest.raises(TypeError, match="the model itself"):
        sw.optim.muon_with_adamw(model.parameters())
