"""What else a script does with its models under `sw.attach`, against the stock script."""

import copy
import functools

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from torch.testing import assert_close

import shardwise as sw
import trainer_scripts as scripts
from trainer_scripts import assert_same_weights, launched, run, trainer_for

IDS = torch.tensor([[7, 8, 9, 10]])
GREEDY = {"max_new_tokens": 3, "do_sample": False}


def uses_of_the_base(folder, keywords, bf16):
    """TRL wraps the script's own variable in a model of peft's."""
    with launched():
        trainer = trainer_for(
            functools.partial(scripts.sft, lora=True), folder, keywords, bf16=bf16, max_steps=2
        )
        base = trainer.model.get_base_model()
        trainer.train()
    base.eval().save_pretrained(folder / "base")
    values = [
        base(IDS).logits + 0,
        base.model(IDS).last_hidden_state,
        base.get_input_embeddings()(IDS),
        copy.deepcopy(base)(IDS).logits + 0,
    ]
    tokens = [base.generate(IDS, **GREEDY), trainer.model.generate(IDS, **GREEDY)]
    values.append(trainer.model.unload()(IDS).logits)
    return [one.detach().numpy() for one in values + ([] if bf16 else tokens)]


@pytest.mark.parametrize(("keywords", "bf16"), [({}, False), ({"tensor": 2}, False), ({}, True)])
def test_the_model_within_pefts_can_be_called_and_saved(ranks, tmp_path, keywords, bf16):
    expected = uses_of_the_base(tmp_path / "stock", None, bf16)
    tolerance = 0.03 if bf16 else 1e-4
    for found in ranks.run(2, uses_of_the_base, tmp_path / "ours", keywords, bf16):
        assert_close(found, expected, rtol=tolerance, atol=tolerance)
    assert_same_weights(tmp_path / "ours/base", tmp_path / "stock/base", 0.1 if bf16 else 1e-4)


def calling_submodules(arguments):
    class OwnHead(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            embedded = model.get_input_embeddings()(inputs["input_ids"])
            output = model.bert(inputs_embeds=embedded, attention_mask=inputs["attention_mask"])
            logits = model.classifier(output.pooler_output)
            loss = torch.nn.functional.cross_entropy(logits, inputs["labels"])
            return (loss, {"logits": logits}) if return_outputs else loss

    trainer = scripts.classifier(arguments, kind=OwnHead)
    trainer.model_accepts_loss_kwargs = False
    return trainer


def with_own_generate(arguments):
    trainer = scripts.translation(arguments)
    trainer.model.generate = functools.partial(trainer.model.generate, repetition_penalty=2.0)
    return trainer


def attached_before(arguments):
    trainer = scripts.dpo(arguments)
    trainer.create_optimizer()
    return sw.attach(trainer, fuse=False) if dist.is_initialized() else trainer


@pytest.mark.parametrize(
    ("script", "keywords"),
    [
        (calling_submodules, {}),
        (calling_submodules, {"pooled": False}),
        (calling_submodules, {"tensor": 2}),
        (with_own_generate, {}),
        (attached_before, {}),
    ],
)
def test_scripts_that_reach_into_the_model(ranks, tmp_path, script, keywords):
    expected = run(script, tmp_path / "stock")
    for logs in ranks.run(2, run, script, tmp_path / "ours", keywords):
        scripts.assert_same_logs(logs, expected)
    assert_same_weights(tmp_path / "ours", tmp_path / "stock")


def sft_then_dpo(family, keywords, arguments):
    arguments |= {"router_aux_loss_coef": 0.0}
    first = scripts.sft(arguments, family)
    (first if keywords is None else sw.attach(first, **keywords)).train()
    reference = scripts.language_model(family)
    return scripts.dpo(arguments, model=first.model, ref_model=reference)


@pytest.mark.parametrize(
    ("size", "family", "keywords"),
    [(1, "llama", {}), (2, "llama", {"tensor": 2}), (2, "mixtral", {"expert": 2})],
)
def test_a_second_trainer_takes_the_model_of_the_first(ranks, tmp_path, size, family, keywords):
    script = functools.partial(sft_then_dpo, family)
    run(functools.partial(script, None), tmp_path / "stock")
    ranks.run(size, run, functools.partial(script, keywords), tmp_path / "ours", keywords)
    assert_same_weights(tmp_path / "ours", tmp_path / "stock")


def check_copied_layer(folder):
    def dpo(arguments):
        config = peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["norm"])
        return scripts.dpo(arguments, model=peft.get_peft_model(model, config))

    with launched():
        model = trainer_for(scripts.sft, folder, {}).model
        with pytest.raises(sw.InputError, match=r"call sw\.undo on it before you change it"):
            trainer_for(dpo, folder, {})


def test_a_second_trainer_that_has_copied_a_sharded_layer_is_refused(ranks, tmp_path):
    ranks.run(2, check_copied_layer, tmp_path)


def check_second_head(folder, is_attached, is_undone):
    def grpo(arguments):
        return scripts.of_trl(
            "GRPO",
            lambda: {"prompt": scripts.words()},
            arguments | {"num_generations": 2, "temperature": 0.1},
            first.model,
            reward_funcs=[lambda completions, **_: [0.0] * len(completions)],
        )

    with launched():
        first = trainer_for(scripts.sft, folder, {} if is_attached else None, bf16=True)
        first.evaluate()
        if is_undone:
            sw.undo(first.model)
        model = trainer_for(grpo, folder, {}, bf16=True).model
        found = model(input_ids=IDS, labels=IDS, fused_lm_head=True).log_probs[0]
        logits = model(IDS).logits[0, :-1] / 0.1
    assert_close(found, logits.log_softmax(-1)[range(3), IDS[0, 1:]], rtol=0.02, atol=0)


@pytest.mark.parametrize(
    ("is_attached", "is_undone"), [(False, False), (True, False), (True, True)]
)
def test_a_second_trainer_keeps_its_own_temperature(ranks, tmp_path, is_attached, is_undone):
    ranks.run(2, check_second_head, tmp_path, is_attached, is_undone)


def check_reference(folder, stored):
    def script(arguments):
        trainer = scripts.dpo(arguments)
        trainer.ref_model.to(stored).float()
        before.update(copy.deepcopy(trainer.ref_model.state_dict()))
        return trainer

    before = {}
    with launched():
        reference = trainer_for(script, folder, {}, bf16=True).ref_model
    assert reference.model.layers[0].mlp.up_proj.weight.dtype == stored
    sw.undo(reference)
    assert_close(reference.state_dict(), before, rtol=0, atol=0)
    assert all(weight.requires_grad for weight in reference.parameters())
    assert reference(IDS).logits.dtype == torch.float32


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_a_reference_is_narrowed_only_if_it_loses_nothing(ranks, tmp_path, size, stored):
    ranks.run(size, check_reference, tmp_path, stored)


def with_average(arguments):
    trainer = scripts.sft(arguments)
    trainer.add_callback(trl.BEMACallback(update_freq=1))
    return trainer


def test_a_callback_can_make_a_plain_model_of_the_same_class(ranks, tmp_path):
    run(with_average, tmp_path / "stock")
    ranks.run(2, run, with_average, tmp_path / "ours", {})
    assert_same_weights(tmp_path / "ours/bema", tmp_path / "stock/bema")
