"""Turns documents into int32 tokens, whose high bits are the flags of `plan/packing.h`."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from shardwise._C import DOCUMENT_START, ID_BITS, LABELLED, PICTURE
from shardwise._data.errors import located
from shardwise._data.processor import ProcessorSource
from shardwise._data.segments import Document, Segment, in_parts
from shardwise._data.settings import Overlong
from shardwise.errors import InputError

Tokens = NDArray[np.int32]

_CHARACTERS_AT_ONCE = 1 << 17
_CONTEXT = 64  # Characters.


class Chunk(NamedTuple):
    """The tokens of a record with a prompt, or of a part of a text."""

    tokens: Tokens
    has_prompt: bool
    source: int = 0


class _Job(NamedTuple):
    """A segment to tokenise. The first two fields tell its document from others."""

    number: int
    document: Document
    before: str  # The end of the text that precedes it.
    segment: Segment


_Encoded = tuple[_Job, list[int]]


@dataclass
class Counts:
    dropped: int = 0
    truncated: int = 0
    stop_ids: set[int] = field(default_factory=set)  # The tokens that end what is learnt.


class Encoder:
    """`overlong` says what becomes of a record with a prompt and more than `max_len` tokens."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_len: int,
        overlong: Overlong,
        processor: ProcessorSource | None,
    ) -> None:
        self._tokenizer = tokenizer
        self._image_token = processor.token if processor else None
        self._opens_chats = processor is not None and processor.opens_chats
        self._max_len = max_len
        self._overlong = overlong
        self._opening, self._closing = special_tokens_around(tokenizer)
        self.counts = Counts()

    def chunks_of(self, documents: Iterable[Document]) -> Iterator[Chunk]:
        batches = _in_batches(_jobs_of(documents))
        encoded = itertools.chain.from_iterable(map(self._encode, batches))
        for (_, document), group in itertools.groupby(encoded, lambda pair: pair[0][:2]):
            parts = self._flagged(document, group)
            if document.runs:
                parts = iter([self._with_pictures(document, np.concatenate(list(parts)))])
            if not document.has_prompt:
                yield from (Chunk(tokens, False, document.source) for tokens in parts)
            elif (tokens := self._within_limit(document, parts)) is not None:
                yield Chunk(tokens, True, document.source)

    def _flagged(self, document: Document, encoded: Iterator[_Encoded]) -> Iterator[Tokens]:
        """Sets the flags, and adds the special tokens around a document that lacks them."""
        is_closed, tail = document.has_special_tokens, ""
        for index, (job, ids) in enumerate(encoded):
            tokens = _labelled(ids) if job.segment.is_label else np.array(ids, np.int32)
            if index == 0:
                # Unlike a tokenizer, a processor adds the opening token that a template lacks.
                as_processor = job.segment.ids is None and (self._opens_chats or document.runs)
                if (as_processor or not document.has_special_tokens) and ids[:1] != self._opening:
                    tokens = np.concatenate([np.array(self._opening, np.int32), tokens])
                tokens[:1] = tokens[:1] & ID_BITS | DOCUMENT_START
            if job.segment.stop:
                is_closed = True
                self.counts.stop_ids.update(ids[-1:])
            tail = job.before + job.segment.text if job.segment.is_label else ""
            yield tokens

        if not is_closed:
            self.counts.stop_ids.update(self._closing[-1:])
            if not ((eos := self._tokenizer.eos_token) and tail.rstrip().endswith(str(eos))):
                yield _labelled(self._closing)

    def _with_pictures(self, document: Document, tokens: Tokens) -> Tokens:
        """Makes each image token a whole run, which has the number of its picture."""
        is_run = tokens & ID_BITS == self._image_token
        if is_run.sum() != len(document.runs):
            raise InputError(
                f"{document.location}: the record's text spells the model's image token; remove it"
            )
        repeats = np.ones(len(tokens), np.int64)
        numbers, repeats[is_run] = np.array(document.runs).T
        tokens[is_run] = numbers | PICTURE
        tokens = tokens.repeat(repeats)
        tokens[0] |= DOCUMENT_START
        return tokens

    def _within_limit(self, document: Document, parts: Iterator[Tokens]) -> Tokens | None:
        kept, count = [], 0
        for tokens in parts:
            kept.append(tokens)
            if (count := count + len(tokens)) > self._max_len:
                break
        else:
            return np.concatenate(kept)

        of_pictures = sum(run.length for run in document.runs)
        if self._overlong == "refuse":
            raise InputError(
                f"{document.location}: the record has more than {self._max_len:,} tokens "
                "(data.max_len); shorten it, raise data.max_len if the model's context allows, or "
                "set data.overlong to drop or truncate"
                + f". Its pictures take {of_pictures:,}, which model.processor can lower"
                * (of_pictures > 0)
            )
        tokens = np.concatenate(kept)
        labels = np.flatnonzero(tokens[: self._max_len] & LABELLED)
        # An answer cannot be learnt without the pictures that it is about.
        if self._overlong == "drop" or (of_pictures and len(labels) == 0):
            self.counts.dropped += 1
            return None
        self.counts.truncated += 1
        if len(labels) > 0:  # No label is within a picture, so a cut after one leaves all whole.
            return tokens[: labels[-1] + 1 if of_pictures else self._max_len]
        # The prompt alone is too long, so its start goes and the answer stays.
        return np.concatenate([tokens, *parts])[-self._max_len :]

    def _encode(self, jobs: list[_Job]) -> Iterator[_Encoded]:
        """Puts the preceding text before each segment, so it has the tokens of the whole text."""
        contexts = self._ids([job.before for job in jobs])
        wholes = self._ids([job.before + job.segment.text for job in jobs])
        for job, context, whole in zip(jobs, contexts, wholes, strict=True):
            if job.segment.ids is not None:
                yield job, job.segment.ids
            elif whole[: len(context)] == context:
                yield job, whole[len(context) :]
            else:
                yield job, self._continuation(job.segment.text)

    def _continuation(self, text: str) -> list[int]:
        """Tokenises a text behind a dummy, since some tokenizers put a space before a start."""
        for lead in "\n0§":
            context, whole = self._ids([lead, lead + text])
            if whole[: len(context)] == context:
                return whole[len(context) :]
        return self._ids([text])[0]

    def _ids(self, texts: list[str]) -> list[list[int]]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return list(self._tokenizer(texts, **options)["input_ids"])


def special_tokens_around(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """Returns the tokens that go before a document, and those that go after it."""
    bare, with_special = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    start = with_special.index(bare[0]) if bare else 0
    closing = with_special[start + len(bare) :]
    if tokenizer.eos_token_id is not None and tokenizer.eos_token_id not in closing:
        closing.append(tokenizer.eos_token_id)
    return with_special[:start], closing


def _labelled(ids: list[int]) -> Tokens:
    return np.array(ids, np.int32) | np.int32(LABELLED)


def _jobs_of(documents: Iterable[Document]) -> Iterator[_Job]:
    for number, document in enumerate(documents):
        before = ""
        with located(document.location):
            for segment in itertools.chain.from_iterable(map(_cut, document.segments)):
                yield _Job(number, document, before, segment)
                before = (before + segment.text)[-_CONTEXT:]


def _cut(segment: Segment) -> Iterator[Segment]:
    *parts, last = in_parts([segment.text])
    yield from (Segment(part, segment.is_label) for part in parts)
    if last or segment.ids:
        yield segment._replace(text=last)


def _in_batches(jobs: Iterator[_Job]) -> Iterator[list[_Job]]:
    batch, size = [], 0
    for job in jobs:
        batch.append(job)
        size += len(job.segment.ids or job.segment.text) + 2 * _CONTEXT
        if size >= _CHARACTERS_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
