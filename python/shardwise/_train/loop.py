"""The steps of a run, with its evaluations, checkpoints and reasons to stop."""

import math
import time
from dataclasses import dataclass
from signal import SIGHUP
from typing import NamedTuple

from shardwise import _C, accelerator
from shardwise._data.corpus import Corpus
from shardwise._data.errors import LostPictureError
from shardwise._data.prefetching import Prefetcher
from shardwise._distributed.agreement import all_gather_values
from shardwise._train.checkpoints import Checkpoints
from shardwise._train.events import Announcer, Event, Reply
from shardwise._train.inputs import Inputs
from shardwise._train.monitor import Monitor
from shardwise._train.position import Position
from shardwise._train.progress import Progress, schedule_for
from shardwise._train.recovery.keeper import Keeper
from shardwise._train.report import Report, StepMetrics
from shardwise._train.signals import StopRequest
from shardwise._train.trainer import StepResult, Trainer
from shardwise._train.utilization import Utilization
from shardwise.errors import InputError

# A run stops if it skips too many of its recent steps, since it is no longer learning.
_SKIP_LIMIT, _SKIP_WINDOW = 5, 20


class _Effort(NamedTuple):
    """What a rank has put into a step."""

    seconds: float = 0.0  # This leaves out its waits for the others.
    tokens: int = 0


class _News(NamedTuple):
    """What each rank tells the others after a step."""

    peak_memory: int
    signal: int
    is_rate_due: bool
    is_snapshot_due: bool
    effort: _Effort


@dataclass(kw_only=True)
class Loop:
    inputs: Inputs
    steps: int
    trainer: Trainer
    keeper: Keeper
    utilization: Utilization
    checkpoints: Checkpoints
    report: Report | None  # Only the first rank has one.
    monitor: Monitor
    stop: StopRequest
    announcer: Announcer
    prefetcher: Prefetcher | None  # Only data with pictures has one.
    _has_listener: bool = False

    def __post_init__(self) -> None:
        self._schedule = schedule_for(self.inputs.recipe.optimizer, self.steps)

    def run(self, position: Position) -> None:
        """Trains until the run ends or is stopped, and saves the last step that it took.

        It leaves a signal in `position` only if that has cut the run short.
        """
        self._has_listener = all_gather_values(self.announcer.listener is not None)[0]
        self.monitor.begin_steps(position, self.steps)
        try:
            self._take_steps(position)
        except LostPictureError:
            self._checkpoint(position)
            self.checkpoints.wait()
            raise
        self.checkpoints.wait()
        if position.progress.step == self.steps:
            position.signal = 0

    def _take_steps(self, position: Position) -> None:
        progress = position.progress
        self._prefetch(progress.step, progress.rows)
        # The ranks before these may have left a step unfinished.
        if position.unreported is not None:
            self._conclude(position, _Effort(), time.perf_counter())
        elif position.is_save_due:
            self._checkpoint(position)
        while progress.step < self.steps and not (position.signal or position.reply):
            start = time.perf_counter()
            self._conclude(position, self._step(position), start)

    def _step(self, position: Position) -> _Effort:
        progress, start, waited = position.progress, time.perf_counter(), _C.seconds_waited()
        batch = self.inputs.corpus.take(self.inputs.sampler.next_batch(progress.rows))
        step, rows = progress.step + 1, progress.rows + len(batch)
        self._prefetch(step, rows)
        lr = self._schedule.at(step, self.steps)
        effort = _Effort()

        def metrics_so_far(outcome: StepResult) -> StepMetrics:
            seconds = time.perf_counter() - start
            return StepMetrics(
                step,
                epoch=self.inputs.epochs_in(rows),
                lr=lr,
                tokens_per_s=int((batch >= 0).sum()) / seconds,
                mfu=self.utilization.of_step(batch, seconds),
                skipped=not math.isfinite(outcome.grad_norm),
                **outcome._asdict(),
            )

        def update(outcome: StepResult) -> None:
            nonlocal effort
            seconds = time.perf_counter() - start - (_C.seconds_waited() - waited)
            effort = _Effort(seconds, self.trainer.own_tokens)
            self.checkpoints.wait()  # A save reads the state where it lies.
            progress.step, progress.rows = step, rows
            position.unreported, position.is_save_due = metrics_so_far(outcome), False
            self.keeper.update(position)

        position.unreported = metrics_so_far(self.trainer.step(batch, lr, update))
        return effort

    def _conclude(self, position: Position, effort: _Effort, start: float) -> None:
        """Evaluates, reports and saves a step whose update is done."""
        metrics, recipe = position.unreported, self.inputs.recipe
        assert metrics is not None
        if self.inputs.eval_corpus and self._is_due(metrics.step, recipe.train.eval_every):
            self._add_eval_loss(position, metrics, self.inputs.eval_corpus)
        news = self._exchange_news(effort)
        metrics.peak_memory = news.peak_memory
        if news.is_rate_due:
            self.utilization.measure()
        reply = self._record(position, metrics)
        self.monitor.end_step(metrics.step, time.perf_counter() - start)
        self._check_for_divergence(position.progress, metrics.skipped)

        # A caller that aborts has hung up, as a terminal may.
        signal = news.signal or (SIGHUP if reply == Reply.ABORT else 0)
        is_best = self._is_best_so_far(position, metrics.eval_loss)
        is_due = self._is_due(metrics.step, recipe.checkpoint.every)
        position.unreported, position.signal, position.reply = None, signal, reply
        position.is_save_due = bool(signal or reply or is_best or is_due)
        self.keeper.note(position, news.is_snapshot_due)
        if position.is_save_due:
            self._checkpoint(position)

    def _exchange_news(self, effort: _Effort) -> _News:
        """Returns the largest of any rank, for each figure."""
        own = _News(
            accelerator.max_memory_allocated(),
            self.stop.signal,
            self.utilization.is_due(),
            self.keeper.wants_snapshot(),
            effort,
        )
        everyone = all_gather_values(own, stage="a step")
        seconds, tokens = zip(*(news.effort for news in everyone), strict=True)
        self.monitor.compare_ranks(list(seconds), list(tokens))
        return _News(*map(max, zip(*everyone, strict=True)))

    def _checkpoint(self, position: Position) -> None:
        if self.report is not None:
            self.report.sync()
        self.checkpoints.save(position)

    def _record(self, position: Position, metrics: StepMetrics) -> Reply:
        """Tells the callbacks and the report of a step. If that makes it the last, it evaluates."""
        reply = self._tell(Event("step", metrics.step, metrics.as_dict()))
        if reply == Reply.FINISH and self.inputs.eval_corpus and metrics.eval_loss is None:
            self._add_eval_loss(position, metrics, self.inputs.eval_corpus)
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
        return max(all_gather_values(self.announcer.reply, stage="a callback"))

    def _is_best_so_far(self, position: Position, eval_loss: float | None) -> bool:
        """Whether these are the weights to export, unless better ones follow."""
        if self.inputs.recipe.export.which != "best" or eval_loss is None:
            return False
        position.lowest_loss = min(position.lowest_loss, eval_loss)
        return eval_loss == position.lowest_loss

    def _is_due(self, step: int, every: int | None) -> bool:
        return step == self.steps or (every is not None and step % every == 0)

    def _add_eval_loss(self, position: Position, metrics: StepMetrics, corpus: Corpus) -> None:
        try:
            metrics.eval_loss = self.trainer.evaluate(corpus)
        except LostPictureError:
            if self.report is not None:
                self.report.record(metrics)  # The step itself is good, and will be saved.
            position.unreported = None
            raise

    def _prefetch(self, steps: int, rows: int) -> None:
        """Starts on the pictures of the step that follows so many steps and rows."""
        if self.prefetcher is not None and steps < self.steps:
            batch = self.inputs.corpus.take(self.inputs.sampler.next_batch(rows))
            self.trainer.prefetch(batch, self.prefetcher)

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
