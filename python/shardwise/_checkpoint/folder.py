"""How a save becomes visible: by one rename, of its manifest or else of a new folder.

Each save's files have names of their own, so they lie beside the old ones until then.
"""

import contextlib
import json
import re
import secrets
from pathlib import Path

from filelock import FileLock, Timeout

from shardwise._checkpoint import manifest_file
from shardwise._checkpoint.failures import explained
from shardwise._utils import disk
from shardwise.errors import CheckpointError

_LOCK = ".saving.lock"  # It is there only during a save, or after one was killed.
_SHARD_FILE = re.compile(r"rank\d+-(?P<save>[0-9a-f]{12})\.safetensors")


def shard_file(rank: int, save: str) -> str:
    return f"rank{rank}-{save}.safetensors"


def is_checkpoint_file(path: Path) -> bool:
    return path.name in (manifest_file.NAME, _LOCK) or bool(_SHARD_FILE.fullmatch(path.name))


class StagedSave:
    """A save that is under way. Only rank 0 has one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.save = secrets.token_hex(6)
        with explained(f"save a checkpoint at {path}"):
            self.is_new = not path.exists()
            self._folder = disk.staging_path(path) if self.is_new else path
            self._folder.mkdir(parents=True, exist_ok=True)
            self._check_is_ours()
            # A background save may end in another thread than the one that began it.
            self._lock = FileLock(self._folder / _LOCK, thread_local=False)
            try:
                self._lock.acquire(blocking=False)
            except Timeout:
                problem = f"another job is saving to {path}; choose another path"
                raise CheckpointError(problem) from None
        self._remove_stale_files()

    def commit(self, manifest: manifest_file.Manifest) -> None:
        with explained(f"write {self._path / manifest_file.NAME}"):
            for name in manifest["files"]:
                if not (self._folder / name).exists():
                    raise CheckpointError(
                        f"{name} is not in {self._folder}; all ranks must save to one folder, on "
                        "a file system that they share"
                    )
            disk.sync(self._folder)
            disk.replace_text(self._folder / manifest_file.NAME, manifest_file.to_text(manifest))
            if self.is_new:
                disk.publish(self._folder, self._path)

    def close(self) -> None:
        """Leaves whichever save is visible, and nothing of the other."""
        self._remove_stale_files()
        with contextlib.suppress(OSError):
            # The lock's file has moved with a new folder if that was published.
            (self._folder if self._folder.exists() else self._path).joinpath(_LOCK).unlink()
            if self.is_new:
                self._folder.rmdir()
        self._lock.release()

    def _check_is_ours(self) -> None:
        path = self._folder / manifest_file.NAME
        with contextlib.suppress(FileNotFoundError, ValueError, RecursionError):
            text = path.read_bytes()
            if b"crc32c" not in text and json.loads(text) is not None:
                raise CheckpointError(f"{path} is not a checkpoint's; save to another folder")

    def _remove_stale_files(self) -> None:
        manifest = self._folder / manifest_file.NAME
        with contextlib.suppress(OSError):  # The next save removes any file that stays.
            disk.staging_path(manifest).unlink(missing_ok=True)
            if self.is_new:
                manifest.unlink(missing_ok=True)
            # The manifest is not parsed, since it may be damaged or of a newer version.
            text = manifest.read_bytes() if manifest.exists() else b""
            for file in self._folder.iterdir():
                match = _SHARD_FILE.fullmatch(file.name)
                if match and match["save"].encode() not in text:
                    file.unlink()
