"""Opens a corpus, which is tokenised only if the user's cache does not have it."""

import contextlib
import hashlib
import os
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock

from shardwise._data import building
from shardwise._data.building import Holdout, Tokenization
from shardwise._data.corpus import Corpus, table_beside
from shardwise._data.files import DataSource, names_of
from shardwise._data.picture_table import TableWriter
from shardwise._data.template import shows_date
from shardwise._utils import disk
from shardwise.errors import InputError

_VERSION = 4  # Raise it when the file's layout changes, or how records become rows.


def open_corpora(
    origins: list[DataSource], reading: Tokenization, holdout: Holdout | None = None
) -> list[Corpus]:
    """Returns the corpus, and after it the part that `holdout` has taken from it, if any.

    Of the ranks that share a cache, one tokenises while the others wait.
    """
    stats = ((file, file.stat()) for origin in origins for file in origin.files)
    inputs = _digest(*((f, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for f, s in stats))
    cache = disk.user_cache("tokens")

    def files_for(seq_len: int | str) -> list[Path]:
        file = cache / _key(origins, reading, holdout, seq_len)
        return [file] if holdout is None else [file, file.with_suffix(".held-out")]

    files = files_for(reading.settings.seq_len)
    try:
        cache.mkdir(0o700, parents=True, exist_ok=True)  # The text can be read from its tokens.
        with _locked(files[0]):
            with contextlib.suppress(OSError, ValueError, TypeError, KeyError, sqlite3.Error):
                found = list(map(Corpus, files))
                if _are_current(found, inputs):
                    return found
            _write(files, origins, reading, holdout, inputs)
            made = list(map(Corpus, files))
            # A run that resumes asks for the length that was chosen here.
            aliases = files_for(made[0].summary.seq_len)
            links = dict(zip(aliases, files, strict=True))
            for alias, file in (links | {table_beside(aliases[0]): table_beside(files[0])}).items():
                with contextlib.suppress(OSError):
                    if alias != file:
                        alias.unlink(missing_ok=True)
                        alias.hardlink_to(file)
            return made
    except (OSError, sqlite3.OperationalError) as error:
        raise InputError(
            f"cannot keep the tokens of {names_of(origins)} in {cache}: "
            f"{getattr(error, 'strerror', error)}; set XDG_CACHE_HOME to another folder"
        ) from error


def _are_current(corpora: list[Corpus], inputs: str) -> bool:
    table = corpora[0].pictures
    made_from = {(corpus.summary.inputs, corpus.summary.pictures) for corpus in corpora}
    if made_from != {(inputs, table.fingerprint if table else "")}:
        return False
    return table is None or table.is_current()


def _key(
    origins: list[DataSource], reading: Tokenization, holdout: Holdout | None, seq_len: int | str
) -> str:
    tokenizer: Any = reading.tokenizer
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
    return _digest(
        (_VERSION, holdout, seq_len, building.weights_of(origins) is None, reading.vocabulary),
        [(origin.path, origin.split, origin.left_out, origin.columns) for origin in origins],
        reading.settings.model_dump(exclude={"path", "eval_path", "eval_fraction", "seq_len"}),
        (type(tokenizer).__name__, rules, tokenizer.special_tokens_map, reading.stop_ids),
        (tokenizer.chat_template, shows_date(tokenizer) and reading.today),
        reading.processor and reading.processor[:3],
    )


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


@contextlib.contextmanager
def _locked(file: Path) -> Iterator[None]:
    """A rank that refuses the data leaves its message, so that those who wait need not read it."""
    refusal = file.with_suffix(".refusal")
    refusal.unlink(missing_ok=True)  # One from before this wait may be about other data.
    with FileLock(file.with_suffix(".lock"), mode=0o600):
        with contextlib.suppress(FileNotFoundError):
            if problem := refusal.read_text("utf-8"):
                raise InputError(problem)
        try:
            yield
        except InputError as error:
            with contextlib.suppress(OSError), open(refusal, "wb", opener=_private) as out:
                out.write(str(error).encode(errors="backslashreplace"))
            raise


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _write(
    files: list[Path],
    origins: list[DataSource],
    reading: Tokenization,
    holdout: Holdout | None,
    inputs: str,
) -> None:
    stagings = list(map(disk.staging_path, files))
    with contextlib.ExitStack() as cleanup:
        scratch = cleanup.enter_context(tempfile.TemporaryFile(dir=files[0].parent))
        opened: list[BinaryIO] = []
        for staging in stagings:
            cleanup.callback(staging.unlink, missing_ok=True)
            opened.append(cleanup.enter_context(open(staging, "wb", opener=_private)))
        staged_table = disk.staging_path(table_beside(files[0]))
        cleanup.callback(staged_table.unlink, missing_ok=True)
        open(staged_table, "wb", opener=_private).close()
        with contextlib.closing(TableWriter(staged_table)) as table:
            building.write(opened, scratch, table, origins, reading, holdout, inputs)
        if not table.is_empty:
            disk.publish(staged_table, table_beside(files[0]))
        for out, staging, file in zip(opened, stagings, files, strict=True):
            out.close()
            disk.publish(staging, file)
