"""The steps of a run, with its evaluations, checkpoints and reasons to stop."""

import math
import time
from dataclasses import dataclass
from signal import SIGHUP

from shardwise import accelerator
from shardwise._data.corpus import Corpus
from shardwise._data.errors import LostPictureError
from shardwise._data.prefetching import Prefetcher
from shardwise._distributed.agreement import all_gather_values
from shardwise._train.checkpoints import Checkpoints
from shardwise._train.events import Announcer, Event, Reply
from shardwise._train.inputs import Inputs
from shardwise._train.progress import Progress, schedule_for
from shardwise._train.report import Report, StepMetrics
from shardwise._train.signals import StopRequest
from shardwise._train.trainer import Trainer
from shardwise._train.utilization import Utilization
from shardwise.errors import InputError

# A run stops if it skips too many of its recent steps, since it is no longer learning.
_SKIP_LIMIT, _SKIP_WINDOW = 5, 20


@dataclass
class Loop:
    inputs: Inputs
    steps: int
    trainer: Trainer
    utilization: Utilization
    checkpoints: Checkpoints
    report: Report | None  # Only the first rank has one.
    stop: StopRequest
    announcer: Announcer
    prefetcher: Prefetcher | None  # Only data with pictures has one.
    _has_listener: bool = False
    _lowest_loss: float = math.inf
    _saved_step: int = 0

    def __post_init__(self) -> None:
        self._schedule = schedule_for(self.inputs.recipe.optimizer, self.steps)

    def run(self, progress: Progress) -> int:
        """Trains until the run ends or is stopped, and saves the last step that it took.

        Returns the signal that has cut the run short, or 0.
        """
        self._has_listener = all_gather_values(self.announcer.listener is not None)[0]
        if (best := self.checkpoints.best()) is not None:
            self._lowest_loss = best[1]
        self._saved_step = progress.step
        try:
            signal = self._take_steps(progress)
        except LostPictureError:
            self._checkpoint(progress)
            self.checkpoints.wait()
            raise
        self.checkpoints.wait()
        return signal if progress.step < self.steps else 0

    def _take_steps(self, progress: Progress) -> int:
        signal, reply = 0, Reply.GO_ON
        self._prefetch(progress.step, progress.rows)
        while progress.step < self.steps and not (signal or reply):
            metrics = self._step(progress)
            metrics.peak_memory, signal, is_rate_due = self._largest_of_any_rank(
                accelerator.max_memory_allocated(), self.stop.signal, self.utilization.is_due()
            )
            if is_rate_due:
                self.utilization.measure()
            reply = self._record(metrics)
            self._check_for_divergence(progress, metrics.skipped)
            if reply == Reply.ABORT:
                signal = signal or SIGHUP  # The caller has hung up, as a terminal may.
            is_best = self._is_best_so_far(metrics.eval_loss)
            is_due = self._is_due(progress.step, self.inputs.recipe.checkpoint.every)
            if signal or reply or is_best or is_due:
                self._checkpoint(progress)
        return signal

    def _checkpoint(self, progress: Progress) -> None:
        if progress.step > self._saved_step:
            if self.report is not None:
                self.report.sync()
            self.checkpoints.save(progress)
            self._saved_step = progress.step

    def _record(self, metrics: StepMetrics) -> Reply:
        """Tells the callbacks and the report of a step. If that makes it the last, it evaluates."""
        reply = self._tell(Event("step", metrics.step, metrics.as_dict()))
        if reply == Reply.FINISH and self.inputs.eval_corpus and metrics.eval_loss is None:
            self._add_eval_loss(metrics, self.inputs.eval_corpus)
        if self.report is not None:
            self.report.record(metrics)
        if metrics.eval_loss is None:
            return reply
        return self._tell(Event("evaluation", metrics.step, {"eval_loss": metrics.eval_loss}))

    def _tell(self, event: Event) -> Reply:
        """Returns on all ranks what the callbacks have replied so far."""
        if not self._has_listener:
            return Reply.GO_ON
        self.announcer.announce(event)
        return Reply(*self._largest_of_any_rank(self.announcer.reply))

    def _is_best_so_far(self, eval_loss: float | None) -> bool:
        """Whether these are the weights to export, unless better ones follow."""
        if self.inputs.recipe.export.which != "best" or eval_loss is None:
            return False
        self._lowest_loss = min(self._lowest_loss, eval_loss)
        return eval_loss == self._lowest_loss

    def _is_due(self, step: int, every: int | None) -> bool:
        return step == self.steps or (every is not None and step % every == 0)

    def _step(self, progress: Progress) -> StepMetrics:
        settings, corpus = self.inputs.recipe.train, self.inputs.corpus
        start = time.perf_counter()
        batch = corpus.take(self.inputs.sampler.next_batch(progress.rows))
        step, rows = progress.step + 1, progress.rows + len(batch)
        self._prefetch(step, rows)
        lr = self._schedule.at(step, self.steps)
        outcome = self.trainer.step(batch, lr)
        progress.step, progress.rows = step, rows
        seconds = time.perf_counter() - start
        metrics = StepMetrics(
            progress.step,
            epoch=self.inputs.epochs_in(progress.rows),
            lr=lr,
            tokens_per_s=int((batch >= 0).sum()) / seconds,
            mfu=self.utilization.of_step(batch, seconds),
            skipped=not math.isfinite(outcome.grad_norm),
            **outcome._asdict(),
        )
        if self.inputs.eval_corpus and self._is_due(progress.step, settings.eval_every):
            self._add_eval_loss(metrics, self.inputs.eval_corpus)
        return metrics

    def _add_eval_loss(self, metrics: StepMetrics, corpus: Corpus) -> None:
        try:
            metrics.eval_loss = self.trainer.evaluate(corpus)
        except LostPictureError:
            if self.report is not None:
                self.report.record(metrics)  # The step itself is good, and will be saved.
            raise

    def _prefetch(self, steps: int, rows: int) -> None:
        """Starts on the pictures of the step that follows so many steps and rows."""
        if self.prefetcher is not None and steps < self.steps:
            batch = self.inputs.corpus.take(self.inputs.sampler.next_batch(rows))
            self.trainer.prefetch(batch, self.prefetcher)

    def _largest_of_any_rank(self, *values: int) -> list[int]:
        return [*map(max, zip(*all_gather_values(values, stage="a step"), strict=True))]

    def _check_for_divergence(self, progress: Progress, is_skipped: bool) -> None:
        recent = progress.recent_skips = [*progress.recent_skips, is_skipped][-_SKIP_WINDOW:]
        # A run may be too short to reach the limit.
        ends_badly = progress.step == self.steps and 2 * sum(recent) > len(recent)
        if sum(recent) >= _SKIP_LIMIT or ends_badly:
            raise InputError(
                f"training diverged at step {progress.step}: {sum(recent)} of the last "
                f"{len(recent)} steps had a non-finite gradient; lower optimizer.lr (now "
                f"{self.inputs.recipe.optimizer.lr})"
            )
