"""A recipe's `memory.activation_budget`, which each rank keeps and all report on together."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from shardwise._distributed.agreement import all_gather_values, on_every_rank
from shardwise.errors import InputError
from shardwise.offload import BudgetError, OffloadSession


class ActivationBudget:
    """Does nothing for a `budget` of None. Otherwise making one and `check` are collective."""

    def __init__(self, budget: int | None) -> None:
        self._session = None
        self._needed = 0
        if budget is not None:
            with on_every_rank(InputError):
                try:
                    self._session = OffloadSession(budget)
                except ValueError as error:
                    raise InputError(str(error)) from error

    @contextmanager
    def keep(self) -> Iterator[None]:
        """Keeps the budget during a block that runs one microbatch's forward and backward."""
        try:
            with self._session or nullcontext():
                yield
        except BudgetError as error:  # It comes after backward, so the ranks are still in step.
            self._needed = max(self._needed, error.smallest)

    def check(self) -> None:
        """Raises on every rank if any has passed the budget."""
        if self._session is not None and (needed := max(all_gather_values(self._needed))):
            raise InputError(
                f"memory.activation_budget is {self._session.budget} bytes, but backward uses "
                f"{needed} at once; set it to {math.ceil(needed / 1024)}KiB or more, or lower "
                "train.micro_batch or data.seq_len"
            )
