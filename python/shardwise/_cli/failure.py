"""How a rank or a run has ended, if not well."""

import signal
from dataclasses import dataclass
from typing import Literal

# A rank is "lost" if it was killed, has crashed or is frozen. That alone is worth another attempt.
# A "consequence" is what the others raise then. "damage" is found in the state that they have left.
Kind = Literal["on every rank", "error", "lost", "consequence", "damage"]


@dataclass(frozen=True)
class Failure:
    message: str
    exit_code: int = 1
    kind: Kind = "error"
    ranks: tuple[int, ...] = ()  # These are lost, or are blamed by a consequence.
    is_killed: bool = False  # Whether SIGKILL has ended the rank, as when memory runs out.
    since: float = 0.0  # The launcher first saw a sign of it at this time.


INTERRUPTED = Failure(
    "interrupted; the same command resumes from the last checkpoint, if there is one",
    128 + signal.SIGINT,
    "on every rank",
)
