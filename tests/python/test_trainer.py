import contextlib
import copy
import io
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pydoc_data.topics import topics
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GPT2Tokenizer

import shardwise as sw
from models import assert_same_gradients, language_model, relative_error
from shardwise._train import launch, run, sharding
from shardwise._train.batches import IGNORED, pack, shuffled_batches
from shardwise._train.problems import InputError
from shardwise._train.recipe import Recipe
from shardwise._train.recipe_file import load_recipe
from shardwise._train.source import Source, StoredTensor
from shardwise._train.steps import Trainer
from shardwise._train.weights import load_weights

FAMILIES = ["llama", "gpt2", "qwen3", "qwen3_moe"]
RECIPE = {
    "model": {"name": "llama", "dtype": "float32"},
    "data": {"path": "train.jsonl", "eval_path": "eval.txt", "seq_len": 16},
    "train": {"steps": 4, "global_batch": 7, "micro_batch": 2, "eval_every": 3, "clip": 0.5},
    "optimizer": {"lr": 1e-3, "warmup": 2, "schedule": "cosine"},
    "output": "out",
}
LEARNING_RATES = [5e-4, 1e-3, 1e-3, 5e-4]


@pytest.fixture(scope="module")
def recipe_path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    texts = [" ".join(text.split())[:97] for _, text in sorted(topics.items())[:6]]
    (folder / "train.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts[:4]))
    (folder / "eval.txt").write_text("\n\n".join(texts[4:]))
    tokenizer = GPT2Tokenizer().train_new_from_iterator(texts, 300, show_progress=False)
    for family in FAMILIES:
        model = language_model(family, vocabulary=303)
        model.save_pretrained(folder / family, max_shard_size="40KB")
        tokenizer.save_pretrained(folder / family)
    (folder / "recipe.yaml").write_text(yaml.safe_dump(RECIPE))
    return folder / "recipe.yaml"


def metrics_of(output):
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def mean_loss(model, rows):
    return model(rows.long().clamp(min=0), labels=rows.long()).loss


def assert_matches_plain_pytorch(recipe):
    model = AutoModelForCausalLM.from_pretrained(recipe.model.name)
    initial = copy.deepcopy(model)
    tokenizer = AutoTokenizer.from_pretrained(recipe.output / "model")
    batches = shuffled_batches(pack(recipe.data.path, tokenizer, 16), 7, seed=0)
    has_muon = recipe.optimizer.name == "muon"
    optimizer = (sw.optim.muon_with_adamw if has_muon else torch.optim.AdamW)(
        model if has_muon else model.parameters(), weight_decay=0.01
    )
    for step, (line, lr) in enumerate(
        zip(metrics_of(recipe.output), LEARNING_RATES, strict=True), 1
    ):
        loss = mean_loss(model, next(batches))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
        expected = {"step": step, "loss": loss.item(), "grad_norm": norm.item(), "lr": lr}
        if step >= 3:
            expected["eval_loss"] = mean_loss(
                model, pack(recipe.data.eval_path, tokenizer, 16)
            ).item()
        assert line.pop("tokens_per_s") > 0
        assert line.pop("peak_memory") > 2**17
        assert line == pytest.approx(expected, rel=1e-5)

    exported = AutoModelForCausalLM.from_pretrained(recipe.output / "model")
    ours, theirs, start = (
        torch.nn.utils.parameters_to_vector(one.parameters()) for one in (exported, model, initial)
    )
    assert relative_error(ours - start, theirs - start) < 1e-3


def train(recipe):
    run.train(recipe, torch.device("cpu"))


@pytest.mark.parametrize(
    ("family", "hosts", "overrides"),
    [
        *(("llama", size, []) for size in (1, 2, 3, 4)),
        ("gpt2", 3, ["--train.micro_batch=1", "--parallel.pooled=false"]),
        ("qwen3", 4, ["--parallel.replicate=2", "--memory.recompute=true"]),
        ("qwen3_moe", 2, []),
        ("qwen3_moe", 4, ["--optimizer.name=muon", "--parallel.replicate=2"]),
        ("gpt2", "aab", ["--optimizer.name=muon"]),
        ("llama", "aab", []),
        ("llama", "aabb", ["--parallel.replicate=2"]),
    ],
)
def test_training_matches_plain_pytorch(ranks, recipe_path, tmp_path, family, hosts, overrides):
    model = recipe_path.parent / family
    recipe = load_recipe(recipe_path, [f"--output={tmp_path}", f"--model.name={model}", *overrides])
    ranks.run(hosts, train, recipe)
    assert_matches_plain_pytorch(recipe)


def train_on_own_device(recipe):
    device = launch._claim_device()
    run.train(recipe, device)
    return device.type, dist.get_default_backend_for_device(device)


def test_the_trainer_finds_the_accelerator(on_device, device_type, recipe_path, tmp_path):
    recipe = load_recipe(recipe_path, [f"--output={tmp_path}"])
    expected = device_type, {"sim": "simulated", "cuda": "nccl"}[device_type]
    assert on_device(train_on_own_device, recipe) == [expected] * 2
    assert_matches_plain_pytorch(recipe)


def test_bfloat16_stays_close_and_repeats_bit_for_bit(ranks, recipe_path, tmp_path):
    for name, dtype in [("a", "bfloat16"), ("b", "bf16"), ("full", "float32")]:
        overrides = [f"--output={tmp_path / name}", f"--model.dtype={dtype}"]
        ranks.run(2, train, load_recipe(recipe_path, overrides))
    a, b, full = ([line["loss"] for line in metrics_of(tmp_path / n)] for n in ("a", "b", "full"))
    assert a == b != full
    assert a == pytest.approx(full, rel=1e-2)
    first, second = ((tmp_path / name / "model/model.safetensors").read_bytes() for name in "ab")
    assert first == second


def train_with_overflows(recipe, steps):
    """On rank 1 alone, the loss of these steps is infinite."""
    step = Trainer.step
    numbers = itertools.count(1)

    def overflowing_step(self, batch, lr):
        factor = torch.inf if next(numbers) in steps and dist.get_rank() == 1 else 1
        with self._model.lm_head.register_forward_hook(lambda _, __, logits: logits * factor):
            return step(self, batch, lr)

    with (
        mock.patch.object(Trainer, "step", overflowing_step),
        contextlib.redirect_stdout(io.StringIO()) as out,
    ):
        try:
            train(recipe)
        except InputError as error:
            return str(error)
    return out.getvalue()


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_a_non_finite_gradient_skips_the_step(ranks, recipe_path, tmp_path, name):
    def recipe(steps):
        overrides = [
            f"--optimizer.name={name}",
            "--optimizer.schedule=constant",
            f"--train.steps={steps}",
        ]
        return load_recipe(recipe_path, [*overrides, f"--output={tmp_path / str(steps)}"])

    shown, _ = ranks.run(2, train_with_overflows, recipe(3), {3})
    assert "step 3/3  skipped: the gradient norm is nan" in shown
    *good, bad = metrics_of(tmp_path / "3")
    assert (bad["skipped"], bad["loss"], bad["grad_norm"]) == (True, None, None)
    assert not any("skipped" in line for line in good)
    ranks.run(2, train, recipe(2))
    two, three = ((tmp_path / steps / "model/model.safetensors").read_bytes() for steps in "23")
    assert two == three

    for steps, bad, message in [
        (30, {2, 4, 5, 7, 8}, "step 8: 5 of the last 8"),
        (4, {2, 3, 4}, "step 4: 3 of"),
    ]:
        errors = ranks.run(2, train_with_overflows, recipe(steps), bad)
        assert all(f"training diverged at {message}" in error for error in errors)
        assert not (tmp_path / str(steps) / "model").exists()


def test_packing_keeps_every_token_and_each_epoch_every_row(recipe_path):
    tokenizer = AutoTokenizer.from_pretrained(recipe_path.parent / "llama")
    path = recipe_path.parent / "train.jsonl"
    rows = pack(path, tokenizer, 16)
    texts = [
        json.loads(line)["text"] + tokenizer.eos_token for line in path.read_text().splitlines()
    ]
    assert tokenizer.decode(rows[rows != IGNORED]) == "".join(texts)
    batches = shuffled_batches(rows, len(rows), seed=1)
    first, second = next(batches).tolist(), next(batches).tolist()
    assert first != second
    assert sorted(first) == sorted(second) == sorted(rows.tolist())


def check_token_mean(label_counts, micro_batch):
    reference = language_model("llama")
    model = copy.deepcopy(reference)
    sharding.shard(model, sw.init_device_mesh("cpu", (dist.get_world_size(),)), torch.float32)
    rows = torch.randint(97, (len(label_counts), 5))
    for row, count in zip(rows, label_counts, strict=True):
        row[count + 1 :] = IGNORED
    expected = mean_loss(reference, rows)
    expected.backward()

    settings = {"train": {"micro_batch": micro_batch, "clip": None}, "data": {"path": "."}}
    trainer = Trainer(model, Recipe.model_validate(RECIPE | settings), torch.device("cpu"))
    trainer._optimizer.register_step_pre_hook(lambda *_: assert_same_gradients(model, reference))
    assert trainer.step(rows, lr=0)[0] == pytest.approx(expected.item(), rel=1e-6)


@pytest.mark.parametrize(
    ("size", "label_counts"),
    [(2, [1, 3]), (1, [1, 3]), (2, [0, 3]), (2, [1, 3, 0, 4]), (3, [1, 3])],
)
def test_the_loss_is_the_mean_over_all_labelled_tokens(ranks, size, label_counts):
    ranks.run(size, check_token_mean, label_counts, 1)


def fraction_read(name):
    source = Source.open(name)
    model = source.build_on_meta()
    sharding.shard(model, sw.init_device_mesh("cpu", (2,)), torch.float32)
    model.to_empty(device="cpu")
    elements = []

    def counting(stored):
        def read(index):
            part = stored.read(index)
            elements.append(part.numel())
            return part

        return StoredTensor(stored.shape, read)

    load_weights(model, {key: counting(one) for key, one in source.open_weights().items()})
    tokens = torch.arange(8)[None]
    assert_close(model(tokens).logits, language_model("llama", 303)(tokens).logits)
    return sum(elements) / model.num_parameters()


def test_each_rank_reads_only_its_rows(ranks, recipe_path):
    fractions = ranks.run(2, fraction_read, str(recipe_path.parent / "llama"))
    assert fractions == pytest.approx([0.5, 0.5], abs=0.01)


def test_weights_in_pytorchs_own_format(ranks, recipe_path, tmp_path):
    folder = tmp_path / "model"
    shutil.copytree(recipe_path.parent / "llama", folder, ignore=shutil.ignore_patterns("model*"))
    torch.save(language_model("llama", 303).state_dict(), folder / "pytorch_model.bin")
    assert sum(ranks.run(2, fraction_read, str(folder))) == pytest.approx(1)


def check_buffers(family, sizes):
    config = AutoConfig.for_model(family, vocab_size=50, num_hidden_layers=1, **sizes)
    expected = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=torch.bfloat16)
    model = Source(family, config, None, None).build_on_meta(torch.bfloat16)
    sharding.shard(model, sw.init_device_mesh("cpu", (2,)), torch.bfloat16)
    model.to_empty(device="cpu")
    assert_close(dict(model.named_buffers()), dict(expected.named_buffers()))
    assert {p.dtype for p in model.parameters()} == {torch.float32}


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("xglm", {"hidden_size": 16, "num_attention_heads": 2, "ffn_dim": 8}),
        ("falcon_h1", {"hidden_size": 64, "intermediate_size": 8}),
    ],
)
def test_buffers_are_those_of_a_normal_build(ranks, family, sizes):
    ranks.run(2, check_buffers, family, sizes)


def refusal(recipe):
    with pytest.raises(InputError) as caught:
        train(recipe)
    return str(caught.value)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


DAMAGES = {
    "has no config.json": lambda folder: (folder / "config.json").unlink(),
    "tokenizer": lambda folder: [path.unlink() for path in folder.glob("tokenizer*")],
    "cannot find the weights": lambda folder: [path.unlink() for path in folder.glob("model*")],
    "cannot read the weights": lambda folder: next(folder.glob("*.safetensors")).write_text("x"),
    "lack the weights model.layers.2": lambda folder: edit_config(folder, num_hidden_layers=3),
    "config.json makes it (30, 72)": lambda folder: edit_config(folder, intermediate_size=72),
    "takes at most 8": lambda folder: edit_config(folder, max_position_embeddings=8),
    "layerdrop is 0.1": lambda folder: edit_config(folder, layerdrop=0.1),
    "has only 20 tokens": lambda folder: edit_config(folder, vocab_size=20),
    "not a causal language model": lambda folder: edit_config(folder, model_type="vit"),
}


@pytest.mark.parametrize("message", DAMAGES)
def test_a_damaged_model_is_refused_on_every_rank(ranks, recipe_path, tmp_path, message):
    folder = shutil.copytree(recipe_path.parent / "llama", tmp_path / "model")
    DAMAGES[message](folder)
    recipe = load_recipe(recipe_path, [f"--output={tmp_path / 'out'}", f"--model.name={folder}"])
    assert [message in text for text in ranks.run(2, refusal, recipe)] == [True, True]
    assert not recipe.output.exists()


SHARDWISE = [sys.executable, "-m", "shardwise", "train"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


def command(*arguments):
    return subprocess.run(list(map(str, arguments)), capture_output=True, text=True, timeout=400)


@pytest.mark.parametrize("launcher", ["nproc", "torchrun"])
def test_the_command_trains_and_then_guards_its_result(recipe_path, tmp_path, launcher):
    start = [*SHARDWISE, "--nproc=2"] if launcher == "nproc" else [*TORCHRUN, *SHARDWISE[1:]]
    result = command(*start, recipe_path, f"--output={tmp_path}")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("step 4/4  loss") == 1
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [event.value for event in events] == [line["loss"] for line in metrics_of(tmp_path)]

    again = command(*start, recipe_path, f"--output={tmp_path}")
    assert again.returncode != 0
    assert again.stderr.count("already holds a trained model") == 1
    assert_matches_plain_pytorch(load_recipe(recipe_path, [f"--output={tmp_path}"]))


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--train.stepz=1", "did you mean train.steps?"),
        ("--data.path=absent.jsonl", "absent.jsonl does not exist"),
        ("--model.name=not a/model name", "cannot load the model 'not a/model name'"),
        ("--parallel.shard=3", "must equal the number of ranks (2)"),
    ],
)
def test_bad_input_gives_one_line_and_no_traceback(recipe_path, argument, message):
    result = command(*SHARDWISE, recipe_path, "--nproc=2", argument)
    assert result.returncode == 2
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert message in result.stderr


def test_a_dry_run_plans_and_writes_nothing(recipe_path):
    result = command(*SHARDWISE, recipe_path, "--nproc=6", "--dry-run", "--parallel.replicate=2")
    assert "replicate 2, shard 3" in result.stdout
    assert not (recipe_path.parent / "out").exists()


@pytest.mark.parametrize(
    ("blow", "verdict"),
    [
        (signal.SIGKILL, "rank 1 was killed by SIGKILL; was it out of memory?\n"),
        (signal.SIGSTOP, "rank 1 failed: did not arrive within the timeout of 15 s"),
    ],
)
def test_the_launcher_blames_the_rank_that_was_hit(recipe_path, tmp_path, blow, verdict):
    arguments = [recipe_path, "--nproc=2", f"--output={tmp_path}", "--train.steps=1000000"]
    with subprocess.Popen(
        [*SHARDWISE, *arguments],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"SHARDWISE_TIMEOUT": "15"},
    ) as launcher:
        try:
            while launcher.poll() is None and not (tmp_path / "metrics.jsonl").exists():
                time.sleep(0.1)
            children = psutil.Process(launcher.pid).children()
            max(children, key=lambda child: child.pid).send_signal(blow)
            message = launcher.communicate(timeout=120)[1]
        finally:
            launcher.terminate()
    assert launcher.returncode == 1
    assert message.startswith(f"shardwise: error: {verdict}")
    assert "Traceback" not in message


@pytest.fixture
def two_hosts():
    """Network namespaces joined by a cable, with the addresses 10.0.0.1 and 10.0.0.2."""
    names = [f"shardwise-{os.getpid()}-{host}" for host in range(2)]

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True, capture_output=True)

    with contextlib.ExitStack() as cleanup:
        try:
            for name in names:
                ip(f"netns add {name}")
                cleanup.callback(ip, f"netns delete {name}")
            ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        except (FileNotFoundError, subprocess.CalledProcessError):
            pytest.skip("making network namespaces needs root and iproute2")
        for host, name in enumerate(names):
            ip(f"-n {name} address add 10.0.0.{host + 1}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield names


def test_torchrun_trains_across_two_hosts(recipe_path, tmp_path, two_hosts):
    launchers = [
        subprocess.Popen(
            [
                *f"ip netns exec {name} {sys.executable} -m torch.distributed.run".split(),
                *f"--nnodes=2 --node-rank={host} --nproc-per-node={2 - host}".split(),
                *["--master-addr=10.0.0.1", "-m", "shardwise", "train", recipe_path],
                f"--output={tmp_path}",
            ],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "cable"},
        )
        for host, name in enumerate(two_hosts)
    ]
    try:
        assert [launcher.wait(240) for launcher in launchers] == [0, 0]
    finally:
        for launcher in launchers:
            launcher.terminate()
    assert_matches_plain_pytorch(load_recipe(recipe_path, [f"--output={tmp_path}"]))
