"""The *payload* is a folder of compiled libraries, with a *variant* for each version of torch."""

import dataclasses
import hashlib
import json
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

SCHEMA_VERSION = 1
FILE_NAME = "manifest.json"
ROLES = ("core", "extension")

_Value = TypeVar("_Value")


class ManifestError(Exception):
    def __init__(self, problem: str, code: str = "payload_corrupt") -> None:
        super().__init__(problem)
        self.code = code


def release_of(version: str) -> str:
    """Drops a suffix such as `+cpu` or `+cu128`, since the core fits all builds of one release."""
    return version.partition("+")[0]


@dataclass(frozen=True)
class Library:
    path: str  # Within the payload.
    sha256: str


@dataclass(frozen=True)
class Variant:
    torch: str
    cxx11_abi: bool
    compiler: str
    commit: str | None
    libraries: dict[str, Library]  # By role.

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@dataclass(frozen=True)
class Manifest:
    folder: Path
    python_abi: str
    architecture: str
    variants: list[Variant]

    def as_dict(self) -> dict[str, Any]:
        return {
            "schema_version": SCHEMA_VERSION,
            "python_abi": self.python_abi,
            "architecture": self.architecture,
            "variants": [variant.as_dict() for variant in self.variants],
        }

    def verified(self, library: Library) -> Path:
        path = self.folder / library.path
        try:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
        except FileNotFoundError:
            raise ManifestError(f"{path} is missing", "payload_missing") from None
        except OSError as error:
            raise ManifestError(f"{path} cannot be read: {error.strerror}") from error
        if digest != library.sha256:
            raise ManifestError(
                f"{path} is corrupt: its SHA-256 is {digest}, but the manifest has {library.sha256}"
            )
        return path


def find_manifest() -> Manifest:
    # An editable install has two folders: the source, and what was built from it.
    folders = [Path(folder, "_payload") for folder in sys.modules["shardwise"].__path__]
    for folder in folders:
        if os.path.exists(folder / FILE_NAME):  # noqa: PTH110 - Path.exists may raise.
            return read_manifest(folder / FILE_NAME)
    places = " or ".join(map(str, folders))
    raise ManifestError(f"there is no {FILE_NAME} in {places}", "payload_missing")


def read_manifest(path: Path) -> Manifest:
    """Parses a manifest, and raises nothing but `ManifestError` whatever the file holds."""
    try:
        # Some installers link each file to a cache, and that is then the payload.
        return _parse(json.loads(path.read_bytes()), path.resolve().parent)
    except (OSError, ValueError, RuntimeError) as error:
        raise ManifestError(f"{path} is not a valid manifest: {error}") from error


def _field(owner: object, name: str, kind: type[_Value]) -> _Value:
    if not isinstance(owner, dict) or name not in owner:
        raise ValueError(f"{name!r} is missing")
    value = owner[name]
    if type(value) is not kind:
        raise ValueError(f"{name!r} must be of type {kind.__name__}, got {value!r:.60}")
    return value


def _parse(document: object, folder: Path) -> Manifest:
    schema = _field(document, "schema_version", int)
    if schema != SCHEMA_VERSION:
        raise ValueError(f"its schema version is {schema}, and this loader reads {SCHEMA_VERSION}")
    variants = [_parse_variant(one, folder) for one in _field(document, "variants", list)]
    targets = [(release_of(variant.torch), variant.cxx11_abi) for variant in variants]
    if not targets or len(set(targets)) < len(targets):
        listed = [variant.torch for variant in variants]
        raise ValueError(f"it needs one variant for each version of torch, but has {listed}")
    python_abi, architecture = (
        _field(document, key, str) for key in ("python_abi", "architecture")
    )
    return Manifest(folder, python_abi, architecture, variants)


def _parse_variant(variant: Any, folder: Path) -> Variant:
    libraries = _field(variant, "libraries", dict)
    return Variant(
        _field(variant, "torch", str),
        _field(variant, "cxx11_abi", bool),
        _field(variant, "compiler", str),
        None if variant.get("commit") is None else _field(variant, "commit", str),
        {role: _parse_library(_field(libraries, role, dict), folder) for role in ROLES},
    )


def _parse_library(library: object, folder: Path) -> Library:
    path, digest = _field(library, "path", str), _field(library, "sha256", str)
    if Path(path).is_absolute() or folder not in (folder / path).resolve().parents:
        raise ValueError(f"the path {path!r} leads out of the payload")
    if not re.fullmatch("[0-9a-f]{64}", digest):
        raise ValueError(f"{digest!r:.80} is not a SHA-256")
    return Library(path, digest)
