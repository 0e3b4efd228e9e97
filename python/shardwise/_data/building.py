"""Turns the records of some sources into the files of a corpus and of its held-out part."""

import contextlib
import datetime
import itertools
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import BinaryIO, NamedTuple

from transformers import PreTrainedTokenizerBase

from shardwise import _C
from shardwise._data import corpus, packing, records
from shardwise._data.columns import Columns
from shardwise._data.corpus import SourceCounts, Summary
from shardwise._data.documents import DocumentReader
from shardwise._data.errors import located
from shardwise._data.expanding import Expander
from shardwise._data.files import DataSource, names_of
from shardwise._data.picture_table import TableWriter
from shardwise._data.processor import ProcessorSource
from shardwise._data.segments import Document
from shardwise._data.settings import Data
from shardwise._data.template import Template
from shardwise._data.tokenizing import Chunk, Encoder
from shardwise._utils.progress_bar import ProgressBar
from shardwise.errors import InputError


@dataclass(frozen=True)
class Tokenization:
    """All that decides a corpus's rows, besides its records."""

    settings: Data  # Its `max_len` is a number.
    tokenizer: PreTrainedTokenizerBase
    stop_ids: tuple[int, ...]  # The model's generation config stops at these.
    today: datetime.date
    vocabulary: int  # The model has this many tokens.
    processor: ProcessorSource | None = None  # A model that takes only text has none.

    def template(self) -> Template:
        return Template(self.tokenizer, self.stop_ids, self.today, self.settings.special_tokens)


class Holdout(NamedTuple):
    fraction: float
    seed: int


def weights_of(origins: list[DataSource]) -> list[float] | None:
    """Without any weight, the sources are read as one."""
    weights = [origin.weight for origin in origins]
    return [weight or 1.0 for weight in weights] if any(weights) and len(weights) > 1 else None


def write(
    files: list[BinaryIO],
    scratch: BinaryIO,
    table: TableWriter,
    origins: list[DataSource],
    reading: Tokenization,
    holdout: Holdout | None,
    inputs: str,
) -> None:
    """Writes the corpus to the first of `files`, and what `holdout` draws to the second."""
    settings, max_len = reading.settings, int(reading.settings.max_len)
    processor = reading.processor
    encoder = Encoder(reading.tokenizer, max_len, settings.overlong, processor)
    sources = [SourceCounts() for _ in origins]
    with contextlib.closing(_documents(origins, reading, sources)) as read:
        if processor is None:
            spool = packing.Spool(encoder.chunks_of(read), scratch)
        else:
            expander = Expander(processor, reading.tokenizer, table)
            with contextlib.closing(expander.expanded(read)) as expanded:
                spool = packing.Spool(encoder.chunks_of(expanded), scratch)
            expander.check_no_picture_is_missing()
    pictures = table.finish()
    seq_len = spool.fitting_length(max_len) if settings.seq_len == "auto" else settings.seq_len
    counts = encoder.counts
    summary = Summary(
        inputs,
        seq_len,
        sources,
        counts.dropped,
        counts.truncated,
        sorted(counts.stop_ids),
        pictures,
    )

    trained: Iterable[Chunk] = spool
    if holdout is not None:
        is_held_out = _held_out(spool, holdout, origins)
        held_out = (chunk for index, chunk in spool.numbered() if is_held_out[index])
        of_part = Summary(inputs, seq_len, [SourceCounts() for _ in origins], pictures=pictures)
        corpus.write(files[1], _rows(held_out, of_part, is_weighted=False), of_part)
        trained = (chunk for index, chunk in spool.numbered() if not is_held_out[index])
    corpus.write(files[0], _rows(trained, summary, weights_of(origins) is not None), summary)


def _documents(
    origins: list[DataSource], reading: Tokenization, sources: list[SourceCounts]
) -> Generator[Document, None, None]:
    settings, template = reading.settings, reading.template()
    shared = Columns(settings.columns)  # Each of these has to be in only one of the sources.
    for index, (origin, counts) in enumerate(zip(origins, sources, strict=True)):
        columns = shared if origin.columns is None else Columns(origin.columns)
        limits = reading.vocabulary, int(settings.max_len)
        reader = DocumentReader(columns, template, *limits, reading.processor is not None)
        count = 0
        with contextlib.closing(_documents_in(origin, reader, settings.encoding)) as documents:
            for document in itertools.islice(documents, settings.limit):
                count += 1
                yield document._replace(source=index)
        counts.is_cut_short = count == settings.limit
        counts.passed_over = sorted(columns.passed_over)
        columns.passed_over.clear()
        if columns is not shared:
            _check_columns(columns, [origin])
    _check_columns(shared, origins)


def _documents_in(
    origin: DataSource, reader: DocumentReader, encoding: str
) -> Generator[Document, None, None]:
    size = sum(file.stat().st_size for file in origin.files)
    unit = "B" if origin.files else " records"
    title = f"tokenising {origin.path}"
    with ProgressBar(desc=title, total=size or None, unit=unit, unit_scale=True) as bar:
        for files in [[file] for file in origin.files] or [[]]:
            reader = replace(reader, folder=files[0].parent if files else None)
            part = origin._replace(files=files)
            for location, record in records.of(part, encoding, reader.names, bar.update):
                with located(location):
                    document = reader.read(location, record)
                if document is not None:
                    yield document


def _check_columns(columns: Columns, origins: list[DataSource]) -> None:
    if origins[0].split == "train":  # Evaluation may do without a column such as "system".
        with located(names_of(origins)):
            columns.check_all_were_found()


def _held_out(spool: packing.Spool, holdout: Holdout, origins: list[DataSource]) -> list[bool]:
    total = spool.documents
    count = round(holdout.fraction * total)
    lead = f"data.eval_fraction is {holdout.fraction}, but"
    if total == 1:
        raise InputError(
            f"{lead} {names_of(origins)} has only one record, as any text file has; put some of "
            "it in another file, and name that in data.eval_path"
        )
    if total > 0 and count in (0, total):
        raise InputError(
            f"{lead} that rounds to {'all' if count else 'none'} of the {total:,} records of "
            f"{names_of(origins)}; set it between {1 / total:.2g} and {1 - 1 / total:.6g}"
        )
    is_held_out = _C.held_out(spool.digests(), count, holdout.seed)
    if total > 0 and not any(is_held_out):
        raise InputError(
            f"{lead} all {total:,} records of {names_of(origins)} are the same, so none can be "
            "held out; name other records in data.eval_path"
        )
    return is_held_out


def _rows(chunks: Iterable[Chunk], summary: Summary, is_weighted: bool) -> Iterator[bytes]:
    """Packs the chunks, and counts what each source gives. One with a weight shares no row."""

    def counted() -> Iterator[Chunk]:
        for chunk in chunks:
            summary.sources[chunk.source].documents += packing.opens_document(chunk)
            summary.sources[chunk.source].tokens += len(chunk.tokens)
            yield chunk

    if not is_weighted:
        yield from packing.packed(counted(), summary.seq_len)
        return
    for source, own in itertools.groupby(counted(), lambda chunk: chunk.source):
        for row in packing.packed(own, summary.seq_len):
            summary.sources[source].rows += 1
            yield row
