"""The text of a run's model card: what was trained, its figures, and the recipe."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from shardwise._models.adapters import lora
from shardwise._models.export import model_card
from shardwise._models.export.model_card import ModelCard
from shardwise._train import output
from shardwise._train.inputs import Inputs
from shardwise._train.progress import Progress
from shardwise._utils.text import printable

_MOST_EVALUATIONS = 20


def of_run(inputs: Inputs, progress: Progress, step: int) -> ModelCard:
    """`step` is the one whose weights are exported."""
    source, summary = inputs.source, inputs.corpus.summary
    commit = source.commits.get(source.name)
    origin = _code(_public(source.name)) + (f" at commit {_code(commit)}" if commit else "")
    method = " with LoRA" * lora.has_adapters(inputs.model)
    verb = (
        "Trained from scratch, with the config of"
        if source.is_random
        else f"Fine-tuned{method} from"
    )
    epochs = inputs.epochs_in(progress.rows)
    recipe = yaml.safe_dump(_public(inputs.recipe.model_dump(mode="json")), sort_keys=False)
    fence = "`" * max(_longest_ticks(recipe) + 1, 3)
    paragraphs = [
        f"# {_code(inputs.recipe.output.name)}",
        f"{verb} {origin}, with Shardwise. It took {progress.step:,} steps, or {epochs:.2f} epochs "
        f"of {summary.documents:,} documents with {summary.tokens:,} tokens, of which "
        f"{summary.labels:,} are learnt. These are the weights after step {step:,}.",
        "## Results",
        _table_of_losses(inputs.recipe.output, progress, step),
        "## Recipe",
        "Paths are cut to their last parts.",
        f"{fence}yaml\n{recipe}{fence}\n",
    ]
    base_model = source.name if commit and not source.is_random else None
    of_base = source.repository.find(model_card.NAME) if source.repository else None
    return ModelCard("\n\n".join(paragraphs), base_model, of_base)


def _table_of_losses(folder: Path, progress: Progress, exported: int) -> str:
    evaluated = list(output.eval_losses_in(folder, progress.eval_data_since))
    shown = {*evaluated[:: len(evaluated) // _MOST_EVALUATIONS + 1], 1, exported, progress.step}
    rows = [("Step", "Training loss", "Evaluation loss"), ("---",) * 3]
    if progress.baseline is not None:
        rows.append(("Before training (baseline)", "", f"{progress.baseline:.4f}"))
    for line in (line for line in output.metrics_in(folder) if line["step"] in shown):
        step = line["step"]
        losses = line["loss"], line["eval_loss"] if step in evaluated else None
        loss, eval_loss = ("" if one is None else f"{one:.4f}" for one in losses)
        rows.append((f"{step:,}{' (these weights)' * (step == exported)}", loss, eval_loss))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _public(value: Any) -> Any:
    """Cuts the paths in `value` to their last parts, since a card gets published."""
    if isinstance(value, dict):
        return {key: _public(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_public, value))
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value


def _code(text: str) -> str:
    """Quotes a name so that Markdown shows it as it is."""
    escaped = printable(json.dumps(text, ensure_ascii=False)[1:-1])
    ticks = "`" * (_longest_ticks(escaped) + 1)
    return f"`{escaped}`" if len(ticks) == 1 else f"{ticks} {escaped} {ticks}"


def _longest_ticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
