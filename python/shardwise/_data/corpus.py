"""A corpus as rows of tokens, in a file that is written once and read row by row.

The file has each row followed by its CRC-32, then the offset of each row and of the last one's
end, then a summary in JSON, then that summary's length.
"""

import array
import hashlib
import json
import os
import weakref
import zlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from shardwise._C import ID_BITS, LABELLED, PADDING, PICTURE
from shardwise._data.picture_table import PictureTable
from shardwise.errors import InputError

_OFFSET_BYTES = 8
_PICTURE_ROWS = 8


@dataclass
class SourceCounts:
    documents: int = 0
    tokens: int = 0
    rows: int = 0  # Only sources with weights have rows of their own, one source after another.
    is_cut_short: bool = False  # Whether `data.limit` has ended its reading.
    passed_over: list[str] = field(default_factory=list)  # Columns beside a text that was read.


@dataclass
class Summary:
    inputs: str  # A digest of what the rows were made from.
    seq_len: int
    sources: list[SourceCounts]
    dropped: int = 0  # This and the next count records over `data.max_len`.
    truncated: int = 0
    stop_ids: list[int] = field(default_factory=list)  # The tokens that end what is learnt.
    pictures: str = ""  # A digest of the pictures, if there are any.
    fingerprint: str = ""  # A digest of the rows and the pictures.
    rows: int = 0
    long_rows: int = 0  # Those that hold one record of more than `seq_len` tokens.
    longest: int = 0
    tokens: int = 0
    labels: int = 0
    largest_id: int = 0
    picture_tokens: int = 0
    picture_rows: list[int] = field(default_factory=list)  # The first few that have a picture.

    @property
    def documents(self) -> int:
        return sum(source.documents for source in self.sources)


class Corpus:
    def __init__(self, file: Path) -> None:
        self._path = file
        self._file = os.open(file, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        end = os.fstat(self._file).st_size - 4
        length = int.from_bytes(os.pread(self._file, 4, end), "little")
        values = json.loads(os.pread(self._file, length, end - length))
        values["sources"] = [SourceCounts(**source) for source in values["sources"]]
        self.summary = Summary(**values)
        self._offsets = end - length - _OFFSET_BYTES * (self.summary.rows + 1)
        self.pictures = PictureTable(table_beside(file)) if self.summary.pictures else None

    def __len__(self) -> int:
        return self.summary.rows

    def take(self, indices: Iterable[int]) -> torch.Tensor:
        """Returns these rows, padded to the longest of them. No row is shorter than `seq_len`."""
        return pad_sequence(list(map(self._row, indices)), True, PADDING)

    def _row(self, index: int) -> torch.Tensor:
        offsets = os.pread(self._file, 2 * _OFFSET_BYTES, self._offsets + index * _OFFSET_BYTES)
        start, stop = array.array("Q", offsets)
        is_sound = start + 4 < stop <= min(self._offsets, start + 4 * (self.summary.longest + 1))
        data = os.pread(self._file, stop - start, start) if is_sound else b""
        if data[-4:] != _crc(data[:-4]):
            raise InputError(f"the token cache {self._path} is damaged; remove it")
        return torch.frombuffer(bytearray(data[:-4]), dtype=torch.int32)


def table_beside(file: Path) -> Path:
    """Where the pictures of a corpus are. Its held-out part shares them."""
    return file.with_suffix(".pictures")


def write(out: BinaryIO, rows: Iterable[bytes], summary: Summary) -> None:
    """Completes `summary` from the rows."""
    offsets, digest = array.array("Q", [0]), hashlib.sha256(summary.pictures.encode())
    for data in rows:
        row = np.frombuffer(data, np.int32)
        offsets.append(offsets[-1] + out.write(data + _crc(data)))
        digest.update(data)
        is_picture = row & PICTURE != 0
        if is_picture.any() and len(summary.picture_rows) < _PICTURE_ROWS:
            summary.picture_rows.append(summary.rows)
        summary.picture_tokens += int(is_picture.sum())
        summary.rows += 1
        summary.long_rows += len(row) > summary.seq_len
        summary.longest = max(summary.longest, len(row))
        summary.tokens += int(np.count_nonzero(row >= 0))
        summary.labels += int(np.count_nonzero(row & LABELLED))
        summary.largest_id = max(summary.largest_id, int((row[~is_picture] & ID_BITS).max()))
    summary.fingerprint = digest.hexdigest()
    text = json.dumps(asdict(summary)).encode()
    out.write(offsets.tobytes() + text + len(text).to_bytes(4, "little"))


def _crc(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")
