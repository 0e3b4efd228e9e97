"""Changes to files that survive a crash."""

import os
from pathlib import Path


def sync(path: Path) -> None:
    """Puts a file's contents on the disk, or a folder's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(draft: Path, path: Path) -> None:
    """Renames a file or folder, once it is on the disk."""
    sync(draft)
    draft.replace(path)
    sync(path.parent)


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def replace_text(path: Path, text: str) -> None:
    draft_of(path).write_text(text, encoding="utf-8")
    publish(draft_of(path), path)
