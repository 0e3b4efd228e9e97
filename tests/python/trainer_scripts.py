"""Small scripts on transformers' Trainer and on TRL, and how to run them, attached or not."""

import contextlib
import os
import random
from pathlib import Path
from unittest import mock

import peft
import torch
import torch.distributed as dist
import transformers
import trl
from accelerate.state import AcceleratorState, GradientState
from datasets import Dataset
from safetensors.torch import load_file
from torch import nn

import shardwise as sw
from chats import tokenizer_with
from families import model_of

RECORDS = 17  # In batches of 2, an epoch ends with one record, for which a second rank has none.
SIZES = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def tokenizer():
    one = tokenizer_with()
    one.pad_token = "<|done|>"
    return one


def ids(least=3):
    return [random.randrange(7, 60) for _ in range(random.randint(least, 9))]


def words():
    return "".join(random.choices("abc d", k=random.randint(2, 9)))


def records(make, count=RECORDS):
    random.seed(count)
    return [make() for _ in range(count)]


def data(make, kind=list):
    return {"train_dataset": kind(records(make)), "eval_dataset": kind(records(make, 5))}


def language_model(family="llama", **changes):
    special = {"vocab_size": len(tokenizer()), "pad_token_id": tokenizer().pad_token_id}
    return model_of(family, **special | changes)


def bert(**changes):
    settings = SIZES | NO_DROPOUT | {"vocab_size": 61, "intermediate_size": 37, "num_labels": 3}
    return transformers.BertForSequenceClassification(transformers.BertConfig(**settings | changes))


def keep_predictions(predicted):
    """Metrics that show every prediction, and any that is there twice."""
    values = predicted.predictions
    values = values[0] if isinstance(values, tuple) else values
    return {"rows": len(values), "total": float(values[values != -100].sum())}


def classifier(arguments, model=None, kind=transformers.Trainer, **options):
    model = model or (None if "model_init" in options else bert())
    return kind(
        model,
        transformers.TrainingArguments(**arguments),
        data_collator=transformers.DataCollatorWithPadding(tokenizer()),
        compute_metrics=keep_predictions,
        **data(lambda: {"input_ids": ids(), "label": random.randrange(3)}) | options,
    )


def translation(arguments):
    sizes = {"d_model": 24, "d_kv": 8, "d_ff": 37, "num_layers": 2, "num_heads": 2}
    special = {"pad_token_id": 5, "decoder_start_token_id": 5, "eos_token_id": 0}
    config = transformers.T5Config(vocab_size=61, dropout_rate=0.0, **sizes, **special)
    generation = {"predict_with_generate": True, "generation_max_length": 7}
    return transformers.Seq2SeqTrainer(
        transformers.T5ForConditionalGeneration(config),
        transformers.Seq2SeqTrainingArguments(**generation | arguments),
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer()),
        compute_metrics=keep_predictions,
        **data(lambda: {"input_ids": ids(), "labels": ids()}),
    )


def causal(arguments, family="llama", adapters=None):
    model = language_model(family)
    return transformers.Trainer(
        model if adapters is None else peft.get_peft_model(model, adapters),
        transformers.TrainingArguments(**arguments),
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False),
        **data(lambda: {"input_ids": ids()}),
    )


def prompted(arguments):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return causal(arguments, adapters=config)


def with_prefix(arguments):
    options = {"num_virtual_tokens": 3, "prefix_projection": True}
    return causal(arguments, adapters=peft.PrefixTuningConfig(task_type="CAUSAL_LM", **options))


def injected(arguments):
    """It has no wrapper of peft's, so the frozen weights are saved too."""
    config = peft.LoraConfig(r=2, target_modules=["query"])
    return classifier(arguments, peft.inject_adapter_in_model(config, bert()))


def plain_trainer(model, arguments, make):
    return transformers.Trainer(model, transformers.TrainingArguments(**arguments), **data(make))


def picture():
    return {"pixel_values": torch.randn(3, 8, 8), "labels": random.randrange(2)}


def vision(arguments):
    config = transformers.ViTConfig(image_size=8, patch_size=4, intermediate_size=37, **SIZES)
    return plain_trainer(transformers.ViTForImageClassification(config), arguments, picture)


def convolutional(arguments):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 8], depths=[1, 2])
    return plain_trainer(transformers.ResNetForImageClassification(config), arguments, picture)


def some_pictures(arguments):
    """Most batches have none, and skip an encoder that is as deep as the language model."""
    tower = transformers.CLIPVisionConfig(image_size=8, patch_size=4, intermediate_size=37, **SIZES)
    config = transformers.LlavaConfig(
        vision_config=tower, text_config=language_model().config, image_token_id=6
    )

    def collate(rows):
        rows = [row["input_ids"] for row in rows]
        has_picture = rows[0][0] % 3 == 0
        rows[0] = [6] * 4 * has_picture + rows[0]
        batch = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)(rows)
        pixels = torch.arange(192.0).sin().view(1, 3, 8, 8)
        return {**batch, "pixel_values": pixels} if has_picture else batch

    return transformers.Trainer(
        transformers.LlavaForConditionalGeneration(config),
        transformers.TrainingArguments(**arguments),
        data_collator=collate,
        **data(lambda: {"input_ids": ids()}),
    )


def speech(arguments, layerdrop=0.0):
    convolutions = {"conv_dim": [8, 8], "conv_stride": [3, 2], "conv_kernel": [5, 3]}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(
        vocab_size=9, intermediate_size=37, mask_time_prob=0.0, **SIZES | convolutions | positions
    )
    config.update({key: 0.0 for key in config.to_dict() if "dropout" in key})
    config.layerdrop = layerdrop
    return plain_trainer(
        transformers.Wav2Vec2ForCTC(config),
        arguments,
        lambda: {"input_values": torch.randn(90), "labels": torch.randint(1, 9, (3,))},
    )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(3, 5, batch_first=True), nn.Linear(5, 1)

    def forward(self, x, labels):
        guess = self.head(self.rnn(x)[0][:, -1])[:, 0]
        return {"loss": (guess - labels).square().mean(), "guess": guess}


def own_model(arguments):
    return plain_trainer(Recurrent(), arguments, lambda: {"x": torch.randn(4, 3), "labels": 1.0})


def of_trl(name, make, arguments, model=None, lora=False, **options):
    arguments = {"bf16": False} | arguments
    if lora:
        options["peft_config"] = peft.LoraConfig(r=3, target_modules="all-linear")
    elif name in ("DPO", "KTO"):
        options.setdefault("ref_model", language_model(initializer_range=0.05))
    return getattr(trl, f"{name}Trainer")(
        model=model or language_model(),
        args=getattr(trl, f"{name}Config")(**arguments),
        processing_class=tokenizer(),
        **data(make, Dataset.from_list) | options,
    )


def sft(arguments, family="llama", **options):
    make = lambda: {"prompt": words(), "completion": words()}  # noqa: E731
    return of_trl("SFT", make, arguments, language_model(family), **options)


def preference():
    return {"prompt": words(), "chosen": words(), "rejected": words()}


def dpo(arguments, **options):
    return of_trl("DPO", preference, arguments, **options)


def kto(arguments):
    make = lambda: {"prompt": words(), "completion": words(), "label": random.random() < 0.5}  # noqa: E731
    # The usual loss has a term that is a mean over the ranks' batches, and no sum over records.
    return of_trl("KTO", make, {"loss_type": "apo_zero_unpaired"} | arguments)


def scorer():
    config = language_model(num_labels=1).config
    return transformers.AutoModelForSequenceClassification.from_config(config)


def reward(arguments):
    return of_trl("Reward", preference, arguments, scorer())


@contextlib.contextmanager
def launched():
    """The variables of a launcher, in a process that runs one script after another."""
    variables = {"HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
    if dist.is_initialized() and dist.get_world_size() > 1:
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        variables |= {
            "RANK": rank,
            "LOCAL_RANK": rank,
            "WORLD_SIZE": size,
            "LOCAL_WORLD_SIZE": size,
        }
    elif dist.is_initialized():  # Nothing launches a single process.
        dist.destroy_process_group()
    with mock.patch.dict(os.environ, variables):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def arguments_for(output, data_ranks=1, **changes):
    """Any number of ranks takes the same four batches for a step."""
    return {
        "output_dir": str(output),
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 4 // data_ranks,
        "num_train_epochs": 2,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-3,  # Or Adam would blow up gradients that are only rounding.
        "weight_decay": 0.1,
        "warmup_steps": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
    } | changes


def trainer_for(script, output, keywords=None, **changes):
    """With `keywords`, even none, it is attached."""
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    torch.manual_seed(0)
    trainer = script(arguments_for(output, ranks // (keywords or {}).get("tensor", 1), **changes))
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer if keywords is None else sw.attach(trainer, **keywords)


def run(script, output, keywords=None, changes=None, resume=None):
    """Trains, evaluates and saves. Returns what was logged."""
    with launched():
        trainer = trainer_for(script, output, keywords, **changes or {})
        trainer.train(resume_from_checkpoint=resume)
        trainer.evaluate()
        trainer.save_model()
        assert all(sw.is_dtensor(p) == dist.is_initialized() for p in trainer.model.parameters())
        return trainer.state.log_history


def weights_in(folder):
    [path] = Path(folder).glob("*model.safetensors")
    return load_file(path)


def assert_same_weights(folder, reference, tolerance=1e-4):
    ours, theirs = weights_in(folder), weights_in(reference)
    assert ours.keys() == theirs.keys()
    for name, weight in theirs.items():
        assert ours[name].dtype == weight.dtype
        error = (ours[name].double() - weight.double()).norm()
        assert error <= tolerance * weight.double().norm() + 1e-6, name


def assert_same_logs(ours, theirs, keys=("loss", "grad_norm", "learning_rate", "num_tokens")):
    keys = (*keys, "num_input_tokens_seen", "eval_loss", "eval_rows", "eval_total")
    picked = [[{k: float(v[k]) for k in keys if k in v} for v in logs] for logs in (ours, theirs)]
    torch.testing.assert_close(*picked, rtol=1e-3, atol=1e-5)
