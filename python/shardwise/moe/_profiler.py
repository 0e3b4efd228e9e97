import os
from typing import Self

from shardwise import _C
from shardwise._distributed import chrome_trace


class TaskProfiler:
    """Records what each worker of each `FusedExperts` does while it is entered."""

    def __init__(self) -> None:
        self._spans: list[_C.TaskSpan] = []

    def __enter__(self) -> Self:
        _C.start_task_profile()
        return self

    def __exit__(self, *_exception: object) -> None:
        self._spans = _C.stop_task_profile()

    def seconds(self) -> dict[str, float]:
        """The time that this rank's workers together spent waiting, moving and computing."""
        totals = dict.fromkeys(_C.TaskActivity.__members__, 0.0)
        for span in self._spans:
            totals[span.activity.name] += span.seconds
        return totals

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Rank 0 writes all ranks' workers, for Perfetto or chrome://tracing. Collective."""
        chrome_trace.export([_slice_of(span) for span in self._spans], path, row_name="worker")


def _slice_of(span: _C.TaskSpan) -> chrome_trace.Slice:
    details = {"pass": span.pass_name, "expert": span.expert, "rows": span.rows}
    known = {key: value for key, value in details.items() if value is not None}
    return chrome_trace.Slice(
        span.name, span.activity.name, span.worker, span.start, span.seconds, known
    )
