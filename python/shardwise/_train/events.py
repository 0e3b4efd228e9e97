"""What a run tells the callbacks of `sw.train`, and what they answer."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal


class Reply(enum.IntEnum):
    """A higher one overrules a lower."""

    GO_ON = 0
    FINISH = 1  # The run saves and exports, as if this were its last step.
    ABORT = 2  # The run saves and ends, as it does at a signal.


@dataclass
class Event:
    """Something that has happened in a run.

    Attributes:
        kind: A "step" has ended, an "evaluation" has, or a "save" is complete on the disk.
        step: The step that it belongs to. The evaluation before the first has 0.
        metrics: For a step, its line of `metrics.jsonl`. For an evaluation, `eval_loss`.
        path: For a save, the checkpoint's folder.
    """

    kind: Literal["step", "evaluation", "save"]
    step: int
    metrics: dict[str, Any] = field(default_factory=dict)
    path: Path | None = None
    should_stop: bool = field(default=False, repr=False)

    def stop(self) -> None:
        """Ends the run early. It saves and exports, and the same call goes on from there."""
        self.should_stop = True


Listener = Callable[[Event], Reply]


@dataclass
class Announcer:
    """Tells a listener, which only the first rank may have, and keeps its highest reply."""

    listener: Listener | None
    reply: Reply = Reply.GO_ON

    def announce(self, event: Event) -> None:
        if self.listener is not None and self.reply != Reply.ABORT:
            self.reply = max(self.reply, self.listener(event))
