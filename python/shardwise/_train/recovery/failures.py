"""The files in `failures/`. Each is written when a rank is lost, and completed when steps go on."""

import contextlib
import datetime
import json
import re
import time
from pathlib import Path
from typing import Any

from shardwise._train import output
from shardwise._utils import disk

_NAME = re.compile(r"(\d+)-rank-(\d+|all)\.json")


class FailureLog:
    """A run must not end for want of this record, so errors in writing it are dropped."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / output.FAILURES

    def next_number(self) -> int:
        """Ranks that are lost together share a number."""
        return 1 + max((int(path.name.split("-")[0]) for path in self._files()), default=0)

    def add(self, number: int, rank: int | None, cause: str, step: int, at: float) -> None:
        """`step` is the one that the run was in. Of several ranks that add a loss, one does."""
        path = self._folder / f"{number:04}-rank-{'all' if rank is None else rank}.json"
        when = datetime.datetime.fromtimestamp(at).astimezone().isoformat()
        record = {"rank": rank, "cause": cause, "time": when, "step": step}
        record |= {"state_from": None, "steps_lost": None, "pause_seconds": None}
        with contextlib.suppress(OSError):
            self._folder.mkdir(exist_ok=True)
            if not path.exists():
                disk.replace_json(path, record)

    def are_any_open(self) -> bool:
        return bool(self._open())

    def note_damage(self, damage: str) -> bool:
        """Returns whether there is an open record to put it down to."""
        for path, record in (found := self._open()).items():
            self._write(path, record | {"damage": damage})
        return bool(found)

    def close(self, state_from: str | None, step: int) -> tuple[float, int] | None:
        """The run goes on after `step`, or ends with that if it has no state.

        Returns the longest pause and the most steps lost, if any record was open.
        """
        costs = []
        for path, record in self._open().items():
            pause = time.time() - datetime.datetime.fromisoformat(record["time"]).timestamp()
            lost = max(record["step"] - 1 - step, 0)
            cost = {"steps_lost": lost, "pause_seconds": round(pause, 3) if state_from else None}
            self._write(path, record | cost | {"state_from": state_from})
            costs.append((pause, lost))
        return (max(p for p, _ in costs), max(n for _, n in costs)) if costs else None

    def _files(self) -> list[Path]:
        return [path for path in self._folder.glob("*.json") if _NAME.fullmatch(path.name)]

    def _open(self) -> dict[Path, dict[str, Any]]:
        """They are closed together, so the search ends at the newest that is closed."""
        found = {}
        for path in sorted(self._files(), key=lambda one: -int(one.name.split("-")[0])):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                if (record := json.loads(path.read_bytes()))["steps_lost"] is not None:
                    break
                found[path] = record
        return found

    @staticmethod
    def _write(path: Path, record: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):
            disk.replace_json(path, record)
