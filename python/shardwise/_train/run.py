"""What each rank does, from a checked recipe to the exported model."""

import math
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
import yaml

import shardwise as sw
from shardwise._train import sharding
from shardwise._train.batches import IGNORED, pack, shuffled_batches
from shardwise._train.export import export
from shardwise._train.problems import InputError, on_every_rank
from shardwise._train.recipe import Recipe
from shardwise._train.report import Report, StepMetrics
from shardwise._train.source import Source
from shardwise._train.steps import Trainer, learning_rate
from shardwise._train.weights import load_weights


@dataclass(frozen=True)
class Inputs:
    """All that a recipe names but the weights."""

    source: Source
    model: transformers.PreTrainedModel  # On the meta device at first.
    dtype: torch.dtype  # What it computes in.
    rows: torch.Tensor
    eval_rows: torch.Tensor | None

    @classmethod
    def open(cls, recipe: Recipe, ranks: int, device_type: str) -> "Inputs":
        source = Source.open(recipe.model.name)
        seq_len = recipe.data.seq_len
        config = source.config.get_text_config()
        limit = getattr(config, "max_position_embeddings", getattr(config, "max_seq_len", None))
        if limit is not None and 0 < limit < seq_len:
            raise InputError(
                f"data.seq_len is {seq_len}, but '{source.name}' takes at most {limit}"
            )
        dtype = sharding.compute_dtype(recipe.model.dtype, device_type)
        model = source.build_on_meta(dtype)
        if ranks > 1:
            sharding.check_no_layer_drop(model)
        if recipe.memory.recompute:
            sharding.enable_recomputation(model)
        vocabulary = len(model.get_input_embeddings().get_parameter("weight"))

        def rows_of(path: Path) -> torch.Tensor:
            rows = pack(path, source.tokenizer, seq_len)
            if rows.max() >= vocabulary:
                raise InputError(
                    f"the tokenizer gives token {int(rows.max())} for {path}, but the model has "
                    f"only {vocabulary} tokens; they do not belong together"
                )
            return rows

        eval_path = recipe.data.eval_path
        eval_rows = None if eval_path is None else rows_of(eval_path)
        return cls(source, model, dtype, rows_of(recipe.data.path), eval_rows)

    def describe(self, recipe: Recipe, ranks: int, device_type: str) -> str:
        replicate, shard = recipe.parallel.mesh_shape(ranks)
        epochs = recipe.train.steps * recipe.train.global_batch / len(self.rows)
        return (
            f"model   {self.source.name}: {self.model.num_parameters():,} parameters, "
            f"computing in {str(self.dtype).removeprefix('torch.')}\n"
            f"data    {int((self.rows != IGNORED).sum()):,} tokens in {len(self.rows):,} rows of "
            f"{recipe.data.seq_len}; {recipe.train.steps} steps are {epochs:.2f} epochs\n"
            f"layout  {ranks} {device_type} rank(s): replicate {replicate}, shard {shard}"
        )


def dry_run(recipe: Recipe, ranks: int, device_type: str) -> None:
    with on_every_rank():
        inputs = Inputs.open(recipe, ranks, device_type)
    if dist.get_rank() == 0:
        print(yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False))
        print(inputs.describe(recipe, ranks, device_type))


def train(recipe: Recipe, device: torch.device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if rank > 0:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
    with on_every_rank():
        inputs = Inputs.open(recipe, ranks, device.type)
        stored = inputs.source.open_weights()
    transformers.logging.disable_progress_bar()

    model = inputs.model
    replicate, shard = recipe.parallel.mesh_shape(ranks)
    mesh = sw.init_device_mesh(device.type, (replicate, shard) if replicate > 1 else (shard,))
    sharding.shard(model, mesh, inputs.dtype, recipe.parallel.pooled)
    model.to_empty(device=device)
    with on_every_rank():
        unused = load_weights(model, stored)
    del stored  # Unmaps the files.

    report = None
    try:
        with on_every_rank():
            if rank == 0:
                print(inputs.describe(recipe, ranks, device.type), flush=True)
                if unused:
                    print(f"warning the model has no place for the stored weights {unused}")
                report = Report(recipe.output, recipe.train.steps)
        torch.manual_seed(recipe.train.seed + rank)  # Ranks have their own samples to drop out.
        _run_steps(recipe, inputs, device, report)
    finally:
        if report is not None:
            report.close()

    export(model, inputs.source, recipe.output / "model")
    if rank == 0:
        print(f"saved   {recipe.output / 'model'}", flush=True)


class _Divergence:
    """Stops a run that keeps skipping its steps."""

    WINDOW = 20
    LIMIT = 5

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._recent: deque[bool] = deque(maxlen=self.WINDOW)

    def note(self, metrics: StepMetrics) -> None:
        self._recent.append(metrics.skipped)
        skips, steps = sum(self._recent), len(self._recent)
        # A run may be too short to reach the limit.
        ends_badly = metrics.step == self._recipe.train.steps and 2 * skips > steps
        if skips >= self.LIMIT or ends_badly:
            raise InputError(
                f"training diverged at step {metrics.step}: {skips} of the last {steps} steps had "
                f"a non-finite gradient; lower optimizer.lr (now {self._recipe.optimizer.lr})"
            )


def _run_steps(recipe: Recipe, inputs: Inputs, device: torch.device, report: Report | None) -> None:
    settings = recipe.train
    trainer = Trainer(inputs.model, recipe, device)
    divergence = _Divergence(recipe)
    batches = shuffled_batches(inputs.rows, settings.global_batch, settings.seed)
    for step, batch in zip(range(1, settings.steps + 1), batches, strict=False):
        lr = learning_rate(recipe.optimizer, step, settings.steps)
        start = time.perf_counter()
        loss, norm = trainer.step(batch, lr)
        speed = int((batch != IGNORED).sum()) / (time.perf_counter() - start)
        skipped = not math.isfinite(norm)
        eval_loss = None
        is_due = step == settings.steps or step % (settings.eval_every or settings.steps) == 0
        if inputs.eval_rows is not None and is_due:
            eval_loss = trainer.evaluate(inputs.eval_rows)
        metrics = StepMetrics(step, loss, norm, lr, speed, _peak_memory(device), skipped, eval_loss)
        if report is not None:
            report.record(metrics)
        divergence.note(metrics)


def _peak_memory(device: torch.device) -> int:
    peak = torch.tensor(sw.accelerator.max_memory_allocated(), device=device)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return int(peak)
