"""One trace of all ranks, for Perfetto or chrome://tracing."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from shardwise._distributed.agreement import all_gather_values, on_every_rank, rank


class Slice(NamedTuple):
    name: str
    category: str
    row: int
    start: float  # In seconds since the epoch.
    seconds: float
    details: dict[str, Any]


def export(slices: list[Slice], path: str | os.PathLike[str], row_name: str | None = None) -> None:
    """Rank 0 writes every rank's `slices`, as a process each. Collective."""
    everyones = all_gather_values(slices)
    with on_every_rank(Exception, stage="writing the Chrome trace"):
        if rank() == 0:
            Path(path).write_text(json.dumps({"traceEvents": _events(everyones, row_name)}))


def _events(everyones: list[list[Slice]], row_name: str | None) -> list[dict[str, Any]]:
    epoch = min((one.start for slices in everyones for one in slices), default=0.0)
    events = []
    for process, slices in enumerate(everyones):
        events.append(_label("process_name", process, 0, f"rank {process}"))
        rows = sorted({one.row for one in slices}) if row_name else []
        events += [_label("thread_name", process, row, f"{row_name} {row}") for row in rows]
        events += [
            {
                "name": one.name,
                "cat": one.category,
                "ph": "X",
                "pid": process,
                "tid": one.row,
                "ts": 1e6 * (one.start - epoch),
                "dur": 1e6 * one.seconds,
                "args": one.details,
            }
            for one in slices
        ]
    return events


def _label(kind: str, process: int, row: int, name: str) -> dict[str, Any]:
    return {"name": kind, "ph": "M", "pid": process, "tid": row, "args": {"name": name}}
