from collections.abc import Callable
from typing import Generic, ParamSpec

import torch

# The second step shows what the first update did, and follows a warm-up on made-up inputs.
FIRST_STEPS = 2

Arguments = ParamSpec("Arguments")


class OnFirstCalls(Generic[Arguments]):
    """Runs `check` until it has passed `FIRST_STEPS` times, and does nothing after that.

    Calls with and without gradients count apart, so that an evaluation does not use up the checks
    of the training that follows it.
    """

    def __init__(self, check: Callable[Arguments, None]) -> None:
        self._check = check
        self._passed = {True: 0, False: 0}

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        mode = torch.is_grad_enabled()
        if self._passed[mode] < FIRST_STEPS:
            self._check(*args, **kwargs)
            self._passed[mode] += 1
