"""Reads any region of a checkpoint's tensors, and checks each byte that it reads."""

import errno
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from shardwise import _C
from shardwise._checkpoint import encoding, manifest_file
from shardwise._checkpoint.failures import explained
from shardwise._checkpoint.shards import Shard, whole_shard
from shardwise._utils import safetensors_file
from shardwise.errors import DamageError

_LONGEST_READ = 8 << 20


class Reader:
    """Communicates nothing, and keeps no file open."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest, self.checksum = manifest_file.read(folder)
        self._checked: set[str] = set()
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")

    def dtype_of(self, name: str) -> torch.dtype:
        return encoding.dtype_named(self.manifest["tensors"][name]["dtype"])

    def shape_of(self, name: str) -> list[int]:
        return self.manifest["tensors"][name]["shape"]

    def value(self, encoded: Any) -> Any:
        """With its tensors whole, and on the CPU."""
        return encoding.decode(encoded, self.whole)

    def whole(self, name: str) -> torch.Tensor:
        for piece in self.manifest["tensors"][name]["pieces"]:
            self._check_file(piece["file"])  # Before a made-up size is allocated.
        tensor = torch.empty(self.shape_of(name), dtype=self.dtype_of(name), device="cpu")
        self.fill(whole_shard(tensor), name)
        return tensor

    def fill(self, shard: Shard, name: str) -> None:
        dtype = self.dtype_of(name)
        longest = _LONGEST_READ // dtype.itemsize
        for piece in self.manifest["tensors"][name]["pieces"]:
            sizes = manifest_file.shape_of(piece["region"])
            strides = [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]
            for start, stop, shape, place in _C.plan_reads(piece["region"], shard.region, longest):
                box = shard.local[tuple(slice(a, a + n) for a, n in zip(place, shape, strict=True))]
                span = self._read(name, piece, dtype, start, stop)
                box.copy_(span.as_strided(shape, strides))

    def _read(
        self, name: str, piece: manifest_file.Piece, dtype: torch.dtype, start: int, stop: int
    ) -> torch.Tensor:
        """Elements of a piece, which last until the next call."""
        block = piece["block_bytes"]
        first, last = start * dtype.itemsize // block, -(-stop * dtype.itemsize // block)
        piece_bytes = math.prod(manifest_file.shape_of(piece["region"])) * dtype.itemsize
        size = min(last * block, piece_bytes) - first * block
        if len(self._buffer) < size:
            self._buffer = self._buffer.new_empty(size)
        data = safetensors_file.bytes_of(self._buffer[:size])
        self._check_file(piece["file"])
        with self._opened(piece["file"]) as file:
            count = os.preadv(file, [data], piece["offset"] + first * block)
        if count != size or _C.crc32c(data, block) != piece["crc32c"][first:last]:
            raise self._damage(piece["file"], f"the checksum of {name} does not match")
        return self._buffer[start * dtype.itemsize - first * block : size].view(dtype)

    def _check_file(self, name: str) -> None:
        if name in self._checked:
            return
        expected = self.manifest["files"][name]
        with self._opened(name) as file:
            if (size := os.fstat(file).st_size) != expected["bytes"]:
                raise self._damage(name, f"it has {size} bytes in place of {expected['bytes']}")
            header = os.pread(file, expected["header_bytes"], 0)
        if manifest_file.crc32c(header) != expected["header_crc32c"]:
            raise self._damage(name, "the checksum of its header does not match")
        self._checked.add(name)

    @contextmanager
    def _opened(self, name: str) -> Iterator[int]:
        causes = {
            errno.ENOENT: "it is missing",
            errno.ELOOP: "it is a link, which could lead out of the folder",
            errno.EIO: "the disk cannot read it",
        }
        with explained(f"read {self.folder / name}"):
            try:
                file = os.open(self.folder / name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
                try:
                    yield file
                finally:
                    os.close(file)
            except OSError as error:
                if error.errno in causes:
                    raise self._damage(name, causes[error.errno]) from error
                raise

    def _damage(self, file: str, cause: str) -> DamageError:
        return DamageError(f"{self.folder / file} is damaged: {cause}")
