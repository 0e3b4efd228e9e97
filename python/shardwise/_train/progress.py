"""How far a run is, how many steps it has, and which rows each takes."""

import math
from dataclasses import dataclass, field
from fractions import Fraction

from shardwise._C import Sampler
from shardwise._train.recipe import Train


@dataclass
class Progress:
    """The schedule is a function of `step`, and the order of the data one of `rows`."""

    step: int = 0
    rows: int = 0  # Training has taken this many rows, over all epochs.
    recent_skips: list[bool] = field(default_factory=list)


def sampler_for(settings: Train, rows: int) -> Sampler:
    """Returns what chooses each step's batch from a corpus of `rows` rows."""
    # The epochs are read from their digits, since 0.1 as a float is more than a tenth.
    total = None if settings.epochs is None else math.ceil(Fraction(str(settings.epochs)) * rows)
    return Sampler(rows, settings.global_batch, settings.seed, settings.steps, total)
