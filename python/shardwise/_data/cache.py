"""Opens a corpus, which is tokenised only if the user's cache does not have it."""

import contextlib
import datetime
import hashlib
import os
import tempfile
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock
from rich.console import Console
from rich.progress import Progress
from transformers import PreTrainedTokenizerBase

from shardwise._data import corpus, documents, packing, records
from shardwise._data.columns import Columns
from shardwise._data.corpus import Corpus, Summary
from shardwise._data.errors import located
from shardwise._data.files import DataSource
from shardwise._data.segments import Document
from shardwise._data.settings import Data
from shardwise._data.template import Template, shows_date
from shardwise._data.tokenizing import Encoder
from shardwise._utils import disk
from shardwise._utils.text import printable
from shardwise.errors import InputError

_VERSION = 2  # Raise it when the file's layout changes, or how records become rows.


@dataclass(frozen=True)
class Tokenization:
    """All that decides a corpus's rows, besides its records."""

    settings: Data  # Its `max_len` is a number.
    tokenizer: PreTrainedTokenizerBase
    stop_ids: tuple[int, ...]  # The model's generation config stops at these.
    today: datetime.date

    def template(self) -> Template:
        return Template(self.tokenizer, self.stop_ids, self.today, self.settings.special_tokens)

    def digest(self, origin: DataSource, seq_len: int | str) -> str:
        tokenizer: Any = self.tokenizer
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
        return _digest(
            (_VERSION, origin.path, origin.split, origin.left_out, seq_len),
            self.settings.model_dump(exclude={"path", "eval_path", "seq_len"}),
            (type(tokenizer).__name__, rules, tokenizer.special_tokens_map, self.stop_ids),
            (tokenizer.chat_template, shows_date(tokenizer) and self.today),
        )


def open_corpus(origin: DataSource, reading: Tokenization) -> Corpus:
    """Of the ranks that share a cache, one tokenises while the others wait."""
    stats = ((file, file.stat()) for file in origin.files)
    inputs = _digest(*((f, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for f, s in stats))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shardwise", "tokens")
    file = cache / reading.digest(origin, reading.settings.seq_len)
    try:
        cache.mkdir(0o700, parents=True, exist_ok=True)  # The text can be read from its tokens.
        with _locked(file):
            with contextlib.suppress(OSError, ValueError, TypeError):
                if (found := Corpus(file)).summary.inputs == inputs:
                    return found
            _write(file, origin, reading, inputs)
            made = Corpus(file)
            # A run that resumes asks for the length that was chosen here.
            if (alias := cache / reading.digest(origin, made.summary.seq_len)) != file:
                with contextlib.suppress(OSError):
                    alias.unlink(missing_ok=True)
                    alias.hardlink_to(file)
            return made
    except OSError as error:
        raise InputError(
            f"cannot keep the tokens of {origin.path} in {cache}: {error.strerror}; set "
            "XDG_CACHE_HOME to another folder"
        ) from error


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


def _write(file: Path, origin: DataSource, reading: Tokenization, inputs: str) -> None:
    settings, staging = reading.settings, disk.staging_path(file)
    max_len = int(settings.max_len)
    encoder = Encoder(reading.tokenizer, max_len, settings.overlong)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(staging.unlink, missing_ok=True)
        scratch = cleanup.enter_context(tempfile.TemporaryFile(dir=file.parent))
        with contextlib.closing(_documents(origin, reading)) as read:
            spool = packing.Spool(encoder.chunks_of(read), scratch)
        seq_len = spool.fitting_length(max_len) if settings.seq_len == "auto" else settings.seq_len
        counts = encoder.counts
        summary = Summary(
            inputs,
            seq_len,
            spool.documents,
            counts.dropped,
            counts.truncated,
            sorted(counts.stop_ids),
        )
        with open(staging, "wb", opener=_private) as out:
            corpus.write(out, packing.packed(spool, seq_len), summary)
        disk.publish(staging, file)


def _documents(origin: DataSource, reading: Tokenization) -> Generator[Document, None, None]:
    columns, template = Columns(reading.settings.columns), reading.template()
    console = Console(highlight=False, soft_wrap=True)
    if not console.is_terminal:
        console.out(printable(f"tokenising {origin.path}"))
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("tokenising", total=sum(f.stat().st_size for f in origin.files) or None)
        for location, record in records.of(
            origin, reading.settings.encoding, columns, lambda count: bar.advance(task, count)
        ):
            with located(location):
                document = documents.of_record(location, record, columns, template)
            if document is not None:
                yield document
    if origin.split == "train":  # Evaluation may do without a column such as "system".
        with located(str(origin.path)):
            columns.check_all_were_found()
