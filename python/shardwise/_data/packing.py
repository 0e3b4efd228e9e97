"""Packs tokenised documents into rows, whose length may be chosen from all of them."""

import array
import collections
import hashlib
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np

from shardwise._C import DOCUMENT_START, ID_BITS, Packer
from shardwise._data.tokenizing import Chunk

LONGEST_AUTO = 1024
_SHORTEST_AUTO = 128
_SHARE_THAT_FITS = 0.95  # Of the tokens, so that a few long documents do not decide.
_HEADER_BYTES = 12


class Spool:
    """Keeps the chunks in `file`, since no row can be packed before its length is known."""

    def __init__(self, chunks: Iterable[Chunk], file: BinaryIO) -> None:
        self._file = file
        self.documents = 0
        self._tokens_by_room: collections.Counter[int] = collections.Counter()
        length = 0
        for chunk in chunks:
            if opens_document(chunk):
                self._count(length)
                length = 0
            length += len(chunk.tokens)
            file.write(np.array([len(chunk.tokens), chunk.has_prompt, chunk.source], np.int32).data)
            file.write(chunk.tokens.data)
        self._count(length)

    def fitting_length(self, most: int) -> int:
        """The shortest power of two that holds most documents whole.

        Longer rows would only make fewer steps of the same data.
        """
        length, wanted = _SHORTEST_AUTO, _SHARE_THAT_FITS * self._tokens_by_room.total()
        while sum(n for room, n in self._tokens_by_room.items() if room <= length) < wanted:
            length *= 2
        return min(length, LONGEST_AUTO, most)

    def __iter__(self) -> Iterator[Chunk]:
        self._file.seek(0)
        while header := self._file.read(_HEADER_BYTES):
            length, has_prompt, source = np.frombuffer(header, np.int32).tolist()
            tokens = np.frombuffer(self._file.read(4 * length), np.int32)
            yield Chunk(tokens, bool(has_prompt), source)

    def numbered(self) -> Iterator[tuple[int, Chunk]]:
        """Yields each chunk with the index of its document."""
        index = -1
        for chunk in self:
            index += opens_document(chunk)
            yield index, chunk

    def digests(self) -> "array.array[int]":
        """A digest of each document's tokens, which is the same in whichever form it came."""
        digests = array.array("Q", [0]) * self.documents
        for index, chunk in self.numbered():
            so_far = digests[index].to_bytes(8) + (chunk.tokens & ID_BITS).tobytes()
            digests[index] = int.from_bytes(hashlib.blake2b(so_far, digest_size=8).digest())
        return digests

    def _count(self, length: int) -> None:
        if length > 0:
            self.documents += 1
            self._tokens_by_room[1 << (length - 1).bit_length()] += length


def opens_document(chunk: Chunk) -> bool:
    return bool((chunk.tokens[:1] & DOCUMENT_START).any())


def packed(chunks: Iterable[Chunk], seq_len: int) -> Iterator[bytes]:
    packer = Packer(seq_len)
    for chunk in chunks:
        yield from packer.add(chunk.tokens.data, whole=chunk.has_prompt)
    yield from packer.finish()
