"""A step of saving or loading fails with a `CheckpointError`, on all ranks."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch.distributed as dist

from shardwise._distributed.agreement import all_gather_values, first_failure, on_every_rank
from shardwise.errors import CheckpointError


@contextmanager
def explained(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot {action}: {error.strerror or error}") from error


def checkpoint_step(group: dist.ProcessGroup | None = None) -> AbstractContextManager[None]:
    merge = partial(first_failure, otherwise=CheckpointError)
    return on_every_rank(Exception, [group], "a step of a checkpoint", merge)


def gather_results(step: Callable[[], Any], group: dist.ProcessGroup | None = None) -> list[Any]:
    with checkpoint_step(group):
        own = step()
    return all_gather_values(own, group)
