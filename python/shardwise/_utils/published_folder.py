"""Replaces an exported folder, and keeps whatever the user has added to it or changed in it."""

import hashlib
import itertools
import re
import shutil
from pathlib import Path

from shardwise._utils import disk

# For each file that an export wrote, by its name in the folder, a digest of its content.
Digests = dict[str, str]

_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_SETTINGS = re.compile(r"(adapter_|generation_|tokenizer_)?config\.json|tokenizer\.json|.*\.jinja")


def is_complete(folder: Path, digests: Digests) -> bool:
    """Whether no file is missing, and no weights are cut short."""
    return not _aside(folder.resolve()).exists() and all(
        (path := folder / name).is_file()
        and (not _WEIGHTS.fullmatch(name) or _digest(path, name) == digest)
        for name, digest in digests.items()
    )


def publish(staging: Path, folder: Path, previous: Digests) -> Digests:
    """Puts `staging` in the place of `folder`, with the user's files, and returns its digests.

    The folder appears complete. After a kill at any point, the next call still loses nothing.
    """
    names = sorted(str(path.relative_to(staging)) for path in staging.rglob("*") if path.is_file())
    digests = {name: _digest(staging / name, name) for name in names}
    for path in staging.rglob("*"):
        disk.sync(path)
    old = _aside(folder)
    if old.exists() and folder.exists():
        _move_users_files(old, folder, Path(), previous)
    if folder.exists():
        folder.rename(old)
    disk.publish(staging, folder)
    if old.exists():
        _move_users_files(old, folder, Path(), previous)
    return digests


def _aside(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.old")


def _digest(path: Path, name: str) -> str:
    if _WEIGHTS.fullmatch(name):  # Hashing weights would take as long as writing them.
        return f"{path.stat().st_size} bytes"
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _move_users_files(old: Path, new: Path, within: Path, previous: Digests) -> None:
    """Moves what is the user's from a folder of `old` to `new`, and removes the rest."""
    for path in sorted((old / within).iterdir()):
        name = str(within / path.name)
        target = new / name
        has_ours = any(one.startswith(f"{name}/") for one in previous)
        if path.is_dir() and not path.is_symlink() and (has_ours or target.is_dir()):
            _move_users_files(old, new, within / path.name, previous)
        elif not _is_ours(path, name, target, previous):
            target.parent.mkdir(parents=True, exist_ok=True)
            may_replace = path.is_file() and target.is_file() and not _is_essential(name)
            path.replace(target if may_replace or not target.exists() else _free_name(target))
    shutil.rmtree(old / within)


def _is_essential(name: str) -> bool:
    """Whether the run's version of a file must keep the name. Otherwise the user's does."""
    return bool(_WEIGHTS.fullmatch(name) or _SETTINGS.fullmatch(name))


def _is_ours(path: Path, name: str, target: Path, previous: Digests) -> bool:
    if not path.is_file():
        return False
    if _WEIGHTS.fullmatch(name) and not previous:  # Earlier releases kept no digests.
        return True
    return _digest(path, name) in (previous.get(name), target.is_file() and _digest(target, name))


def _free_name(path: Path) -> Path:
    names = (f"{path.name}.previous{number or ''}" for number in itertools.count())
    return next(one for one in map(path.with_name, names) if not one.exists())
