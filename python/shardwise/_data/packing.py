"""Packs tokenised documents into rows, whose length may be chosen from all of them."""

import collections
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np

from shardwise._C import DOCUMENT_START, Packer
from shardwise._data.tokenizing import Chunk

LONGEST_AUTO = 1024
_SHORTEST_AUTO = 128
_SHARE_THAT_FITS = 0.95  # Of the tokens, so that a few long documents do not decide.


class Spool:
    """Keeps the chunks in `file`, since no row can be packed before its length is known."""

    def __init__(self, chunks: Iterable[Chunk], file: BinaryIO) -> None:
        self._file = file
        self.documents = 0
        self._tokens_by_room: collections.Counter[int] = collections.Counter()
        length = 0
        for tokens, has_prompt in chunks:
            if (tokens[:1] & DOCUMENT_START).any():
                self._count(length)
                length = 0
            length += len(tokens)
            file.write(np.array([len(tokens), has_prompt], np.int32).data)
            file.write(tokens.data)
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
        while header := self._file.read(8):
            length, has_prompt = np.frombuffer(header, np.int32).tolist()
            yield Chunk(np.frombuffer(self._file.read(4 * length), np.int32), bool(has_prompt))

    def _count(self, length: int) -> None:
        if length > 0:
            self.documents += 1
            self._tokens_by_room[1 << (length - 1).bit_length()] += length


def packed(chunks: Iterable[Chunk], seq_len: int) -> Iterator[bytes]:
    packer = Packer(seq_len)
    for tokens, has_prompt in chunks:
        yield from packer.add(tokens.data, whole=has_prompt)
    yield from packer.finish()
