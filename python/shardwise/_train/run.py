"""What each rank does, from a checked recipe to the exported model."""

import contextlib
import math
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
import yaml

import shardwise as sw
from shardwise._models.adapters import lora
from shardwise._models.export import carried
from shardwise._models.export.export import export
from shardwise._models.loading import starting
from shardwise._parallelize import layout
from shardwise._train import identity, output, overview, probe
from shardwise._train.checkpoints import Checkpoints
from shardwise._train.inputs import Inputs
from shardwise._train.problems import StoppedError, on_every_rank, say
from shardwise._train.progress import Progress
from shardwise._train.recipe import Recipe
from shardwise._train.report import Report, StepMetrics
from shardwise._train.steps import Trainer, learning_rate
from shardwise._train.stopping import StopRequest, deferred_signals
from shardwise.errors import InputError

# A run stops if it skips this many of so many steps.
_SKIP_LIMIT, _SKIP_WINDOW = 5, 20


def dry_run(recipe: Recipe, ranks: int, device_type: str) -> None:
    recipe, beginning = identity.settled(recipe)
    with on_every_rank():
        inputs = Inputs.open(recipe, beginning.date, ranks, device_type, reads_weights=False)
    probe.check_needs_no_encoder(inputs.source.config)
    say(yaml.safe_dump(inputs.recipe.model_dump(mode="json"), sort_keys=False))
    say(overview.describe(inputs, ranks, device_type))
    say(overview.samples(inputs))


def train(recipe: Recipe, device: torch.device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if rank > 0:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
    with contextlib.ExitStack() as cleanup:
        with on_every_rank():
            if rank == 0:
                cleanup.enter_context(output.claimed(recipe.output))
                output.check_is_resumable(recipe.output)
        recipe, beginning = identity.settled(recipe)
        with on_every_rank():
            inputs = Inputs.open(recipe, beginning.date, ranks, device.type)
        recipe = inputs.recipe
        probe.check_needs_no_encoder(inputs.source.config)
        say(overview.describe(inputs, ranks, device.type))

        placed = layout.parallelize(inputs.model, recipe.parallel, inputs.dtype, device.type)
        inputs.model.to_empty(device=device)
        trainer = Trainer(inputs.model, recipe, placed)
        checkpoints = Checkpoints(inputs, beginning, trainer.optimizer, device)
        cleanup.callback(checkpoints.close)
        progress = checkpoints.resume() or _start(recipe, inputs)
        _carry(recipe, inputs, progress.step)
        checkpoints.prune()
        trainer.probe(inputs.corpus.take(range(min(len(inputs.corpus), probe.ROWS))))
        if note := probe.NOTES.get(trainer.batching):
            say(f"note    {note}")

        steps = inputs.sampler.last_step(progress)
        stop = cleanup.enter_context(deferred_signals())
        report = None
        with on_every_rank():
            if rank == 0:
                report = Report(recipe.output, progress.step, steps)
        with contextlib.closing(report) if report else contextlib.nullcontext():
            _Loop(inputs, steps, trainer, checkpoints, report, stop).run(progress)
        _export(recipe.output, steps)


def _start(recipe: Recipe, inputs: Inputs) -> Progress:
    with on_every_rank():
        starting.load(inputs.model, inputs.source)
    if inputs.source.adapter is None:
        lora.initialise_adapters(inputs.model, recipe.train.seed)
    torch.manual_seed(recipe.train.seed + dist.get_rank())  # Each has its own samples to drop out.
    return Progress()


def _carry(recipe: Recipe, inputs: Inputs, step: int) -> None:
    resumed = output.checkpoint_of(recipe.output, step) if step > 0 else None
    data = [path for origin in inputs.origins if origin for path in (origin.path, *origin.files)]
    with on_every_rank():
        if dist.get_rank() == 0:
            for note in carried.attach(inputs.model, inputs.source, recipe.output, data, resumed):
                say(f"note    {note}")


def _export(folder: Path, steps: int) -> None:
    if sw.lifecycle.exchange(dist.get_rank() == 0 and output.is_exported(folder, steps))[0]:
        say(f"done    all {steps} steps, and {folder / 'model'} has the result")
        return
    checkpoint, previous = output.checkpoint_of(folder, steps), output.exported_files(folder)
    written = export(checkpoint, folder / "model", folder / "adapter", previous=previous)
    if dist.get_rank() == 0:
        output.note_export(folder, steps, written)
    say(f"saved   {folder / 'model'}")


class _Loop:
    def __init__(
        self,
        inputs: Inputs,
        steps: int,
        trainer: Trainer,
        checkpoints: Checkpoints,
        report: Report | None,
        stop: StopRequest,
    ) -> None:
        self._recipe = inputs.recipe
        self._steps = steps
        self._inputs = inputs
        self._trainer = trainer
        self._checkpoints = checkpoints
        self._report = report
        self._stop = stop

    def run(self, progress: Progress) -> None:
        """Ends with the last step saved."""
        while progress.step < self._steps:
            metrics = self._step(progress)
            metrics.peak_memory, signal, is_writing = self._largest_of_any_rank(
                sw.accelerator.max_memory_allocated(),
                self._stop.signal,
                self._checkpoints.is_writing(),
            )
            if self._report is not None:
                self._report.record(metrics)
            self._check_for_divergence(progress, metrics.skipped)
            if not is_writing:
                self._checkpoints.wait()
            if signal or self._is_due(progress.step, self._recipe.checkpoint.every):
                if self._report is not None:
                    self._report.sync()
                self._checkpoints.save(progress)
            if signal and progress.step < self._steps:
                self._checkpoints.wait()
                raise StoppedError(signal, progress.step)
        self._checkpoints.wait()

    def _is_due(self, step: int, every: int | None) -> bool:
        return step == self._steps or (every is not None and step % every == 0)

    def _step(self, progress: Progress) -> StepMetrics:
        settings, corpus = self._recipe.train, self._inputs.corpus
        start = time.perf_counter()
        batch = corpus.take(self._inputs.sampler.next_batch(progress))
        progress.step += 1
        progress.rows += len(batch)
        lr = learning_rate(self._recipe.optimizer, progress.step, self._steps)
        outcome = self._trainer.step(batch, lr)
        metrics = StepMetrics(
            progress.step,
            epoch=progress.rows / len(corpus),
            lr=lr,
            tokens_per_s=int((batch >= 0).sum()) / (time.perf_counter() - start),
            skipped=not math.isfinite(outcome.grad_norm),
            **outcome._asdict(),
        )
        if self._inputs.eval_corpus and self._is_due(progress.step, settings.eval_every):
            metrics.eval_loss = self._trainer.evaluate(self._inputs.eval_corpus)
        return metrics

    def _largest_of_any_rank(self, *values: int) -> list[int]:
        largest = torch.tensor(values, device=self._trainer.device)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        return largest.tolist()

    def _check_for_divergence(self, progress: Progress, is_skipped: bool) -> None:
        recent = progress.recent_skips = [*progress.recent_skips, is_skipped][-_SKIP_WINDOW:]
        # A run may be too short to reach the limit.
        ends_badly = progress.step == self._steps and 2 * sum(recent) > len(recent)
        if sum(recent) >= _SKIP_LIMIT or ends_badly:
            raise InputError(
                f"training diverged at step {progress.step}: {sum(recent)} of the last "
                f"{len(recent)} steps had a non-finite gradient; lower optimizer.lr (now "
                f"{self._recipe.optimizer.lr})"
            )
