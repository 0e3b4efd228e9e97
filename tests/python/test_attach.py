"""`sw.attach` on several ranks, against the stock script in one process."""

import functools
import random

import pytest
import torch
import torch.distributed as dist
import transformers
from datasets import Dataset

import shardwise as sw
import trainer_scripts as scripts
from operators import ATTENTION, LOSS, RMS, Calls
from trainer_scripts import assert_same_logs, assert_same_weights, launched, run, trainer_for

partial = functools.partial


def assert_as_stock(ranks, size, script, folder, keywords, tolerance=1e-4, **changes):
    expected = run(script, folder / "stock", None, changes)
    for logs in ranks.run(size, run, script, folder / "ours", keywords, changes, backend="gloo"):
        assert_same_logs(logs, expected)
    assert_same_weights(folder / "ours", folder / "stock", tolerance)


SCRIPTS = {
    "classifier": scripts.classifier,
    "translation": scripts.translation,
    "causal": scripts.causal,
    "vision": scripts.vision,
    "speech": scripts.speech,
    "some pictures": scripts.some_pictures,
    "prompt tuning": scripts.prompted,
    "injected adapters": scripts.injected,
    "own model": scripts.own_model,
    "sft": scripts.sft,
    "sft with lora": partial(scripts.sft, lora=True),
    "dpo": scripts.dpo,
    "dpo with lora": partial(scripts.dpo, lora=True),
    "kto": scripts.kto,
    "reward": scripts.reward,
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_two_ranks_log_and_save_what_one_process_does(ranks, tmp_path, name):
    assert_as_stock(ranks, 2, SCRIPTS[name], tmp_path, {})


@pytest.mark.parametrize(
    ("size", "script", "keywords"),
    [
        (1, scripts.sft, {}),
        (4, scripts.dpo, {}),
        (2, scripts.classifier, {"tensor": 2}),
        (2, scripts.translation, {"tensor": 2}),
        (2, scripts.causal, {"tensor": 2, "sequence": True}),
        (2, scripts.with_prefix, {"tensor": 2}),
        (4, scripts.dpo, {"tensor": 2}),
        (2, scripts.classifier, {"replicate": 2, "recompute": True}),
        (4, scripts.sft, {"replicate": 2, "fuse": False}),
        (2, scripts.translation, {"pooled": False}),
        (2, partial(scripts.causal, family="mixtral"), {"expert": 2}),
        (2, scripts.causal, {"activation_budget": "96KiB"}),
    ],
    ids=lambda value: getattr(value, "__name__", None) or str(value)[:40],
)
def test_layouts(ranks, tmp_path, size, script, keywords):
    assert_as_stock(ranks, size, script, tmp_path, keywords)


def with_batches(script, count, arguments):
    """Each step has six batches, and an epoch's last step has the rest."""
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    trainer = script(arguments | {"gradient_accumulation_steps": 6 // ranks})
    trainer.train_dataset = trainer.train_dataset.select([*range(17), 0, 1, 2, 3][: 2 * count - 1])
    return trainer


@pytest.mark.parametrize(("size", "script", "count"), [(2, scripts.sft, 9), (3, scripts.dpo, 11)])
def test_a_last_step_of_several_rounds(ranks, tmp_path, size, script, count):
    script = partial(with_batches, script, count)
    assert_as_stock(ranks, size, script, tmp_path, {}, include_num_input_tokens_seen="all")


def with_equal_rows(count, arguments):
    trainer = scripts.causal(arguments)
    trainer.train_dataset = scripts.records(lambda: {"input_ids": scripts.ids(9)}, count)
    return trainer


@pytest.mark.parametrize("count", [2, 6])
def test_ranks_that_count_only_their_own_tokens(ranks, tmp_path, count):
    """With rows of one length, the mean of two ranks' means is that of the step."""
    script = partial(with_equal_rows, count)
    assert_as_stock(ranks, 2, script, tmp_path, {}, average_tokens_across_devices=False)


def with_gradient_hooks(family, arguments):
    """They keep some elements of each weight fixed, as when only new tokens are trained."""

    def freeze_first_row(gradient):
        gradient = gradient.clone()
        gradient[:1] = 0
        return gradient

    def drop_gradient(weight):
        weight.grad.zero_()

    trainer = scripts.causal(arguments, family)
    for weight in trainer.model.parameters():
        weight.register_hook((torch.arange(weight.numel()).view_as(weight) % 3 > 0).mul)
        weight.register_hook(freeze_first_row)
    trainer.model.model.norm.weight.register_post_accumulate_grad_hook(drop_gradient)
    return trainer


@pytest.mark.parametrize(
    ("family", "keywords"),
    [("llama", {}), ("llama", {"tensor": 2, "sequence": True}), ("mixtral", {"expert": 2})],
)
def test_hooks_on_gradients_outlast_sharding(ranks, tmp_path, family, keywords):
    assert_as_stock(ranks, 2, partial(with_gradient_hooks, family), tmp_path, keywords)


def hook_calls_after_undo():
    model, calls = torch.nn.Linear(3, 5), []
    handle = model.weight.register_hook(calls.append)
    sw.undo(sw.fully_shard(model))
    model(torch.ones(3)).sum().backward()
    handle.remove()
    model(torch.ones(3)).sum().backward()
    return len(calls)


def test_a_hook_outlasts_undo_and_its_handle_removes_it(ranks):
    assert ranks.run(2, hook_calls_after_undo) == [1, 1]


def with_own_optimizer(arguments):
    model = scripts.bert()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    return scripts.classifier(arguments, model, optimizers=(optimizer, scheduler))


def with_model_init(arguments):
    return scripts.classifier(arguments, model_init=lambda: scripts.bert())


def with_own_loss(arguments):
    class Weighted(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            output = model(**inputs)
            loss = torch.nn.functional.cross_entropy(output.logits, labels, label_smoothing=0.3)
            loss = loss + 0.01 * sum(one.square().sum() for one in model.parameters())
            return (loss, output) if return_outputs else loss

    trainer = scripts.classifier(arguments, kind=Weighted)
    trainer.model_accepts_loss_kwargs = False
    return trainer


def with_own_step(arguments):
    class OwnStep(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = model(**inputs).loss / self.args.gradient_accumulation_steps
            self.accelerator.backward(loss)
            return loss.detach()

    return scripts.classifier(arguments, kind=OwnStep)


def with_own_evaluation(arguments):
    class Evaluating(transformers.TrainerCallback):
        def on_step_end(self, *_args, **_kwargs):
            for batch in trainer.get_eval_dataloader():
                trainer.prediction_step(trainer.model, batch, prediction_loss_only=True)

    trainer = scripts.causal(arguments)
    trainer.add_callback(Evaluating)
    return trainer


def with_stream(arguments):
    rows = scripts.records(lambda: {"input_ids": [9, *scripts.ids(9)], "label": 1}, 32)
    stream = Dataset.from_list(rows).to_iterable_dataset()
    return scripts.classifier(arguments | {"max_steps": 3}, train_dataset=stream)


@pytest.mark.parametrize(
    ("script", "changes"),
    [
        (with_own_optimizer, {}),
        (with_model_init, {}),
        (with_own_loss, {}),
        (with_own_step, {}),
        (with_own_evaluation, {}),
        (with_stream, {}),
        (scripts.causal, {"optim": "adafactor", "learning_rate": 1e-3}),
        (scripts.causal, {"optim": "adagrad", "max_grad_norm": 0, "label_smoothing_factor": 0.1}),
        (scripts.causal, {"optim": "rmsprop", "learning_rate": 1e-5}),
        (scripts.causal, {"optim": "sgd", "eval_strategy": "epoch", "eval_on_start": True}),
        (scripts.dpo, {"sync_ref_model": True, "ref_model_sync_steps": 2}),
        (scripts.dpo, {"use_weighting": True, "loss_type": ["sigmoid", "sft"]}),
    ],
    ids=lambda value: getattr(value, "__name__", None) or str(value)[:40],
)
def test_what_is_around_the_loop(ranks, tmp_path, script, changes):
    assert_as_stock(ranks, 2, script, tmp_path, {}, **changes)


@pytest.mark.parametrize(
    "name", ["classifier", "translation", "speech", "dpo", "sft with lora", "vision"]
)
def test_bf16_differs_only_by_rounding(ranks, tmp_path, name):
    script, changes = SCRIPTS[name], {"bf16": True, "max_steps": 3}
    expected = run(script, tmp_path / "stock", None, changes)
    logs, _ = ranks.run(2, run, script, tmp_path / "ours", {}, changes, backend="gloo")
    for key in ("loss", "eval_loss"):
        ours, theirs = ([line[key] for line in one if key in line] for one in (logs, expected))
        assert ours == pytest.approx(theirs, rel=0.02)
    assert {one.dtype for one in scripts.weights_in(tmp_path / "ours").values()} == {torch.float32}


def fast_paths(script, folder):
    with launched():
        trainer = trainer_for(script, folder, {}, max_steps=1)
        with Calls() as calls:
            trainer.train()
    models = [trainer.model, *filter(None, [getattr(trainer, "ref_model", None)])]
    assert all(not dist.is_initialized() or model._fsdp.unit.is_pooled for model in models)
    assert isinstance(trainer.optimizer.optimizer, sw.optim.AdamW)
    assert calls.kernels() >= {RMS, ATTENTION}
    return calls.names


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    ("script", "head"), [(scripts.causal, LOSS), (scripts.dpo, "linear_log_probs_backward")]
)
def test_the_fast_paths_are_taken(ranks, tmp_path, size, script, head):
    for names in ranks.run(size, fast_paths, script, tmp_path, backend="gloo"):
        assert f"shardwise::{head}" in names


def predictions_of(script, folder, keywords):
    with launched():
        trainer = trainer_for(script, folder, keywords)
        before = trainer.predict(trainer.eval_dataset)
        trainer.train()
        return before[:2], trainer.predict(trainer.train_dataset)[:2]


@pytest.mark.parametrize("script", [scripts.classifier, scripts.translation])
def test_predict_gives_each_record_once_and_in_order(ranks, tmp_path, script):
    expected = predictions_of(script, tmp_path, None)
    for found in ranks.run(2, predictions_of, script, tmp_path, {}):
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


def compiled_graphs(folder):
    changes = {"torch_compile": True, "torch_compile_backend": "aot_eager", "max_steps": 2}
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    logs = run(scripts.dpo, folder, {}, changes)
    return logs, torch._dynamo.utils.counters["stats"]["unique_graphs"]


def test_torch_compile_compiles_the_blocks(ranks, tmp_path):
    expected = run(scripts.dpo, tmp_path, None, {"max_steps": 2})
    for logs, graphs in ranks.run(2, compiled_graphs, tmp_path):
        assert_same_logs(logs, expected)
        assert graphs > 0


def merged_logits(folder, keywords):
    own_group = keywords is not None and dist.new_group()
    with launched():
        trainer = trainer_for(SCRIPTS["sft with lora"], folder, keywords)
        trainer.train()
    if own_group:
        dist.barrier(own_group)
    return trainer.model.merge_and_unload()(torch.tensor([[7, 8, 9]])).logits.detach().numpy()


def test_a_scripts_own_group_lives_on_and_it_can_merge_adapters(ranks, tmp_path):
    expected = merged_logits(tmp_path, None)
    for logits in ranks.run(2, merged_logits, tmp_path, {}, backend="gloo"):
        torch.testing.assert_close(logits, expected, rtol=1e-3, atol=1e-5)


def check_ranks_may_differ(folder):
    with launched():
        trainer = trainer_for(partial(scripts.speech, layerdrop=0.5), folder, {})
        skip = transformers.TrainerCallback()
        skip.on_train_begin = lambda *_, **__: torch.manual_seed(dist.get_rank()) and None
        trainer.callback_handler.callbacks.append(skip)
        assert trainer.train().training_loss < 1e3

        trainer = trainer_for(scripts.convolutional, folder, {}, bf16=True)
        trainer.args.dataloader_drop_last = True
        trainer.train()
        loss = trainer.evaluate()["eval_loss"]
        trainer.save_model()
        saved = transformers.ResNetForImageClassification.from_pretrained(folder)
        for name, buffer in saved.named_buffers():
            assert torch.equal(trainer.model.get_buffer(name), buffer)
    return loss


def test_ranks_may_drop_other_layers_and_gather_other_statistics(ranks, tmp_path):
    first, second = ranks.run(2, check_ranks_may_differ, tmp_path, backend="gloo")
    assert first == second


def batches_seen(folder):
    def collate(rows):
        batch = transformers.DataCollatorWithPadding(scripts.tokenizer())(rows)
        batch["input_ids"][:, 0] = random.SystemRandom().randrange(7, 60)
        return batch

    with launched():
        trainer, seen = trainer_for(scripts.classifier, folder, {"tensor": 2}), []
        trainer.data_collator = collate
        trainer.model.register_forward_pre_hook(
            lambda _, __, given: seen.append(given["input_ids"].tolist()), with_kwargs=True
        )
        trainer.train()
        trainer.evaluate()
    return seen


def test_ranks_that_share_a_batch_get_the_same_from_a_random_collator(ranks, tmp_path):
    first, second, third, fourth = ranks.run(4, batches_seen, tmp_path, backend="gloo")
    assert first == second != third == fourth


def grpo(arguments, name="GRPO", model=None, **options):
    sizes = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
    sizes |= {"num_generations": 4, "max_completion_length": 12}
    options = {"reward_funcs": [low_tokens]} | options
    make = lambda: {"prompt": scripts.words()}  # noqa: E731
    return scripts.of_trl(name, make, arguments | sizes, model, **options)


def low_tokens(completion_ids, **_):
    return [sum(token < 100 for token in one) / len(one) for one in completion_ids]


def rewards_of(script, folder, keywords, changes):
    with launched():
        trainer = trainer_for(script, folder, keywords, **changes)
        trainer.train()
        frozen = [trainer.ref_model, *trainer.reward_funcs]
        assert all(isinstance(m, sw.FSDPModule) for m in frozen if isinstance(m, torch.nn.Module))
    return [line["reward"] for line in trainer.state.log_history if "reward" in line]


def test_grpo_raises_a_reward(ranks, tmp_path):
    changes = {
        "max_steps": 24,
        "lr_scheduler_type": "constant",
        "learning_rate": 2e-2,
        "adam_epsilon": 1e-8,
    }
    first, second = ranks.run(2, rewards_of, grpo, tmp_path, {}, changes, backend="gloo")
    assert first == second
    assert sum(first[:3]) / 3 < 0.55 < 0.8 < sum(first[-3:]) / 3


def with_reward_model(arguments, name, lora, saved):
    return grpo(
        arguments,
        name,
        saved,
        lora=lora,
        reward_funcs=[low_tokens, scripts.scorer()],
        reward_processing_classes=[None, scripts.tokenizer()],
    )


@pytest.mark.parametrize(
    ("name", "lora", "keywords"), [("GRPO", False, {"pooled": False}), ("RLOO", True, {})]
)
def test_rewards_from_models(ranks, tmp_path, name, lora, keywords):
    scripts.language_model().save_pretrained(tmp_path / "model")
    script = partial(with_reward_model, name=name, lora=lora, saved=str(tmp_path / "model"))
    changes = {"max_steps": 2, "beta": 0.1, "bf16": True}
    rewards, _ = ranks.run(2, rewards_of, script, tmp_path, keywords, changes, backend="gloo")
    assert len(rewards) == 2
