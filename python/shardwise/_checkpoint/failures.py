"""How a step of saving or loading fails on all ranks together."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from shardwise._distributed.groups import native_group
from shardwise.errors import CheckpointError


class DamageError(CheckpointError):
    """The files are not what was saved, so an older checkpoint may serve where this does not."""


_KINDS = {kind.__name__: kind for kind in (DamageError, CheckpointError, TypeError, ValueError)}


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


@contextmanager
def explained(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot {action}: {error.strerror or error}") from error


def together(step: Callable[[], Any], group: dist.ProcessGroup | None = None) -> list[Any]:
    """Every rank's result, by way of JSON. If `step` raises on any rank, all raise the same."""
    cause = None
    try:
        own = json.dumps({"result": step()})
    except Exception as error:
        cause = error
        kind = next((name for name in _KINDS if isinstance(error, _KINDS[name])), None)
        message = str(error) if kind else f"{type(error).__name__}: {error}"
        own = json.dumps({"kind": kind or CheckpointError.__name__, "message": message})

    texts = [own.encode()]
    if dist.is_initialized():
        texts = native_group(group).exchange(texts[0], "a step of a checkpoint")
    replies = [json.loads(text) for text in texts]
    failures = {index: reply for index, reply in enumerate(replies) if "kind" in reply}
    if not failures:
        return [reply["result"] for reply in replies]

    first, failure = next(iter(failures.items()))
    message = failure["message"]
    if replies.count(failure) < len(replies):
        others = f", the first of {len(failures)} that failed" if len(failures) > 1 else ""
        message += f" (on rank {first}{others})"
    raise _KINDS[failure["kind"]](message) from cause
