"""What a checkpoint records of its run, and whether a recipe is still that of the run."""

import datetime
import json
import operator
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from shardwise._compat import NAME_OR_PATH
from shardwise._data.settings import Data
from shardwise._distributed.agreement import all_gather_values, on_every_rank
from shardwise._models.export import export
from shardwise._models.files.tokenizer_files import TEMPLATE
from shardwise._train import output
from shardwise._train.inputs import Inputs, default_rate
from shardwise._train.progress import Progress
from shardwise._train.recipe import Optimizer, Recipe, Train
from shardwise._utils.text import listed
from shardwise.errors import InputError

KEY = "run"  # The record is under this key in a checkpoint's `extra`.
FORMAT = 2

# A run cannot change these keys, since its saved state would then mean something else.
_FIXED = (
    "model.init",
    "model.lora",
    "model.quantize",
    "model.freeze",
    "model.processor",
    "data.seq_len",
    "train.global_batch",
    "train.seed",
    "optimizer.name",
)
# A run may change these keys, although that changes its results from then on.
_NOTED = (
    *("model.dtype", "train.clip", "train.balancing_loss"),
    *("optimizer.lr", "optimizer.weight_decay", "optimizer.betas", "optimizer.eps"),
    *("optimizer.schedule", "optimizer.warmup", "optimizer.decay", "optimizer.min_lr"),
)
_LENGTH = ("train.epochs", "train.steps")

_DEFAULTS = {
    "data.overlong": Data.model_fields["overlong"].default,
    **{f"train.{name}": value for name, value in Train()},
    **{f"optimizer.{name}": value for name, value in Optimizer()},
}
_DEFAULTS_OF_FORMAT_1 = {
    "data.overlong": "truncate",
    "train.epochs": None,
    "train.steps": 20,
    "train.micro_batch": 2,
    "optimizer.lr": 1e-4,
}
# What a run did whose release had no such key.
_BEFORE_THE_KEY = {
    "model.init": "pretrained",
    "model.freeze": [],
    "optimizer.betas": [0.9, 0.999],
    "optimizer.eps": 1e-8,
    "optimizer.decay": 0.2,
    "optimizer.min_lr": 0.0,
}

Identity = dict[str, Any]


class RunStart(NamedTuple):
    """What is fixed when a run begins, so that it resumes alike on any day and in any release."""

    date: datetime.date
    defaults: dict[str, Any]
    revisions: dict[str, str | None]  # The models on the hub are taken at these.
    # What the planner has chosen, and for how many ranks. Earlier releases recorded no count.
    chosen: dict[str, Any]
    ranks: int | None = None

    def chosen_for(self, ranks: int) -> dict[str, Any]:
        return self.chosen if self.ranks in (None, ranks) else {}


def with_run_defaults(recipe: Recipe) -> tuple[Recipe, RunStart]:
    """The recipe with its run's own defaults for the keys that it leaves out. Collective."""
    with on_every_rank(InputError):
        saved = _newest_in(recipe.output)
    asked = {recipe.model.name: recipe.model.revision}
    start = RunStart(datetime.date.today(), _DEFAULTS, asked, {})
    if saved is not None:
        # Another revision is looked up, and refused later unless it is the run's own commit.
        is_same = saved["recipe"]["model"].get("revision") == recipe.model.revision
        commits = saved.get("commits", {})
        revisions = asked | commits if is_same or recipe.model.revision is None else commits | asked
        began = datetime.date.fromisoformat(saved["began"])
        rows = {"train.micro_batch": saved["recipe"]["train"]["micro_batch"]}
        chosen = saved.get("chosen", rows), saved.get("ranks")
        start = RunStart(began, saved["defaults"], revisions, *chosen)
    start = all_gather_values(start)[0]

    def is_given(key: str) -> bool:
        section, name = key.split(".")
        is_auto = key == "optimizer.lr" and recipe.optimizer.lr == "auto"
        return name in getattr(recipe, section).model_fields_set and not is_auto

    left_out = {key: value for key, value in start.defaults.items() if not is_given(key)}
    if any(map(is_given, _LENGTH)):
        left_out = {key: value for key, value in left_out.items() if key not in _LENGTH}
    if saved is not None and recipe.model.freeze == "auto":
        left_out["model.freeze"] = saved["recipe"]["model"].get("freeze", [])
    if saved is not None and recipe.data.seq_len == "auto":
        left_out["data.seq_len"] = saved["recipe"]["data"]["seq_len"]
    return recipe.with_values(left_out), start


def _newest_in(folder: Path) -> Identity | None:
    if (reader := output.newest_manifest(folder)) is None:
        return None
    try:
        saved: Identity = reader.value(dict(reader.manifest["extra"]["dict"])[KEY])
    except (KeyError, TypeError):  # It is not the trainer's, which resuming refuses.
        return None
    if saved.get("format", 1) > FORMAT:
        raise InputError(
            f"{reader.folder} has run format {saved['format']}, and this release reads up to "
            f"{FORMAT}; upgrade shardwise"
        )
    return saved if "format" in saved else _of_format_1(saved, folder, reader.folder)


def _of_format_1(saved: Identity, folder: Path, checkpoint: Path) -> Identity:
    """A run in format 1 recorded no date, so this reads it from the names of its event files."""
    events = [file.name for file in folder.iterdir() if output.EVENTS.fullmatch(file.name)]
    times = [float(name.split(".")[3]) for name in events] or [checkpoint.stat().st_mtime]
    began = datetime.date.fromtimestamp(min(times)).isoformat()
    return saved | {"began": began, "defaults": _DEFAULTS | _DEFAULTS_OF_FORMAT_1}


def identity_of(inputs: Inputs, start: RunStart) -> Identity:
    """Data goes by its tokens and a model by either of its paths, so that folders may move."""
    recipe, name = inputs.recipe, inputs.recipe.model.name
    names = [name, os.path.relpath(name, recipe.output)] if Path(name).is_absolute() else [name]
    defaults = dict(start.defaults)
    if defaults["optimizer.lr"] == "auto":
        defaults["optimizer.lr"] = default_rate(recipe, inputs.source)
    return {
        "format": FORMAT,
        "began": start.date.isoformat(),
        "defaults": defaults,
        "recipe": recipe.model_dump(mode="json"),
        "chosen": start.chosen,
        "ranks": start.ranks,
        "model": names,
        "commits": inputs.source.commits,
        "config": json.loads(inputs.source.config.to_json_string(use_diff=False)),
        "data": inputs.corpus.summary.fingerprint,
        "shares": inputs.sampler.mixture.shares,
        "eval_data": inputs.eval_corpus.summary.fingerprint if inputs.eval_corpus else None,
    }


class _Runs(NamedTuple):
    """A run as its checkpoint has it, and as the recipe has it now."""

    saved: Identity
    now: Identity

    def values(self, key: str) -> list[Any]:
        section, name = key.split(".")
        return [one["recipe"][section].get(name, _BEFORE_THE_KEY.get(key)) for one in self]

    def difference(self, key: str) -> str:
        return "{} was {} and is now {}".format(key, *self.values(key))

    def differences(self, keys: tuple[str, ...]) -> list[str]:
        return [self.difference(key) for key in keys if operator.ne(*self.values(key))]


def changes(
    extra: dict[str, Any], now: Identity, inputs: Inputs, checkpoint: Path, progress: Progress
) -> list[str]:
    """Returns the changes that the run can go on with, and raises for the others. Collective."""
    runs = _Runs(extra[KEY], now)
    steps_left = inputs.sampler.last_step(progress.step, progress.rows) - progress.step
    mismatches, notes = [*_model_changes(runs, inputs), *runs.differences(_FIXED)], []
    if not mismatches and _has_same_records_as_in_format_1(runs, extra, inputs):
        notes.append(
            "the release that began this run cut records, or gave them other tokens or labels; "
            "it goes on with the right ones, so its losses differ from here on"
        )
    elif not mismatches:
        mismatches += _data_changes(runs)
    if steps_left < 0:
        [key] = (key for key in _LENGTH if runs.values(key)[1] is not None)
        epochs = inputs.epochs_in(progress.rows)
        done = progress.step if key == "train.steps" else f"{epochs:.2f}"
        mismatches.append(f"{key} is {runs.values(key)[1]}, but {done} are done")
    if mismatches:
        raise InputError(
            f"the recipe does not fit the checkpoint {checkpoint}: {'; '.join(mismatches)}. "
            "Change it back, or choose another folder with --output=..."
        )

    settings = [*runs.differences(_NOTED), *_config_changes(runs.saved["config"], now["config"])]
    if has_other_eval_data(runs.saved, now):
        settings.append("data.eval_path gives other tokens than it did")
    if settings and steps_left == 0:
        raise InputError(
            f"nothing was trained, because the run in {inputs.recipe.output} is finished; but "
            f"{'; '.join(settings)}. To train with that, choose another folder with --output=..., "
            "or raise train.epochs or train.steps to go on from here"
        )
    return [*runs.differences(_LENGTH), *settings, *notes] if steps_left else []


def has_other_eval_data(saved: Identity, now: Identity) -> bool:
    return now["eval_data"] not in (None, saved.get("eval_data", now["eval_data"]))


def _model_changes(runs: _Runs, inputs: Inputs) -> Iterator[str]:
    # A base model has been recognised by its checksum, wherever it is.
    is_known = inputs.base is not None and inputs.source.adapter is None
    if not is_known and not set(runs.saved["model"]) & set(runs.now["model"]):
        yield runs.difference("model.name")
    for name, commit in runs.saved.get("commits", {}).items():
        if (asked := runs.now["commits"].get(name, commit)) != commit:
            yield f"'{name}' was at commit {commit}, and model.revision is {asked}"


def _has_same_records_as_in_format_1(runs: _Runs, extra: dict[str, Any], inputs: Inputs) -> bool:
    """Whether the tokens differ only because the run's release read them otherwise. Collective."""
    saved, now = runs
    return (
        "format" not in saved
        and saved["data"] != now["data"]
        and inputs.fingerprint_in_format_1(_template_in(extra)) == saved["data"]
    )


def _data_changes(runs: _Runs) -> Iterator[str]:
    saved, now = runs
    if saved["data"] != now["data"]:
        before, after = map(_paths_in, runs.values("data.path"))
        since = "than it did" if before == after else f"than {before} did"
        yield from runs.differences(("data.limit", "data.eval_fraction"))
        yield f"data.path, {after}, gives other tokens {since}"
    elif saved.get("shares", now["shares"]) != now["shares"]:
        weights = map(_weights_in, runs.values("data.path"))
        yield "the weights in data.path were {} and are now {}".format(*weights)


def _paths_in(sources: str | list[dict[str, Any]]) -> str:
    return sources if isinstance(sources, str) else listed(entry["path"] for entry in sources)


def _weights_in(sources: str | list[dict[str, Any]]) -> list[float | None]:
    return [None] if isinstance(sources, str) else [entry["weight"] for entry in sources]


def _template_in(extra: dict[str, Any]) -> str | None:
    file = extra.get(export.TOKENIZER, {}).get(TEMPLATE)
    return None if file is None else file.numpy().tobytes().decode()


def _config_changes(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """A new release of transformers may have other keys, which is no change."""
    keys = sorted((saved.keys() & now.keys()) - {"transformers_version", NAME_OR_PATH})
    return [
        f"{key} in the model's config was {saved[key]} and is now {now[key]}"
        for key in keys
        if saved[key] != now[key]
    ]
