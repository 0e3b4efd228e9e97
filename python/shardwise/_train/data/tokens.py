"""Documents as *marked tokens*: int32 with the high bits of `plan/packing.h`."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from shardwise._C import DOCUMENT_START, ID_BITS, LABELLED
from shardwise._input_errors import InputError
from shardwise._train.data.pieces import Document, Piece, in_parts
from shardwise._train.problems import located
from shardwise._train.recipe import Overlong

Tokens = NDArray[np.int32]

_CHARACTERS_AT_ONCE = 1 << 17
_CONTEXT = 64  # Characters.


class Run(NamedTuple):
    """The tokens of a record with a prompt, or of a part of a text."""

    tokens: Tokens
    has_prompt: bool


class _Job(NamedTuple):
    """A piece to tokenise. The first two fields tell its document from others."""

    number: int
    document: Document
    before: str  # The end of the text that precedes it.
    piece: Piece


_Encoded = tuple[_Job, list[int]]


@dataclass
class Tally:
    dropped: int = 0
    truncated: int = 0
    stop_ids: set[int] = field(default_factory=set)  # The tokens that end what is learnt.


class Encoder:
    """`overlong` says what becomes of a record with a prompt and more than `max_len` tokens."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, max_len: int, overlong: Overlong
    ) -> None:
        self._tokenizer = tokenizer
        self._max_len = max_len
        self._overlong = overlong
        self._opening, self._closing = frame_of(tokenizer)
        self.tally = Tally()

    def runs_of(self, documents: Iterable[Document]) -> Iterator[Run]:
        batches = _in_batches(_jobs_of(documents))
        encoded = itertools.chain.from_iterable(map(self._encode, batches))
        for (_, document), group in itertools.groupby(encoded, lambda pair: pair[0][:2]):
            parts = self._marked(document, group)
            if not document.has_prompt:
                yield from (Run(tokens, False) for tokens in parts)
            elif (tokens := self._within_limit(document, parts)) is not None:
                yield Run(tokens, True)

    def _marked(self, document: Document, encoded: Iterator[_Encoded]) -> Iterator[Tokens]:
        """With the tokens that open and close a document, where it does not have them."""
        is_closed, tail = document.is_chat, ""
        for index, (job, ids) in enumerate(encoded):
            tokens = _labelled(ids) if job.piece.is_label else np.array(ids, np.int32)
            if index == 0:
                if not document.is_chat and ids[:1] != self._opening:
                    tokens = np.concatenate([np.array(self._opening, np.int32), tokens])
                tokens[:1] = tokens[:1] & ID_BITS | DOCUMENT_START
            if job.piece.stop:
                is_closed = True
                self.tally.stop_ids.update(ids[-1:])
            tail = job.before + job.piece.text if job.piece.is_label else ""
            yield tokens

        if not is_closed:
            self.tally.stop_ids.update(self._closing[-1:])
            if not ((eos := self._tokenizer.eos_token) and tail.rstrip().endswith(str(eos))):
                yield _labelled(self._closing)

    def _within_limit(self, document: Document, parts: Iterator[Tokens]) -> Tokens | None:
        kept, count = [], 0
        for tokens in parts:
            kept.append(tokens)
            if (count := count + len(tokens)) > self._max_len:
                break
        else:
            return np.concatenate(kept)

        if self._overlong == "refuse":
            raise InputError(
                f"{document.place}: the record has more than {self._max_len:,} tokens "
                "(data.max_len); shorten it, raise data.max_len if the model's context allows, or "
                "set data.overlong to drop or truncate"
            )
        if self._overlong == "drop":
            self.tally.dropped += 1
            return None
        self.tally.truncated += 1
        tokens = np.concatenate(kept)
        if (tokens[: self._max_len] & LABELLED).any():
            return tokens[: self._max_len]
        # The prompt alone is too long, so its start goes and the answer stays.
        return np.concatenate([tokens, *parts])[-self._max_len :]

    def _encode(self, jobs: list[_Job]) -> Iterator[_Encoded]:
        """With its context, a piece is tokenised as it would be within the whole text."""
        contexts = self._ids([job.before for job in jobs])
        wholes = self._ids([job.before + job.piece.text for job in jobs])
        for job, context, whole in zip(jobs, contexts, wholes, strict=True):
            is_clean_cut = whole[: len(context)] == context
            yield job, whole[len(context) :] if is_clean_cut else self._continuation(job.piece.text)

    def _continuation(self, text: str) -> list[int]:
        """Alone, the text might get the space that some tokenizers put at a start."""
        for lead in "\n0§":
            context, whole = self._ids([lead, lead + text])
            if whole[: len(context)] == context:
                return whole[len(context) :]
        return self._ids([text])[0]

    def _ids(self, texts: list[str]) -> list[list[int]]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return list(self._tokenizer(texts, **options)["input_ids"])


def frame_of(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """The tokens that go before a document and after it."""
    bare, dressed = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    start = dressed.index(bare[0]) if bare else 0
    closing = dressed[start + len(bare) :]
    if tokenizer.eos_token_id is not None and tokenizer.eos_token_id not in closing:
        closing.append(tokenizer.eos_token_id)
    return dressed[:start], closing


def _labelled(ids: list[int]) -> Tokens:
    return np.array(ids, np.int32) | np.int32(LABELLED)


def _jobs_of(documents: Iterable[Document]) -> Iterator[_Job]:
    for number, document in enumerate(documents):
        before = ""
        with located(document.place):
            for piece in itertools.chain.from_iterable(map(_cut, document.pieces)):
                yield _Job(number, document, before, piece)
                before = (before + piece.text)[-_CONTEXT:]


def _cut(piece: Piece) -> Iterator[Piece]:
    *parts, last = in_parts([piece.text])
    yield from (Piece(part, piece.is_label) for part in parts)
    if last:
        yield piece._replace(text=last)


def _in_batches(jobs: Iterator[_Job]) -> Iterator[list[_Job]]:
    batch, size = [], 0
    for job in jobs:
        batch.append(job)
        if (size := size + len(job.piece.text) + 2 * _CONTEXT) >= _CHARACTERS_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
