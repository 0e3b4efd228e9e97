"""Pipelines together with the other kinds of parallelism, checkpoints and the trainer."""

import contextlib
import copy
import math
import signal

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import shardwise as sw
from families import model_of, tokens
from models import relative_error, whole
from pipelines import assert_own_gradients, labels_for, split_twin
from shardwise._cli import export_command
from shardwise._train.recipe_file import load_recipe
from test_composition import optimizer_for, parallelized, with_lora
from test_resume import train_until
from training import metrics_of, refusal, small_tokenizer, train


def check_training(family, name, sizes, features):
    mesh = sw.init_device_mesh("cpu", [*sizes.values()], mesh_dim_names=[*sizes])
    reference = model_of(family, num_hidden_layers=4)
    if "adapters" in features:
        reference = with_lora(reference)
    model, stages = split_twin(reference, mesh["pp"], name)
    if "experts" in features:
        sw.expert_parallel(model, mesh["dp"])
    parallelized(model, mesh, features)
    schedule = sw.pipeline.Schedule(stages, name, microbatches=3)
    place, shares = (mesh.get_local_rank("dp"), sizes["dp"]) if "dp" in sizes else (0, 1)

    start = copy.deepcopy(reference)
    optimizers = [optimizer_for(one, features) for one in (model, reference)]
    session = sw.offload.OffloadSession("32KiB") if "offload" in features else None
    for step in range(2):
        batch = tokens(samples=4 * shares, seed=step)
        labels = labels_for(batch)
        labels[2] = -100  # A microbatch of the first replica alone.
        expected = reference(input_ids=batch, labels=labels).loss
        expected.backward()
        with session or contextlib.nullcontext():
            mine = {"input_ids": batch, "labels": labels}
            loss = schedule.step(**{key: all.chunk(shares)[place] for key, all in mine.items()})
        assert relative_error(loss, expected) < 1e-5
        assert_own_gradients(model, reference)
        norms = [sw.clip_grad_norm_(one.parameters(), 0.1) for one in (model, reference)]
        assert relative_error(*norms) < 1e-5
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert session is None or session.stats()["offloaded_bytes"] > 0
    names = list(dict(model.named_parameters()))
    ours, theirs, before = (
        torch.cat([whole(one.get_parameter(name).detach()).flatten() for name in names])
        for one in (model, reference, start)
    )
    assert relative_error(ours - before, theirs - before) < 2e-3


@pytest.mark.parametrize(
    ("family", "name", "sizes", "features"),
    [
        ("llama", "1f1b", {"pp": 2, "dp": 2}, ""),
        ("llama", "zbv", {"pp": 2, "dp": 2}, "muon recompute"),
        ("gpt2", "zbv", {"dp": 2, "pp": 2}, "gathered stock"),
        ("gpt2", "interleaved", {"pp": 2, "dp": 2}, "gathered muon"),
        ("llama", "zbv", {"pp": 2, "dp": 2}, "reentrant"),
        ("llama", "zbv", {"pp": 2, "dp": 1}, "offload"),
        ("llama", "zbv", {"pp": 2}, "adapters muon"),
        ("llama", "gpipe", {"pp": 2, "tp": 2}, "sequence adapters"),
        ("gpt2", "1f1b", {"pp": 2, "tp": 3}, "muon"),
        ("qwen3", "zbv", {"pp": 2, "tp": 2}, "recompute"),
        ("llama", "zbv", {"pp": 2, "cp": 2}, "ring"),
        ("qwen3_moe", "1f1b", {"pp": 2, "dp": 2}, "experts muon"),
        ("deepseek_v3", "zbv", {"pp": 2, "dp": 2}, "experts recompute"),
        ("llama", "interleaved", {"pp": 2, "dp": 2, "tp": 2}, "sequence"),
    ],
    ids=str,
)
def test_combinations(ranks, family, name, sizes, features):
    ranks.run(math.prod(sizes.values()), check_training, family, name, sizes, set(features.split()))


def test_on_gloo(ranks):
    ranks.run(4, check_training, "llama", "zbv", {"pp": 2, "dp": 2}, set(), backend="gloo")


def check_precision(policy):
    reference = model_of("llama", num_hidden_layers=4)
    model, stages = split_twin(reference, None, "zbv")
    alone = sw.init_device_mesh("cpu", (2, 1), mesh_dim_names=("pp", "dp"))["dp"]
    for one in (model, reference) if policy else ():
        for module in [*one.model.layers, one]:
            sw.fully_shard(module, mesh=alone, mp_policy=policy)
    batch = tokens(samples=2)
    with torch.autocast("cpu", enabled=policy is None):
        loss = sw.pipeline.Schedule(stages, "zbv", 2).step(batch, labels=batch)
        expected = sum(reference(row, labels=row).loss for row in batch.chunk(2)) / 2
    expected.backward()
    assert relative_error(loss, expected) < 1e-6
    for name, weight in model.named_parameters():
        assert relative_error(weight.grad, whole(reference.get_parameter(name).grad)) < 1e-2


@pytest.mark.parametrize(
    "policy", [None, sw.MixedPrecisionPolicy(torch.bfloat16, cast_forward_inputs=False)]
)
def test_bfloat16(ranks, policy):
    ranks.run(2, check_precision, policy)


def step_from_checkpoint(folder, name, family):
    """With no `name`, in one process."""
    model = model_of(family, num_hidden_layers=4)
    stages = name and sw.pipeline.split(model, None, name)
    optimizer = optimizer_for(model, {"muon"})
    step = sw.checkpoint.load(folder, model, optimizer) + 1 if folder.exists() else 0
    batch = tokens(samples=4, seed=step)
    if name:
        sw.pipeline.Schedule(stages, name, 4).step(batch, labels=batch)
    else:
        model(batch, labels=batch).loss.backward()
    optimizer.step()
    sw.checkpoint.save(folder, model, optimizer, extra=step)
    dist.barrier()


@pytest.mark.parametrize("family", ["llama", "olmo"])  # OLMo's middle stages have only matrices.
def test_a_checkpoint_loads_onto_any_number_of_stages_and_exports(ranks, tmp_path, family):
    for size, name in [(2, "1f1b"), (3, "gpipe"), (1, None), (2, "zbv"), (4, "1f1b")]:
        ranks.run(size, step_from_checkpoint, tmp_path / "moved", name, family)
        ranks.run(1, step_from_checkpoint, tmp_path / "whole", None, family)
    for name in ("moved", "whole"):
        export_command.run(tmp_path / name, tmp_path / f"{name}-model", None, None)
    ours, theirs = (
        AutoModelForCausalLM.from_pretrained(tmp_path / f"{name}-model")
        for name in ("moved", "whole")
    )
    assert ours.config.tie_word_embeddings == theirs.config.tie_word_embeddings
    assert_close(ours.state_dict(), theirs.state_dict())


def test_a_recipe_resumes_under_any_schedule(ranks, recipe_path, tmp_path):
    for part in (model_of("llama", num_hidden_layers=4, vocab_size=303), small_tokenizer()):
        part.save_pretrained(tmp_path / "llama")

    def recipe(name, layout="{}", *more):
        options = [f"--model.name={tmp_path / 'llama'}", f"--output={tmp_path / name}"]
        return load_recipe(recipe_path, [*options, f"--parallel={layout}", *more])

    ranks.run(1, train, recipe("whole"))
    ranks.run(4, train_until, recipe("moved", "{pipeline: 2, schedule: zbv}"), 1, signal.SIGTERM)
    ranks.run(4, train_until, recipe("moved", "{pipeline: 4}"), 1, signal.SIGTERM)
    ranks.run(4, train, recipe("moved", "{pipeline: 2, schedule: interleaved, tensor: 2}"))
    for key in ("loss", "grad_norm", "eval_loss"):
        ours, theirs = (
            [m.get(key, 0) for m in metrics_of(tmp_path / n)] for n in ("moved", "whole")
        )
        assert ours == pytest.approx(theirs, rel=1e-5)

    [message, *_] = ranks.run(3, refusal, recipe("no", "{pipeline: 3, schedule: zbv}"))
    assert "6 stages on 3 rank(s) are more than the model's 4 layer(s); use at most 2" in message
    [message, *_] = ranks.run(4, refusal, recipe("no", "{pipeline: 4}", "--train.micro_batch=3"))
    assert "has 3; raise train.global_batch to 12, lower train.micro_batch to 2, or" in message


def check_miscounted_replicas():
    def shifted_loss(logits, labels):
        return torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])

    mesh = sw.init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    model, stages = split_twin(model_of("llama"), mesh["pp"], "1f1b")
    sw.fully_shard(model, mesh=mesh["dp"])
    batch = tokens(length=5 + 5 * mesh.get_local_rank("dp"))
    with pytest.raises((ValueError, sw.RankFailedError), match="pass a count_fn"):
        sw.pipeline.Schedule(stages, "1f1b", 2, shifted_loss).step(batch, target=batch)


def test_a_loss_that_would_weigh_replicas_wrongly_is_refused(ranks):
    ranks.run(4, check_miscounted_replicas)
