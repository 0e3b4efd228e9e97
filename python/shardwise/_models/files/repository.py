"""The files of a model, in a folder or on the hub."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hub
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RevisionNotFoundError,
)

from shardwise._compat import known_absence_in
from shardwise._utils.input_errors import summary_of
from shardwise._utils.progress_bar import ProgressBar
from shardwise.errors import InputError

_CONFIGS = ["config.json", "adapter_config.json"]


class _Download(ProgressBar):
    """Unlike the hub's own bar, this shows in a log too."""

    def __init__(self, *, desc: str = "", **options: Any) -> None:
        super().__init__(desc=f"downloading {desc.rpartition('/')[2]}", **options)


def is_inside(file: str) -> bool:
    """Whether a name stays within its folder. It may be a link, as all in the hub's cache are."""
    path = PurePosixPath(file)
    return not path.is_absolute() and ".." not in path.parts and "\0" not in file


@dataclass(frozen=True)
class Repository:
    """A model's folder or hub repository.

    Unlike transformers, this never takes a file that the hub fails to send for a missing one.
    """

    name: str
    revision: str | None = None
    is_pinned: bool = False  # Whether a revision was asked for.

    @classmethod
    def open(cls, name: str, revision: str | None = None) -> "Repository":
        """Resolves `revision` once, so that all files come from the same commit."""
        is_pinned = revision is not None
        if not Path(name).exists():
            with suppress(Exception):  # Asking for a file will say better what is wrong.
                offline = hub.is_offline_mode()
                revision = hub.resolve_revision(name, revision=revision, local_files_only=offline)
        return cls(name, revision, is_pinned)

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_absolute() or Path(self.name).is_dir()

    @property
    def commit(self) -> str | None:
        """The hub's commit that its files come from."""
        configs = () if self.is_local else map(self._cached, _CONFIGS)
        return next((Path(path).parent.name for path in configs if isinstance(path, str)), None)

    @functools.cached_property
    def files(self) -> list[str]:
        """The names of all files, or of the cached ones if the hub has never given a list."""
        if self.is_local:
            return _files_in(Path(self.name))
        if self._listing is not None:
            return self._listing
        cached = [path for path in map(self._cached, _CONFIGS) if isinstance(path, str)]
        return _files_in(Path(cached[0]).parent) if cached else []

    @functools.cached_property
    def _listing(self) -> list[str] | None:
        """The hub's list of files, which its cache keeps, or None if neither gives one."""
        if (listing := self._cached_listing()) is not None:
            return listing
        with self._asking_for("its list of files"):
            try:
                hub.snapshot_download(self.name, revision=self.revision, allow_patterns=_CONFIGS)
            except LocalEntryNotFoundError as error:
                if not _is_not_found(error):  # Some mirrors serve files, but no lists.
                    raise
        return self._cached_listing()

    def find(self, file: str) -> Path | None:
        """Returns the path of `file`, downloading it if need be, or None if there is none."""
        if not is_inside(file):
            raise InputError(
                f"'{self.name}' names the file {file!r}, which is outside its folder; move the "
                "file into the folder, and correct the name"
            )
        if self.is_local:
            path = Path(self.name, file)
            return path if os.path.lexists(path) else None
        is_unlisted = self._listing is not None and file not in self._listing
        if is_unlisted or self._cached(file) is known_absence_in(hub):
            return None
        with self._asking_for(file):
            try:
                return Path(
                    hub.hf_hub_download(
                        self.name, file, revision=self.revision, tqdm_class=_Download
                    )
                )
            except EntryNotFoundError as error:
                if hub.is_offline_mode() or (self._listing is None and _is_not_found(error)):
                    return None
                raise

    def _cached_listing(self) -> list[str] | None:
        with self._asking_for("its list of files"), suppress(CachedRepoTreeNotFoundError):
            return [one.path for one in hub.get_cached_repo_tree(self.name, revision=self.revision)]
        return None

    def _cached(self, file: str) -> object:
        commit = getattr(self.revision, "resolved", self.revision)
        return hub.try_to_load_from_cache(self.name, file, revision=commit)

    @contextmanager
    def _asking_for(self, what: str) -> Iterator[None]:
        try:
            yield
        except GatedRepoError as error:
            raise InputError(
                f"'{self.name}' is gated; ask for access on its page, and log in with "
                f"`hf auth login` or set HF_TOKEN ({summary_of(error)})"
            ) from error
        except RevisionNotFoundError as error:
            raise InputError(
                f"'{self.name}' has no branch, tag or commit '{self.revision}'; check "
                "model.revision"
            ) from error
        except Exception as error:
            raise InputError(
                f"cannot load the model '{self.name}', since the hub does not give {what}; check "
                f"the name{', model.revision' * self.is_pinned} and the network, or set "
                f"HF_HUB_OFFLINE=1 to make do with what is cached ({summary_of(error)})"
            ) from error


def _is_not_found(error: Exception) -> bool:
    """Whether the server answered 404, which the client reports as a failure if a mirror did."""
    return any(
        isinstance(one, HfHubHTTPError) and one.response.status_code == HTTPStatus.NOT_FOUND
        for one in (error, error.__cause__)
    )


def _files_in(folder: Path) -> list[str]:
    files = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files += [str(Path(parent, name).relative_to(folder)) for name in names]
    return sorted(files)
