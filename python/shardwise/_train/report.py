"""Shows and records a run's progress. Only rank 0 has a report."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from torch.utils.tensorboard import SummaryWriter

from shardwise._train.problems import InputError


@dataclass(frozen=True)
class StepMetrics:
    step: int
    loss: float
    grad_norm: float
    lr: float
    tokens_per_s: float
    peak_memory: int  # Bytes, on the rank that has used most.
    skipped: bool = False
    eval_loss: float | None = None


class Report:
    """A progress bar, `metrics.jsonl` and TensorBoard events."""

    def __init__(self, output: Path, steps: int) -> None:
        try:
            output.mkdir(parents=True, exist_ok=True)
            self._metrics = (output / "metrics.jsonl").open("w", buffering=1)
            for stale in output.glob("events.out.tfevents.*"):  # Of a run that did not finish.
                stale.unlink()
        except OSError as error:
            raise InputError(f"cannot write to the output {output}: {error.strerror}") from error
        self._tensorboard = SummaryWriter(str(output))
        self._steps = steps
        self._console = Console(highlight=False)
        self._bar = Progress(
            "step",
            MofNCompleteColumn(),
            BarColumn(),
            "{task.description}",
            TimeRemainingColumn(),
            "left",
            console=self._console,
            auto_refresh=False,
            disable=not self._console.is_terminal,
            speed_estimate_period=600,
        )
        self._task = self._bar.add_task("", total=steps)
        self._bar.start()

    def record(self, metrics: StepMetrics) -> None:
        values = {name: value for name, value in asdict(metrics).items() if value is not None}
        if not metrics.skipped:
            del values["skipped"]
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        self._metrics.write(json.dumps(dict.fromkeys(values) | finite) + "\n")  # JSON has no NaN.
        for name, value in finite.items():
            if name != "step":
                self._tensorboard.add_scalar(name, value, metrics.step)

        status = f"loss {metrics.loss:.4f}  {metrics.tokens_per_s:,.0f} tokens/s"
        self._bar.update(self._task, advance=1, description=status, refresh=True)
        position = f"step {metrics.step}/{self._steps}"
        if self._bar.disable:  # A log file gets a line for each step.
            seconds = self._bar.tasks[0].time_remaining
            left = "" if seconds is None else f"  {seconds // 60:.0f}:{seconds % 60:02.0f} left"
            self._console.out(f"{position}  {status}{left}")
        if metrics.skipped:
            self._console.out(f"{position}  skipped: the gradient norm is {metrics.grad_norm}")
        if metrics.eval_loss is not None:
            self._console.out(f"{position}  evaluation loss {metrics.eval_loss:.4f}")

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()
        self._tensorboard.close()
        self._metrics.close()
