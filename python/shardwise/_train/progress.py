"""How far a run is, how many steps it has, and which rows and rate each takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from shardwise._C import Mixture, RateSchedule, Sampler
from shardwise._train.recipe import Optimizer, Train
from shardwise.errors import InputError


@dataclass
class Progress:
    """The schedule is a function of `step`, and the order of the data one of `rows`."""

    step: int = 0
    rows: int = 0  # Training has taken this many rows, over all epochs.
    recent_skips: list[bool] = field(default_factory=list)
    baseline: float | None = None  # This is the evaluation loss before the first step.
    # Evaluations up to this step were on other data, so their losses cannot be compared.
    eval_data_since: int = 0


def sampler_for(settings: Train, *rows: int, weights: Sequence[float] = (1,)) -> Sampler:
    """Returns what chooses each step's batch, from sources with these numbers of rows."""
    try:
        mixture = Mixture(rows, weights)
    except ValueError as error:
        raise InputError(
            f"the weights in data.path are too uneven: {error}; raise the least, or set data.limit"
        ) from None
    total = None if settings.epochs is None else _share_of(settings.epochs, mixture.epoch_rows)
    return Sampler(mixture, settings.global_batch, settings.seed, settings.steps, total)


def schedule_for(settings: Optimizer, steps: int) -> RateSchedule:
    def in_steps(duration: float) -> int:
        return _share_of(duration, steps) if duration < 1 else int(duration)

    decay = {"constant": 0, "wsd": in_steps(settings.decay)}.get(settings.schedule, steps)
    is_cosine = settings.schedule == "cosine"
    return RateSchedule(
        float(settings.lr), settings.min_lr, in_steps(settings.warmup), decay, is_cosine
    )


def _share_of(share: float, count: int) -> int:
    """Rounds up. The share is read from its digits, since 0.1 as a float is more than a tenth."""
    return math.ceil(Fraction(str(share)) * count)
