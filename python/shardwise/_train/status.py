"""`status.json`, which says what a run is doing now."""

import contextlib
import json
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from shardwise._train import output
from shardwise._utils import disk

State = Literal["starting", "training", "recovering", "exporting", "finished", "stopped", "failed"]


@dataclass
class Status:
    """docs/recovery.md explains the fields. Times are in seconds since the epoch."""

    state: State = "starting"
    step: int = 0
    steps: int | None = None
    straggler: int | None = None
    restarts: int = 0
    furthest_step: int = 0
    useful_seconds: float = 0.0
    began: float = 0.0
    updated: float = 0.0
    ranks: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> "Status | None":
        with contextlib.suppress(OSError, ValueError, TypeError):
            return cls(**json.loads((folder / output.STATUS).read_bytes()))
        return None

    @property
    def is_live(self) -> bool:
        return self.state not in ("finished", "stopped", "failed")

    @property
    def current_step(self) -> int:
        """The step that is under way, or the last one if all are done."""
        return self.step if self.step == self.steps else self.step + 1

    def write(self, folder: Path) -> None:
        """A full disk ends the run through its metrics, with a better message than this has."""
        self.updated = time.time()
        if not self.is_live:
            self.ranks = []
        with contextlib.suppress(OSError):
            disk.replace_json(folder / output.STATUS, asdict(self))


def restore(folder: Path, earlier: Status | None) -> None:
    """A run that is refused leaves the folder as it was."""
    with contextlib.suppress(OSError):
        if earlier is None:
            (folder / output.STATUS).unlink()
        else:
            disk.replace_json(folder / output.STATUS, asdict(earlier))
