"""The pictures of a corpus, by number, in a SQLite file beside its rows.

It holds the pictures that records have within them. Of those in files it has only the paths.
"""

import hashlib
import os
import sqlite3
import threading
import weakref
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from shardwise._data import picture_files
from shardwise._data.errors import LostPictureError, RecordError
from shardwise._data.picture_files import Picture
from shardwise._data.processor import Size

_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE pictures (
    number INTEGER PRIMARY KEY, digest BLOB UNIQUE, width, height, tokens, path BLOB, contents BLOB
);
CREATE TABLE files (path BLOB PRIMARY KEY, stamp TEXT);
CREATE TABLE about (fingerprint TEXT);
"""


class Checked(NamedTuple):
    """A picture that has been decoded whole."""

    picture: Picture
    stamp: str  # It changes when the picture's file does.
    digest: bytes
    size: Size

    @classmethod
    def of(cls, picture: Picture) -> "Checked":
        stamp = _stamp_of(picture) if isinstance(picture, Path) else ""
        contents = picture_files.contents_of(picture)
        size = picture_files.decoded(contents, picture_files.name_of(picture)).size
        return cls(picture, stamp, _digest_of(contents), size)


class Entry(NamedTuple):
    path: Path | None
    size: Size
    tokens: int


class TableWriter:
    def __init__(self, file: Path) -> None:
        self._database = sqlite3.connect(file)
        self._database.executescript(_SCHEMA)
        self._fingerprint = hashlib.sha256()
        self.is_empty = True

    def add(self, checked: Checked, tokens: int) -> int:
        """Returns the picture's number, which copies of it share."""
        picture, stamp, digest, size = checked
        path, contents = (bytes(picture), None) if isinstance(picture, Path) else (None, picture)
        run = self._database.execute
        row = digest, *size, tokens, path, contents
        run("INSERT OR IGNORE INTO pictures VALUES (NULL, ?, ?, ?, ?, ?, ?)", row)
        if path is not None:
            run("INSERT OR IGNORE INTO files VALUES (?, ?)", (path, stamp))
        self._fingerprint.update(digest)
        self.is_empty = False
        return int(run("SELECT number FROM pictures WHERE digest = ?", (digest,)).fetchone()[0])

    def finish(self) -> str:
        """Returns a digest of the pictures, which is empty if there are none."""
        fingerprint = "" if self.is_empty else self._fingerprint.hexdigest()
        self._database.execute("INSERT INTO about VALUES (?)", (fingerprint,))
        self._database.commit()
        return fingerprint

    def close(self) -> None:
        self._database.close()


class PictureTable:
    """Any thread may read it."""

    def __init__(self, file: Path) -> None:
        self._path, self._lock = file, threading.Lock()
        self._connections: dict[int, sqlite3.Connection] = {}
        self.fingerprint = ""
        self.fingerprint = self._fingerprint_in(self._database)

    @property
    def _database(self) -> sqlite3.Connection:
        """A rank that is forked opens its own, since SQLite's must not cross a fork."""
        if os.getpid() not in self._connections:
            address = f"{self._path.absolute().as_uri()}?immutable=1"
            database = sqlite3.connect(address, uri=True, check_same_thread=False)
            weakref.finalize(self, database.close)
            if self.fingerprint not in ("", self._fingerprint_in(database)):
                raise LostPictureError(
                    f"another run has replaced the picture cache {self._path}; put the pictures "
                    "back as they were, and run the same command to resume"
                )
            self._connections[os.getpid()] = database
        return self._connections[os.getpid()]

    @staticmethod
    def _fingerprint_in(database: sqlite3.Connection) -> str:
        return str(database.execute("SELECT * FROM about").fetchone()[0])

    def is_current(self) -> bool:
        """Whether all the files are as they were when it was written."""
        files = self._database.execute("SELECT * FROM files")
        return all(_stamp_of(_as_path(path)) == stamp for path, stamp in files)

    def entry(self, number: int) -> Entry:
        path, width, height, tokens = self._row(number, "path, width, height, tokens")
        return Entry(_as_path(path) if path else None, (width, height), tokens)

    def image(self, number: int) -> Image.Image:
        path, contents, digest = self._row(number, "path, contents, digest")
        picture = _as_path(path) if path else contents
        try:
            contents = picture_files.contents_of(picture)
        except RecordError as error:
            raise LostPictureError(
                f"the picture {picture} can no longer be read; put it back, and run the same "
                "command to resume"
            ) from error
        if _digest_of(contents) == digest:
            return picture_files.decoded(contents, picture_files.name_of(picture))
        if not path:
            raise self._damage()
        raise LostPictureError(
            f"the picture {picture} has changed; put it back, and run the same command to resume"
        )

    def _row(self, number: int, columns: str) -> tuple[Any, ...]:
        query = f"SELECT {columns} FROM pictures WHERE number = ?"
        try:
            with self._lock:
                return tuple(self._database.execute(query, (number,)).fetchone())
        except (sqlite3.Error, TypeError) as error:
            raise self._damage() from error

    def _damage(self) -> LostPictureError:
        return LostPictureError(f"the picture cache {self._path} is damaged; remove it")


def _as_path(name: bytes) -> Path:
    return Path(os.fsdecode(name))


def _digest_of(contents: bytes) -> bytes:
    return hashlib.sha256(contents).digest()[:16]


def _stamp_of(file: Path) -> str:
    try:
        stat = file.stat()
    except OSError:
        return ""
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
