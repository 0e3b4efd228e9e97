import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path
from typing import Any, Self

from torch import nn

from shardwise import _C
from shardwise._distributed import chrome_trace
from shardwise.debug._module_tracker import tracker
from shardwise.debug._tracer import CollectiveTracer

_Path = str | os.PathLike[str]
_PHASES = ["forward", "backward", "optimizer"]


_Record = dict[str, Any]  # An event as `export_json` writes it, with shapes in place of tensors.


def _record_of(event: _C.CollectiveEvent) -> _Record:
    plain = "name", "module", "phase", "label", "bytes", "ranks", "start", "seconds"
    return {key: getattr(event, key) for key in plain} | {
        "dtype": None if event.dtype is None else str(event.dtype).removeprefix("torch."),
        "input_shapes": [list(tensor.shape) for tensor in event.inputs],
        "output_shapes": [list(tensor.shape) for tensor in event.outputs],
    }


class CommDebugMode:
    """Records this rank's collectives while it is entered. Entering again starts afresh.

    Modules are named by their path in `model`, or else in the outermost module that runs.
    """

    def __init__(self, model: nn.Module | None = None) -> None:
        self._model = model
        self._records: list[_Record] = []
        self._tracer = CollectiveTracer(self._record)
        self._is_paused = False

    def __enter__(self) -> Self:
        self._records = []
        self._tracer.install()
        if self._model is not None:
            tracker.name_modules_in(self._model)
        return self

    def __exit__(self, *_exception: object) -> None:
        self._tracer.uninstall()

    def get_total_counts(self) -> int:
        return len(self._records)

    def get_comm_counts(self) -> dict[str, int]:
        """The number of calls by name, such as "all_reduce"; 0 for a name that never came."""
        return Counter(record["name"] for record in self._records)

    def table(self) -> str:
        """Calls, bytes and time by module, phase and collective."""
        groups: dict[tuple[str, str, str], list[_Record]] = defaultdict(list)
        for record in self._records:
            groups[record["module"] or "-", record["phase"], record["name"]].append(record)
        modules = list(dict.fromkeys(module for module, _, _ in groups))
        order = sorted(groups, key=lambda key: (modules.index(key[0]), _PHASES.index(key[1])))

        rows = [["module", "phase", "collective", "calls", "bytes", "ms"]]
        rows += [[*key, *_totals(groups[key])] for key in order]
        rows += [["total", "", "", *_totals(self._records)]]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map("{:{}{}}".format, row, "<<<>>>", widths)) for row in rows)

    def export_json(self, path: _Path) -> None:
        """Writes this rank's collectives as a list of objects, in the order they began."""
        records = sorted(self._records, key=itemgetter("start"))
        Path(path).write_text(json.dumps(records, indent=1))

    def export_chrome_trace(self, path: _Path) -> None:
        """Rank 0 writes all ranks' collectives, for Perfetto or chrome://tracing. Collective."""
        self._is_paused = True
        try:
            chrome_trace.export(list(_slices_of(self._records)), path)
        finally:
            self._is_paused = False

    def _record(self, event: _C.CollectiveEvent) -> None:
        if not self._is_paused:
            self._records.append(_record_of(event))


def _totals(records: list[_Record]) -> list[str]:
    total_bytes = sum(record["bytes"] for record in records)
    milliseconds = 1e3 * sum(record["seconds"] for record in records)
    return [f"{len(records):,}", f"{total_bytes:,}", f"{milliseconds:,.2f}"]


def _slices_of(records: list[_Record]) -> Iterator[chrome_trace.Slice]:
    """Calls that overlap get rows of their own, or viewers hide them."""
    busy_until: dict[int, float] = {}
    for record in sorted(records, key=itemgetter("start")):
        start, seconds = record["start"], record["seconds"]
        row = next((row for row, end in busy_until.items() if end <= start), len(busy_until))
        busy_until[row] = start + seconds
        yield chrome_trace.Slice(record["name"], record["phase"], row, start, seconds, record)
