"""One trace of all ranks, for Perfetto or chrome://tracing."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from shardwise import lifecycle


class Slice(NamedTuple):
    name: str
    category: str
    row: int
    start: float  # In seconds since the epoch.
    seconds: float
    details: dict[str, Any]


def export(slices: list[Slice], path: str | os.PathLike[str], row_name: str | None = None) -> None:
    """Rank 0 writes every rank's `slices`, as a process each. Collective."""
    everyones = lifecycle.exchange(slices)

    def write() -> None:
        if not dist.is_initialized() or dist.get_rank() == 0:
            Path(path).write_text(json.dumps({"traceEvents": _events(everyones, row_name)}))

    lifecycle.collective_call(write, stage="writing the Chrome trace")


def _events(everyones: list[list[Slice]], row_name: str | None) -> list[dict[str, Any]]:
    epoch = min((one.start for slices in everyones for one in slices), default=0.0)
    events = []
    for rank, slices in enumerate(everyones):
        events.append(_label("process_name", rank, 0, f"rank {rank}"))
        rows = sorted({one.row for one in slices}) if row_name else []
        events += [_label("thread_name", rank, row, f"{row_name} {row}") for row in rows]
        events += [
            {
                "name": one.name,
                "cat": one.category,
                "ph": "X",
                "pid": rank,
                "tid": one.row,
                "ts": 1e6 * (one.start - epoch),
                "dur": 1e6 * one.seconds,
                "args": one.details,
            }
            for one in slices
        ]
    return events


def _label(kind: str, rank: int, row: int, name: str) -> dict[str, Any]:
    return {"name": kind, "ph": "M", "pid": rank, "tid": row, "args": {"name": name}}
