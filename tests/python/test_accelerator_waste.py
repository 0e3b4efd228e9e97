"""What a step on an accelerator must not do: wait for it, copy in vain, or write a mask out."""

import contextlib
import re
from unittest import mock

import pytest
import torch
from torch import nn
from transformers import AutoTokenizer

import shardwise as sw
from devices import device_mesh, own_device
from families import model_of
from models import Stack, sharded_twin
from shardwise._train import run
from shardwise._train.loop import Loop
from shardwise._train.recipe_file import load_recipe
from shardwise._train.trainer import Trainer
from shardwise._train.utilization import Utilization
from test_on_accelerator import training_error
from training import metrics_of, train

STEP = "a whole step"


def events_in(profile, name=STEP):
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    span = next(event.time_range for event in events if event.name == name)
    return [event for event in events if span.start <= event.time_range.start <= span.end]


def cause_of(event):
    return [] if event is None else [*cause_of(event.cpu_parent), event.name]


def profile_of_the_fourth_step(recipe):
    """It lasts until the fifth begins, and so has all that the loop does between two steps."""
    profile, step = torch.profiler.profile(), Loop._step
    with contextlib.ExitStack() as during:

        def profiled(loop, position):
            if position.progress.step == 3:
                during.enter_context(profile)
                during.enter_context(torch.profiler.record_function(STEP))
            if position.progress.step == 4:
                during.close()
            return step(loop, position)

        with (
            mock.patch.object(Loop, "_step", profiled),
            mock.patch.object(Utilization, "is_due", return_value=False),
        ):
            run.train(recipe, own_device())
    events = events_in(profile)
    waits = [
        cause_of(event) for event in events if re.search("^(sim|cuda).*Synchronize", event.name)
    ]
    return waits, {event.name for event in events}


@pytest.fixture(scope="module")
def recipe_with(recipe_path, tmp_path_factory):
    """The models are stored in bf16, and have heads that flash attention takes."""
    models = tmp_path_factory.mktemp("models")
    for family in ("llama", "mistral", "qwen3_moe"):
        model_of(family, vocab_size=303).bfloat16().save_pretrained(models / family)
        AutoTokenizer.from_pretrained(recipe_path.parent / "llama").save_pretrained(models / family)

    def recipe(family, *settings):
        usual = ["model.dtype=bf16", "train.steps=5", "train.eval_every=5", "train.global_batch=8"]
        places = f"model.name={models / family}", f"output={tmp_path_factory.mktemp('run')}"
        return load_recipe(recipe_path, [f"--{one}" for one in (*usual, *places, *settings)])

    return recipe


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", ""),
        ("mistral", "memory.recompute=true parallel.replicate={ranks}"),
        ("llama", "model.lora.rank=2 model.quantize=nf4"),
        ("llama", "model.compile=false optimizer.name=muon"),
        ("llama", "parallel.tensor={ranks} parallel.sequence=true"),
        ("llama", "parallel.context={ranks}"),
        ("llama", "parallel.pipeline={ranks} model.compile=false"),
    ],
)
def test_a_dense_step_waits_once_and_takes_flash_attention(
    on_device, device_ranks, ranks, recipe_with, family, settings
):
    settings = settings.format(ranks=device_ranks).split()
    recipe = recipe_with(family, *settings)
    for waits, names in on_device(profile_of_the_fourth_step, recipe):
        assert len(waits) == 1, waits
        assert {"aten::_flash_attention_forward", "aten::_flash_attention_backward"} <= names
        assert not any("scaled_dot_product" in name for name in names)

    shared = [one for one in settings if not one.startswith("parallel")]
    on_cpu = recipe_with(family, *shared, "model.dtype=float32")
    ranks.run(1, train, on_cpu)
    for ours, expected in zip(*(metrics_of(one.output) for one in (recipe, on_cpu)), strict=True):
        assert ours["loss"] == pytest.approx(expected["loss"], rel=2e-3)
        assert ours["grad_norm"] == pytest.approx(expected["grad_norm"], rel=3e-2)


@pytest.mark.parametrize("is_spread", [False, True], ids=["sharded", "spread"])
def test_each_layer_of_experts_adds_at_most_one_wait(
    on_device, device_ranks, recipe_with, is_spread
):
    settings = [f"parallel.expert={device_ranks}"] * is_spread
    recipe = recipe_with("qwen3_moe", "train.micro_batch=8", "train.balancing_loss=0.1", *settings)
    for waits, _ in on_device(profile_of_the_fourth_step, recipe):
        assert len(waits) <= 1 + 2, waits


def dtypes_on_the_device(recipe):
    found, step = {}, Trainer.step

    def noting(trainer, *arguments):
        found.update({one.requires_grad: one.dtype for one in trainer.model.parameters()})
        return step(trainer, *arguments)

    with mock.patch.object(Trainer, "step", noting):
        run.train(recipe, own_device())
    return found


def test_frozen_weights_stay_in_their_stored_dtype(on_device, recipe_with):
    recipe = recipe_with("llama", "model.lora.rank=2", "model.compile=false", "train.steps=1")
    assert on_device(dtypes_on_the_device, recipe)[0] == {
        True: torch.float32,
        False: torch.bfloat16,
    }


def check_one_rank():
    mesh = device_mesh((-1, 1), ("others", "own"))["own"]
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(3)))
    addresses = {}
    for layer in model:
        sw.fully_shard(layer, mesh=mesh)
        layer.register_forward_pre_hook(
            lambda one, _: addresses.update({one: one.weight.data_ptr()})
        )
    sw.fully_shard(model, mesh=mesh)
    x = torch.ones(2, 16, device=own_device())
    for _ in range(3):
        model.zero_grad()
        with torch.profiler.profile() as profile:
            model(x).sum().backward()
    assert all(addresses[layer] == layer.weight.to_local().data_ptr() for layer in model)
    assert not any("c10d" in event.name for event in profile.events())
    # The simulated device's kernels make copies within each op, which do not count.
    copies = (cause_of(event) for event in profile.events() if event.name == "aten::copy_")
    causes = {next(name for name in names if name.startswith("aten::")) for names in copies}
    assert causes.isdisjoint(f"aten::{op}" for op in ("to", "copy_", "clone", "contiguous")), causes


def test_one_device_gathers_and_copies_nothing(on_device):
    on_device(check_one_rank)


def misalignments():
    policy = sw.MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)
    model = sharded_twin(Stack().bfloat16(), mesh=device_mesh(), mp_policy=policy)
    with torch.profiler.profile(record_shapes=True) as profile:
        model(torch.ones(2, 5, device=own_device())).sum().backward()
    scatters = (one for one in profile.events() if re.match("c10d::.*reduce_scatter", one.name))
    sizes = [2 * event.input_shapes[0][0] for event in scatters]
    assert len(sizes) == 4
    return {n % 16 for n in [*sizes, *(p.grad.to_local().data_ptr() for p in model.parameters())]}


@pytest.mark.usefixtures("needs_two_ranks")
def test_each_ranks_share_and_each_gradient_in_it_is_aligned(on_device):
    assert on_device(misalignments) == [{0}, {0}]


def order_in_backward(shape):
    """With "s" for a reduce-scatter, "a" for an all-reduce, and "B" for a block's backward."""
    model = sharded_twin(Stack(), mesh=device_mesh(shape))
    for _ in range(3):
        loss = model(torch.ones(2, 5, device=own_device())).sum()
        torch.sim.count_waits()
        with torch.profiler.profile() as profile, torch.profiler.record_function(STEP):
            loss.backward()
    marks = {"^c10d::.*reduce_scatter": "s", "^c10d::allreduce": "a", "^TanhBackward0$": "B"}
    names = [event.name for event in events_in(profile)]
    order = "".join(m for name in names for key, m in marks.items() if re.search(key, name))
    return order, torch.sim.count_waits().get("side<-collectives", 0)


def test_the_all_reduce_among_replicas_runs_beside_the_next_blocks_backward(on_simulated):
    # A side stream waits for each reduce-scatter, so that the computation need not.
    assert on_simulated(order_in_backward, (2, 2), ranks=4) == [("BsaBsaBsasa", 4)] * 4
    assert max(on_simulated(training_error, {}, "adamw", (2, 2), 2, ranks=4)) < 1e-3
