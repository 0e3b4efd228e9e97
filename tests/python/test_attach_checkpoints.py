"""Saving, resuming and refusing, under `sw.attach`."""

import functools
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

import shardwise as sw
import trainer_scripts as scripts
from shardwise._compat import TRAINER_LOOP, CheckpointAwareTrainer
from trainer_scripts import assert_same_weights, launched, run, trainer_for

SAVING = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 2}
EXPERTS = functools.partial(scripts.causal, family="mixtral")
LORA = functools.partial(scripts.sft, lora=True)


def p_tuning(arguments):
    config = peft.PromptEncoderConfig(task_type="SEQ_CLS", num_virtual_tokens=3)
    return scripts.classifier(arguments, peft.get_peft_model(scripts.bert(), config))


def checkpoints_in(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


@pytest.mark.parametrize(
    ("script", "before", "after"),
    [
        (scripts.classifier, (2, {}), (4, {"tensor": 2})),
        (scripts.translation, (4, {}), (1, {})),
        (scripts.dpo, (2, {}), (1, None)),
        (scripts.sft, (1, None), (2, {})),
        (LORA, (2, {}), (4, {})),
        (scripts.prompted, (2, {}), (2, {})),
        (scripts.prompted, (1, None), (2, {})),
        (scripts.with_prefix, (2, {}), (1, {})),
        (p_tuning, (1, {}), (2, {})),
        (EXPERTS, (2, {"expert": 2}), (2, {})),
    ],
    ids=[
        "bert",
        "t5",
        "to stock",
        "from stock",
        "lora",
        "prompt",
        "prompt from stock",
        "prefix",
        "p-tuning",
        "experts",
    ],
)
def test_a_run_resumes_on_other_ranks(ranks, tmp_path, script, before, after):
    run(script, tmp_path / "stock")
    ranks.run(before[0], run, script, tmp_path / "first", before[1], SAVING)
    assert checkpoints_in(tmp_path / "first") == ["checkpoint-4", "checkpoint-6"]
    start = str(tmp_path / "first" / "checkpoint-4")
    ranks.run(after[0], run, script, tmp_path / "second", after[1], {}, start)
    assert_same_weights(tmp_path / "second", tmp_path / "stock")


def with_injected_adapter(script, arguments):
    trainer = script(arguments)
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["q_proj"]), trainer.model)
    trainer.model.requires_grad_()
    return trainer


def with_added_adapter(arguments):
    trainer = scripts.causal(arguments)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"])
    trainer.model.add_adapter(config, "named")
    return trainer


@pytest.mark.parametrize(
    ("size", "script"),
    [
        (1, functools.partial(with_injected_adapter, scripts.some_pictures)),
        (2, functools.partial(with_injected_adapter, EXPERTS)),
        (2, with_added_adapter),
    ],
    ids=["stored under other names", "experts", "add_adapter"],
)
def test_adapters_without_a_wrapper_resume(ranks, tmp_path, size, script):
    run(script, tmp_path / "stock", None, SAVING)
    start = str(tmp_path / "stock" / "checkpoint-4")
    ranks.run(size, run, script, tmp_path / "ours", {}, {}, start)
    assert_same_weights(tmp_path / "ours", tmp_path / "stock")


def with_dropout(arguments):
    return scripts.classifier(arguments, scripts.bert(hidden_dropout_prob=0.3))


def killed_in_save(folder, step):
    save = torch.save

    def dying(state, path):
        if Path(path).parts[-2:] == (f"checkpoint-{step}", "scheduler.pt"):
            os._exit(1)
        save(state, path)

    with mock.patch.object(torch, "save", dying), pytest.raises(sw.RankFailedError):
        run(with_dropout, folder, {}, SAVING)


@pytest.mark.parametrize("step", [2, 6])
def test_a_run_that_is_killed_within_a_save_resumes_with_the_same_bits(ranks, tmp_path, step):
    ranks.run(2, run, with_dropout, tmp_path / "unbroken", {}, SAVING)
    ranks.run(2, killed_in_save, tmp_path / "killed", step, victim=0)
    assert not (tmp_path / "killed" / f"checkpoint-{step}" / "trainer_state.json").exists()
    ranks.run(2, run, with_dropout, tmp_path / "killed", {}, SAVING, True)
    assert_same_weights(tmp_path / "killed", tmp_path / "unbroken", tolerance=0)


@pytest.mark.parametrize(
    "script", [scripts.classifier, LORA, p_tuning], ids=["classifier", "lora", "p-tuning"]
)
def test_the_best_model_is_kept_and_loaded_at_the_end(ranks, tmp_path, script):
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2}
    best |= {"metric_for_best_model": "epoch", "greater_is_better": False, "save_total_limit": 1}
    ranks.run(2, run, functools.partial(best_is_first, script), tmp_path, {}, SAVING | best)
    assert checkpoints_in(tmp_path) == ["checkpoint-2"]
    assert_same_weights(tmp_path, tmp_path / "checkpoint-2", tolerance=0)


class EpochAsMetric(transformers.TrainerCallback):
    def on_evaluate(self, args, state, control, metrics, **_):
        metrics["eval_epoch"] = state.epoch


def best_is_first(script, arguments):
    trainer = script(arguments)
    trainer.add_callback(EpochAsMetric)
    return trainer


def failures_of_saving(folder):
    with launched():
        trainer = trainer_for(scripts.causal, folder, {})
        (folder / "file").touch()
        with pytest.raises(sw.CheckpointError, match=r"rank 0 cannot save to .*file/model"):
            trainer.save_model(str(folder / "file" / "model"))
        trainer.save_model()
        # A script for DDP may save on the first rank alone, while the others wait.
        call = trainer.save_model if dist.get_rank() == 0 else trainer.accelerator.wait_for_everyone
        with pytest.raises(sw.CollectiveMismatchError, match="which every rank must call"):
            call()


def test_a_save_that_cannot_work_fails_on_every_rank(ranks, tmp_path):
    ranks.run(2, failures_of_saving, tmp_path, backend="gloo")
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path).config.model_type == "llama"


class OwnLoop(transformers.Trainer):
    def train(self):
        return self.model.train()


class OwnLogging(transformers.Trainer):
    def train(self, *args, **kwargs):
        return super().train(*args, **kwargs)


def untried(arguments):
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    return ORPOTrainer(
        scripts.language_model(),
        ORPOConfig(**arguments),
        processing_class=scripts.tokenizer(),
        **scripts.data(scripts.preference, scripts.Dataset.from_list),
    )


def check_refusals(folder):
    def refused(message, script=scripts.classifier, arguments=None, kind=sw.InputError, **keywords):
        trainer = trainer_for(script, folder)
        vars(trainer.args).update(arguments or {})
        with pytest.raises(kind, match=message):
            sw.attach(trainer, **keywords)
        assert not sw.describe(trainer.model).changes
        assert not isinstance(trainer, CheckpointAwareTrainer)

    with launched():
        refused("argument deepspeed shards", arguments={"deepspeed": "zero3.json"})
        refused("argument fsdp shards", arguments={"fsdp": True})
        refused("auto_find_batch_size", arguments={"auto_find_batch_size": True})
        galore = transformers.training_args.OptimizerNames.GALORE_ADAMW
        refused("optim='galore_adamw'", arguments={"optim": galore})
        refused(
            "OwnLoop replaces Trainer.train", functools.partial(scripts.classifier, kind=OwnLoop)
        )
        refused("ORPOTrainer has not been tried", untried)
        refused("enable_jit_checkpoint", arguments={"enable_jit_checkpoint": True})
        refused("gather_object would take", arguments={"eval_use_gather_object": True}, tensor=2)
        refused("pipeline=2", pipeline=2)
        refused(r"number of ranks \(2\)", tensor=3)
        refused("has no experts", expert=2)
        refused("cannot recompute", scripts.own_model, recompute=True)
        refused("activation_budget='much'. 'much' is not a size", activation_budget="much")
        refused("no keyword 'tensors'; did you mean 'tensor'", kind=TypeError, tensors=2)
        with pytest.raises(TypeError, match="got a BertForSequenceClassification"):
            sw.attach(scripts.bert())

        trainer = trainer_for(functools.partial(scripts.classifier, kind=OwnLogging), folder, {})
        sharded = trainer_for(scripts.classifier, folder)
        sw.fully_shard(sharded.model)
        with pytest.raises(sw.InputError, match="sharded already"):
            sw.attach(sharded)
        with pytest.raises(sw.InputError, match="hyperparameter_search"):
            trainer.hyperparameter_search()
        with pytest.raises(ValueError, match="budget"):
            trainer_for(scripts.causal, folder, {"activation_budget": 64}).train()
        assert type(trainer_for(scripts.classifier, folder)) is transformers.Trainer


def test_what_cannot_work_is_refused_by_name_and_changes_nothing(ranks, tmp_path):
    ranks.run(2, check_refusals, tmp_path)


def test_the_private_methods_that_are_overridden_exist():
    overridden = {name for name in vars(CheckpointAwareTrainer) if not name.startswith("__")}
    assert len(overridden) > 5
    assert overridden | TRAINER_LOOP <= vars(transformers.Trainer).keys()


SCRIPT = """
import sys, torch, shardwise as sw, trainer_scripts as scripts

torch.manual_seed(0)
trainer = scripts.classifier(scripts.arguments_for(sys.argv[1], data_ranks=2, use_cpu=False))
sw.attach(trainer)
trainer.train()
trainer.save_model()
assert (trainer.args.world_size, torch.distributed.get_backend()) == (2, "shardwise")
"""


def test_accelerate_launches_a_script_that_does_not_ask_for_cpus(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu"]
    options = ["--num_processes=2", "--main_process_port=0"]
    done = subprocess.run(
        [*launch, *options, tmp_path / "script.py", tmp_path / "ours"],
        capture_output=True,
        text=True,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert done.returncode == 0, done.stderr
    run(scripts.classifier, tmp_path / "stock")
    assert_same_weights(tmp_path / "ours", tmp_path / "stock")
