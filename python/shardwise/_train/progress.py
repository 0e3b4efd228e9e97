"""How far a run is, how many steps it has, and which rows each takes."""

import math
from dataclasses import dataclass, field
from fractions import Fraction

from shardwise._C import shuffled
from shardwise._train.recipe import Train


@dataclass
class Progress:
    """The schedule is a function of `step`, and the order of the data one of `rows`."""

    step: int = 0
    rows: int = 0  # That training has taken.
    recent_skips: list[bool] = field(default_factory=list)


class Sampler:
    """Takes rows from an endless sequence of epochs, each in an order of its own.

    In a run of so many steps, every batch is full. In a run of so many epochs, each epoch ends
    with a smaller batch, so that no row is seen more often than another.
    """

    def __init__(self, settings: Train, rows: int) -> None:
        self._settings = settings
        self._rows = rows
        epochs = settings.epochs
        # By way of its digits, since 0.1 as a float is more than a tenth.
        self._end = None if epochs is None else math.ceil(Fraction(str(epochs)) * rows)

    def next_batch(self, progress: Progress) -> list[int]:
        taken = progress.rows
        stop = taken + self._settings.global_batch
        if self._end is not None:
            stop = min(stop, self._end_of_epoch(taken), self._end)
        return [shuffled(at, self._rows, self._settings.seed) for at in range(taken, stop)]

    def last_step(self, progress: Progress) -> int:
        """It is less than the run's present step if the run has gone past its end."""
        step, taken = progress.step, progress.rows
        if self._end is None:
            assert self._settings.steps is not None
            return self._settings.steps
        if taken > self._end:
            return step - 1
        first = min(self._end_of_epoch(taken), self._end) - taken
        epochs, last = divmod(self._end - taken - first, self._rows)
        in_between = epochs * self._steps_for(self._rows)
        return step + self._steps_for(first) + in_between + self._steps_for(last)

    def _end_of_epoch(self, taken: int) -> int:
        return (taken // self._rows + 1) * self._rows

    def _steps_for(self, rows: int) -> int:
        return -(-rows // self._settings.global_batch)
