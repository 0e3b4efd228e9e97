"""Changes to files that survive a crash."""

import json
import os
from pathlib import Path


def sync(path: Path) -> None:
    """Puts a file's contents on the disk, or a folder's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(staging: Path, path: Path) -> None:
    """Renames a file or folder, once it is on the disk."""
    sync(staging)
    staging.replace(path)
    sync(path.parent)


def staging_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def replace_text(path: Path, text: str) -> None:
    staging_path(path).write_text(text, encoding="utf-8")
    publish(staging_path(path), path)


def replace_json(path: Path, value: object) -> None:
    """Readers see the old or the new, whole. It does not wait for the disk, as `publish` does."""
    staging = staging_path(path.with_name(f"{path.name}.{os.getpid()}"))
    try:
        staging.write_text(json.dumps(value, indent=2) + "\n")
        staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)


def user_cache(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shardwise", name)


def spill_folder() -> str:
    """Where offloaded activations go by default. /tmp is often in memory."""
    return os.environ.get("TMPDIR") or "/var/tmp"
