"""Runs `shardwise train` on tiny models of every family, against stock transformers.

    make families [FAMILIES="llama llava+pictures"] [OPTIONS="--ranks=2 --parallel.pipeline=2"]

An image-and-text family trains on chats with pictures, and with its vision encoder unfrozen.
Stock transformers sees each document alone. Compared are the loss and the gradient's norm of one
step, the `eval_loss` after it, and the same loss of the reopened export. The run loses a rank
twice, and must have the bits of one that does not.
"""

import argparse
import collections
import fnmatch
import json
import multiprocessing
import os
import string
import sys
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
import torch._dynamo  # Here and below, what each rank would import after it is forked.
import torch.nn.functional as F
import transformers
import yaml

import faults
import picture_chats
import shardwise._cli.launch
import shardwise._train.run  # noqa: F401
from shardwise._cli.main import main as shardwise_main
from shardwise._utils.input_errors import first_line
from tiny_models import CAUSAL_FAMILIES, tiny_config, tiny_model
from training import failures_of, results_of
from vision_models import VISION_FAMILIES

SEQ_LEN = 48
# On both sides of the tiny models' thresholds, and of a row's length.
LENGTHS = {"train": [5, 41, 9, 27, 11, 61, 4, 19, 7], "eval": [6, 33, 10, 55, 21, 3]}
LR = picture_chats.LR
WITH_PICTURES = "+pictures"
ALL_FAMILIES = [*CAUSAL_FAMILIES, *(family + WITH_PICTURES for family in VISION_FAMILIES)]
VERDICTS = "right", "refused", "wrong", "crashed", "unbuilt"
_TOLERANCES = {"float32": 2e-5, "bfloat16": 1e-2}
_LETTERS = string.ascii_letters  # The tokens from 1 on. Token 0 ends a document.
_TIME_LIMIT = 300
_FORK = multiprocessing.get_context("fork")


class Result(NamedTuple):
    verdict: str
    detail: str


def documents_of(split):
    """As pairs of a prompt and a completion. Tokens repeat, as in real text."""
    generator = torch.Generator().manual_seed(len(split))
    texts = (torch.randint(8, 40, (n - 1,), generator=generator).tolist() for n in LENGTHS[split])
    return [(text[: 1 + len(text) // 4], text[1 + len(text) // 4 :]) for text in texts]


def write_project(folder, family, dtype="float32", **changes):
    """Its one step takes all documents. `changes` go to the model's config."""
    vocabulary = {"<|endoftext|>": 0} | {letter: n for n, letter in enumerate(_LETTERS, 1)}
    transformers.GPT2Tokenizer(vocabulary, merges=[]).save_pretrained(folder / "model")
    model = tiny_model(family, **changes)
    model.save_pretrained(folder / "model")
    if type(model.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        # The model has kept only the text's part of its config, which does not open by itself.
        tiny_config(family, **changes).save_pretrained(folder / "model")
    for split in LENGTHS:
        with (folder / f"{split}.jsonl").open("w") as file:
            for pair in documents_of(split):
                prompt, completion = ("".join(_LETTERS[n - 1] for n in part) for part in pair)
                print(json.dumps({"prompt": prompt, "completion": completion}), file=file)
    recipe = {
        "model": {"name": "model", "dtype": dtype},
        "data": {"path": "train.jsonl", "eval_path": "eval.jsonl", "seq_len": SEQ_LEN},
        "train": {"global_batch": 8, "micro_batch": 2, "clip": None},
        "optimizer": {"lr": LR, "weight_decay": 0},
        "output": "out",
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "recipe.yaml"


def has_pictures(folder):
    return (folder / "pictures").exists()


def mean_loss(model, folder, split):
    if has_pictures(folder):
        return picture_chats.mean_loss(model, folder, split)
    losses = []
    for prompt, completion in documents_of(split):
        ids = torch.tensor([*prompt, *completion, 0])
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1].float()
        losses.append(F.cross_entropy(logits, ids[1:], reduction="none")[len(prompt) - 1 :])
    return torch.cat(losses).mean()


def reopened(folder, name, dtype):
    if has_pictures(folder):
        return picture_chats.reopened(folder / name, dtype)
    return transformers.AutoModelForCausalLM.from_pretrained(folder / name, dtype=dtype)


def stock_metrics(folder, dtype="float32", is_frozen=lambda _name: False):
    model = reopened(folder, "model", dtype).train()
    # Loading thaws what a family has frozen, such as a table of sinusoids.
    with torch.device("meta"):
        built = type(model)(model.config)
    for name, weight in built.named_parameters():
        model.get_parameter(name).requires_grad_(weight.requires_grad and not is_frozen(name))
    loss = mean_loss(model, folder, "train")
    loss.backward()
    gradients = [weight.grad.float() for weight in model.parameters() if weight.grad is not None]
    metrics = {"loss": loss.item(), "grad_norm": torch.nn.utils.get_total_norm(gradients).item()}
    torch.optim.AdamW(model.parameters(), LR, weight_decay=0).step()
    with torch.no_grad():
        return metrics | {"eval_loss": mean_loss(model.eval(), folder, "eval").item()}


@torch.no_grad()
def differences(folder, expected, dtype="float32"):
    """Between a finished run and stock transformers."""
    [line] = map(json.loads, (folder / "out/metrics.jsonl").read_text().splitlines())
    found = {key: line[key] for key in expected}
    found["export"] = mean_loss(reopened(folder, "out/model", dtype), folder, "eval").item()
    expected = expected | {"export": expected["eval_loss"]}
    # The update divides by gradients, and so magnifies the rounding in the smallest.
    tolerances = dict.fromkeys(found, 5 * _TOLERANCES[dtype]) | {"loss": _TOLERANCES[dtype]}
    return [
        f"{key} {value} is not {expected[key]}"
        for key, value in found.items()
        if value is None or not abs(value - expected[key]) <= tolerances[key] * expected[key]
    ]


def _run_command(folder, ranks, overrides, losses=()):
    """Returns the exit code and the printed lines. A rank is lost at each place in `losses`."""

    def launch():
        log = (folder / "command.log").open("w")
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
        os.environ["XDG_CACHE_HOME"] = str(folder)
        faults.follow_steps()
        for place in losses:
            faults.Fault(place, 1, marks=folder)()
        arguments = [str(folder / "recipe.yaml"), f"--nproc={ranks}", *overrides]
        sys.exit(shardwise_main(["train", *arguments]))

    process = _FORK.Process(target=launch)
    process.start()
    process.join(_TIME_LIMIT)
    process.kill()
    return process.exitcode, (folder / "command.log").read_text().splitlines() or [""]


def try_family(family, folder, ranks, dtype, overrides):
    try:
        if family.endswith(WITH_PICTURES):
            picture_chats.write_project(folder, family.removesuffix(WITH_PICTURES), dtype)
            overrides = ["--model.freeze=[]", *overrides]
        else:
            write_project(folder, family, dtype)
        expected = stock_metrics(folder, dtype)
    except Exception as error:
        return Result("unbuilt", first_line(error))
    code, lines = _run_command(folder, ranks, overrides, ["a collective", "evaluation"])
    if code != 0:
        return Result("refused" if code == 2 else "crashed", _last_error(lines))
    try:
        problems = differences(folder, expected, dtype)
    except Exception as error:
        problems = [f"the export does not run: {first_line(error)}"]
    _run_command(folder, ranks, [*overrides, f"--output={folder / 'whole'}", "--max-restarts=0"])
    if results_of(folder / "out") != results_of(folder / "whole"):
        problems.append("an unbroken run has other bits")
    notes = [line.removeprefix("note").strip() for line in lines if line.startswith("note")]
    sources = {failure["state_from"] for failure in failures_of(folder / "out")} - {"memory"}
    notes += [f"a lost rank sends it back to the {source}" for source in sources]
    return Result("wrong" if problems else "right", "; ".join(problems + notes))


def _last_error(lines):
    return next((line for line in reversed(lines) if "error" in line.lower()), lines[-1])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options go to the command.", allow_abbrev=False
    )
    parser.add_argument("families", nargs="*", help="names or globs (default: all)")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--dtype", choices=_TOLERANCES, default="float32")
    parser.add_argument("--keep", type=Path, help="a new folder to leave the runs and logs in")
    arguments, overrides = parser.parse_known_args()
    families = [
        one
        for name in arguments.families or ["*"]
        for one in fnmatch.filter(ALL_FAMILIES, name) or [name]
    ]
    if unknown := set(families) - set(ALL_FAMILIES):
        parser.error(f"transformers has no family {', '.join(sorted(unknown))}")

    # A process with a pool of threads cannot be forked.
    torch.set_num_threads(1)
    os.environ |= {"TOKENIZERS_PARALLELISM": "false", "CUDA_VISIBLE_DEVICES": ""}
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    counts = collections.Counter()
    for family in families:
        with tempfile.TemporaryDirectory() as scratch:
            folder = (arguments.keep or Path(scratch)) / family
            folder.mkdir(parents=True)
            result = try_family(family, folder, arguments.ranks, arguments.dtype, overrides)
        counts[result.verdict] += 1
        print(f"{family:34}{result.verdict:9}{result.detail}".rstrip(), flush=True)
    summary = ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS)
    print(summary.replace("unbuilt", "could not be built by stock transformers"))
    return 1 if counts["wrong"] or counts["crashed"] else 0


if __name__ == "__main__":
    sys.exit(main())
