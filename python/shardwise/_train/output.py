"""A run's output folder."""

import contextlib
import fcntl
import json
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from shardwise._checkpoint import manifest_file
from shardwise._checkpoint.reader import Reader
from shardwise._utils import disk, published_folder
from shardwise._utils.input_errors import explained
from shardwise._utils.published_folder import Digests
from shardwise.errors import CheckpointError, InputError

CHECKPOINTS = "checkpoints"
METRICS = "metrics.jsonl"
LOSS_CURVES = "loss.png"
PLAN = "plan.json"
STATUS = "status.json"
FAILURES = "failures"
MODEL, ADAPTER = "model", "adapter"
EVENTS = re.compile(r"events\.out\.tfevents\.\d+\.\d{6}")  # Other writers add the host's name.
_OURS = re.compile(
    rf"{MODEL}|{ADAPTER}|{CHECKPOINTS}|damaged-step-.*|{METRICS}|{LOSS_CURVES}|{PLAN}"
    rf"|{STATUS}|{FAILURES}|{EVENTS.pattern}"
)
_EXPORTED = ".exported"  # Says which checkpoint the export was made from, and which files it had.
_PATIENCE_SECONDS = 2  # The ranks of a run that was just killed take a moment to go.


def is_written_by_run(file: Path, output: Path) -> bool:
    """A folder of data may hold `output`, whose files must not become records."""
    file, output = file.parent.resolve() / file.name, output.resolve()
    return file.is_relative_to(output) and bool(_OURS.fullmatch(file.relative_to(output).parts[0]))


def write_plan(output: Path, record: dict[str, Any]) -> None:
    with explained(f"cannot write {output / PLAN}"):
        (output / PLAN).write_text(json.dumps(record, indent=2) + "\n")


def checkpoint_of(output: Path, step: int) -> Path:
    return output / CHECKPOINTS / f"step-{step:08}"


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """Returns the checkpoints by their steps, oldest first."""
    found = (re.fullmatch(r"step-(\d+)", path.name) for path in folder.glob("step-*"))
    return dict(sorted((int(match[1]), folder / match[0]) for match in found if match))


def newest_step(output: Path) -> int:
    """The step of the newest checkpoint, or 0 if there is none."""
    return max(checkpoints_in(output / CHECKPOINTS), default=0)


def newest_manifest(output: Path) -> Reader | None:
    """A reader of the newest checkpoint whose manifest is whole. Resuming reports the others."""
    for path in reversed(checkpoints_in(output / CHECKPOINTS).values()):
        with contextlib.suppress(CheckpointError):
            return Reader(path)
    return None


def metrics_in(output: Path) -> Iterator[dict[str, Any]]:
    """Yields the line of each step, up to any that was cut off by a kill."""
    with contextlib.suppress(OSError, ValueError), (output / METRICS).open("rb") as lines:
        yield from map(json.loads, lines)


def eval_losses_in(output: Path, since: int = 0) -> dict[int, float]:
    """Returns the finite evaluation losses after step `since`, by step."""
    losses = {}
    with contextlib.suppress(OSError, ValueError), (output / METRICS).open("rb") as lines:
        for values in (json.loads(line) for line in lines if b'"eval_loss"' in line):
            if values["eval_loss"] is not None and values["step"] > since:
                losses[values["step"]] = values["eval_loss"]
    return losses


@contextlib.contextmanager
def claimed(output: Path) -> Iterator[None]:
    """Refuses a folder that is in use, or in which a run would overwrite what is not its own."""
    with locked(output):
        _check_is_resumable(output)
        yield


def _check_is_resumable(output: Path) -> None:
    for name in () if checkpoints_in(output / CHECKPOINTS) else (MODEL, ADAPTER):
        if (output / name).exists():
            raise InputError(
                f"{output} already holds a trained {name}, and no checkpoint to go on from; remove "
                f"{output / name}, or choose another folder with --output=..."
            )
    with contextlib.suppress(OSError), (output / METRICS).open("rb") as lines:
        first = lines.readline(1 << 16)
        is_whole = first.endswith(b"\n") or not first.startswith(b'{"step": ')
        if first and is_whole and b'"tokens_per_s"' not in first:
            raise _foreign(output / METRICS)
    with contextlib.suppress(OSError), (output / STATUS).open("rb") as file:
        if (text := file.read(1 << 10)) and b'"useful_seconds"' not in text:
            raise _foreign(output / STATUS)


def _foreign(file: Path) -> InputError:
    return InputError(
        f"{file} is another program's, and this run would overwrite it; move it, or choose "
        "another folder with --output=..."
    )


class ExportPlan(NamedTuple):
    """What an export is made of. It is made again if any of this changes."""

    step: int  # The weights are those of this step's checkpoint.
    steps: int  # The card tells of this many.
    dtype: str


def is_exported(output: Path, plan: ExportPlan) -> bool:
    """Whether the export is the one planned, and still has all its files."""
    note = _note_of_export(output)
    return note.get("plan") == _identity_of(output, plan) and all(
        published_folder.is_complete(output / name, files) for name, files in note["files"].items()
    )


def exported_files(output: Path) -> dict[str, Digests]:
    files: dict[str, Digests] = _note_of_export(output).get("files", {})
    return files


def note_export(output: Path, plan: ExportPlan, files: dict[str, Digests]) -> None:
    note = {"plan": _identity_of(output, plan), "files": files}
    disk.replace_text(output / _EXPORTED, json.dumps(note))


def _note_of_export(output: Path) -> dict[str, Any]:
    """The result is empty if there is no note, or if it is from a release that listed no files."""
    with contextlib.suppress(OSError, ValueError):
        if isinstance(note := json.loads((output / _EXPORTED).read_bytes()), dict):
            return note
    return {}


def _identity_of(output: Path, plan: ExportPlan) -> list[object]:
    return [str(manifest_file.read(checkpoint_of(output, plan.step))[1]), *plan]


@contextlib.contextmanager
def locked(output: Path) -> Iterator[None]:
    """Keeps other runs out, as long as this process or a fork of it lives within the block.

    If the run writes nothing, it leaves nothing.
    """
    path, is_new = output / ".lock", not output.exists()
    with contextlib.ExitStack() as cleanup:
        try:
            output.mkdir(parents=True, exist_ok=True)
            is_free = _take(cleanup.enter_context(path.open("ab")))
        except OSError as error:
            raise InputError(f"cannot write to the output {output}: {error.strerror}") from error
        if not is_free:
            raise InputError(
                f"another run is using {output}; stop it, or choose another folder with "
                "--output=..."
            )
        if is_new:
            cleanup.callback(_remove_if_unused, output, path)
        yield


def _take(lock: BinaryIO) -> bool:
    """filelock would not do, since it lets go of a lock in a fork."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(0.05)
    return False


def _remove_if_unused(output: Path, lock: Path) -> None:
    with contextlib.suppress(OSError):
        if list(output.iterdir()) == [lock]:
            lock.unlink()
            output.rmdir()
