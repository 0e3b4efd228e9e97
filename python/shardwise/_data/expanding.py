"""Checks the pictures of documents, and puts their tokens in the places of their placeholders."""

import collections
import itertools
import os
import re
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from transformers import PreTrainedTokenizerBase

from shardwise._data.errors import RecordError, located
from shardwise._data.picture_table import Checked, TableWriter
from shardwise._data.placeholders import PLACEHOLDER
from shardwise._data.processor import ProcessorSource
from shardwise._data.segments import Document, Run, Segment
from shardwise.errors import InputError

_MOST_THREADS = 8
_DOCUMENTS_AHEAD = 32


class Expander:
    """Decodes each picture once, in threads, and enters it in `table`."""

    def __init__(
        self, source: ProcessorSource, tokenizer: PreTrainedTokenizerBase, table: TableWriter
    ) -> None:
        self._source, self._table = source, table
        added = tokenizer.added_tokens_decoder.get(source.token)
        self._token_text = added.content if added else None
        self._special = [
            one.content for one in tokenizer.added_tokens_decoder.values() if one.special
        ]
        self._stray: tuple[str, str] | None = None  # A location, and the placeholder that is there.

    def expanded(self, documents: Iterable[Document]) -> Generator[Document, None, None]:
        pending: collections.deque[tuple[Document, list[Future[Checked]]]] = collections.deque()
        pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS))
        try:
            for document in documents:
                pending.append((document, [pool.submit(Checked.of, p) for p in document.pictures]))
                # A long text is read from its file as it is tokenised, so it cannot wait.
                while len(pending) > (_DOCUMENTS_AHEAD if document.has_prompt else 0):
                    yield self._finished(*pending.popleft())
            while pending:
                yield self._finished(*pending.popleft())
        finally:
            pool.shutdown(cancel_futures=True)

    def check_no_picture_is_missing(self) -> None:
        """Call this after the last document. In data without pictures, a placeholder is text."""
        if self._stray and not self._table.is_empty:
            location, placeholder = self._stray
            raise InputError(
                f'{location}: the record has the placeholder {placeholder}, but no "images"; add '
                "the picture, or remove the placeholder"
            )

    def _finished(self, document: Document, checks: list[Future[Checked]]) -> Document:
        if not checks:
            return document._replace(segments=self._watched(document))
        processor, texts, runs = self._source.open(), [], []
        with located(document.location):
            for checked in map(Future.result, checks):
                text, lengths = processor.expansion_of(checked.size)
                number = self._table.add(checked, sum(lengths))
                texts.append(text)
                runs += [Run(number, length) for length in lengths]
            segments = _with_texts(
                list(self._apart(document.segments)), processor.placeholder, texts
            )
        return document._replace(segments=segments, pictures=(), runs=runs)

    def _apart(self, segments: Iterable[Segment]) -> Iterator[Segment]:
        """A picture in an answer is not learnt, and nor are the special tokens that frame it."""
        placeholder = self._source.open().placeholder
        for segment in segments:
            if not (segment.is_label and placeholder in segment.text):
                yield segment
                continue
            others = (one for one in self._special if one not in (placeholder, segment.stop))
            frame = f"(?:{'|'.join(map(re.escape, others))})?"
            *parts, last = re.split(f"({frame}{re.escape(placeholder)}{frame})", segment.text)
            yield from map(Segment, parts, itertools.cycle((True, False)))
            yield segment._replace(text=last)

    def _watched(self, document: Document) -> Iterator[Segment]:
        spellings = [self._token_text, PLACEHOLDER if document.has_prompt else None]
        for segment in document.segments:
            found = [one for one in spellings if one and one in segment.text]
            found += [str(self._source.token)] * (self._source.token in (segment.ids or ()))
            if found and self._stray is None:
                self._stray = document.location, found[0]
            yield segment


def _with_texts(segments: list[Segment], placeholder: str, texts: list[str]) -> list[Segment]:
    if (count := sum(segment.text.count(placeholder) for segment in segments)) != len(texts):
        raise RecordError(
            f"the chat template writes {placeholder} {count} time(s) for the record's "
            f"{len(texts)} picture(s); put pictures only in the user's messages, or set "
            'model.chat_template to a Jinja file that writes it for each {"type": "image"} part'
        )
    in_turn, pattern = iter(texts), re.compile(re.escape(placeholder))
    return [one._replace(text=pattern.sub(lambda _: next(in_turn), one.text)) for one in segments]
