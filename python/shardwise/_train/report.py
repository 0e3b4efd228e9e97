"""Shows and records a run's progress. Only rank 0 has a report."""

import contextlib
import json
import math
import os
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from shardwise._train.console import print_once
from shardwise._train.output import EVENTS, METRICS
from shardwise._utils.progress_bar import ProgressBar, has_terminal
from shardwise.errors import Error, InputError


@dataclass
class StepMetrics:
    step: int
    epoch: float  # How much of the data has been seen.
    loss: float
    grad_norm: float
    lr: float
    tokens_per_s: float
    mfu: float  # Useful work, as a share of the rate of one large product.
    peak_memory: int = 0  # This is in bytes, on the rank that has used most.
    skipped: bool = False
    eval_loss: float | None = None
    balancing_loss: float | None = None
    expert_imbalance: list[float] | None = None  # There is one for each layer of experts.

    def as_dict(self) -> dict[str, Any]:
        """Returns a line of `metrics.jsonl`. JSON has no NaN, so None stands for it."""
        return {
            name: value if isinstance(value, list) or math.isfinite(value) else None
            for name, value in asdict(self).items()
            if value is not None and (name != "skipped" or value)
        }


def _length_up_to(metrics: Path, step: int) -> int:
    length = 0
    with metrics.open("rb") as lines, contextlib.suppress(ValueError, KeyError, TypeError):
        for line in lines:
            if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                break
            length += len(line)
    return length


def _scalars(values: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for name, value in values.items():
        if isinstance(value, list):
            yield from _scalars({f"{name}/{layer}": one for layer, one in enumerate(value)})
        elif name != "step":
            yield {"tag": name, "simple_value": float(value)}


class Report:
    """A progress bar, `metrics.jsonl` and TensorBoard events."""

    def __init__(self, output: Path, done: int, steps: int) -> None:
        """Forgets what an earlier attempt recorded after step `done`."""
        path = output / METRICS
        self._output = output
        with self._writing(InputError):
            self._metrics = path.open("a", buffering=1)
            self._metrics.truncate(_length_up_to(path, done))
            for file in output.iterdir() if done == 0 else ():
                if EVENTS.fullmatch(file.name):
                    file.unlink()
            # TensorBoard's other writers use a thread, which prints a traceback on a full disk.
            events = output / f"events.out.tfevents.{time.time():.6f}"
            self._tensorboard = RecordWriter(events.open("wb"))
            self._add_event(file_version="brain.Event:2")
            # This makes TensorBoard hide what an earlier attempt recorded from that step on.
            self._add_event(step=done + 1, session_log={"status": "START"})
        self._steps = steps
        # A log gets a line for each step, in place of the bar.
        self._bar = ProgressBar(
            desc="step", total=steps, initial=done, unit="step", disable=not has_terminal()
        )
        self._began = done, time.monotonic()

    def record(self, metrics: StepMetrics) -> None:
        values = metrics.as_dict()
        finite = {name: value for name, value in values.items() if value is not None}
        with self._writing():
            self._metrics.write(json.dumps(values) + "\n")
            self._add_event(step=metrics.step, summary={"value": list(_scalars(finite))})
        with contextlib.suppress(OSError):  # A run must outlive its terminal in order to save.
            self._show(metrics)

    def _show(self, metrics: StepMetrics) -> None:
        status = f"loss {metrics.loss:.4f}  {metrics.tokens_per_s:,.0f} tokens/s"
        position = f"step {metrics.step}/{self._steps}"
        if self._bar.is_log:
            done, began = self._began
            pace = (time.monotonic() - began) / (metrics.step - done)
            left = ProgressBar.format_interval(pace * (self._steps - metrics.step))
            print_once(f"{position}  {status}  {left} left")
        else:
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update()
        if metrics.skipped:
            print_once(f"{position}  skipped: the gradient norm is {metrics.grad_norm}")
        if metrics.eval_loss is not None:
            print_once(f"{position}  evaluation loss {metrics.eval_loss:.4f}")

    def sync(self) -> None:
        """Puts the metrics on the disk before a checkpoint, whose steps will not be run again."""
        with self._writing():
            os.fsync(self._metrics.fileno())

    def close(self) -> None:
        for file in (self._bar, self._tensorboard, self._metrics):
            with contextlib.suppress(OSError):  # A write that failed has raised already.
                file.close()

    def _add_event(self, **fields: Any) -> None:
        self._tensorboard.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._tensorboard.flush()

    @contextlib.contextmanager
    def _writing(self, kind: type[Exception] = Error) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise kind(f"cannot write to the output {self._output}: {error.strerror}") from error
