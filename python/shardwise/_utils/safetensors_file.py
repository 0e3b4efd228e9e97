"""Writes a safetensors file one tensor at a time, which that library's own writer cannot."""

import ctypes
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import torch

_CODES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}
_FLUSH_BYTES = 16 << 20


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Views the bytes of a tensor, which is copied only if it is not contiguous on the CPU."""
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    array = (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())
    vars(array)["owner"] = dense
    return memoryview(array).cast("B")


class Writer:
    """Takes the tensors in any order. They are on the disk when the block ends."""

    def __init__(
        self, path: Path, tensors: Mapping[str, tuple[torch.dtype, Sequence[int]]]
    ) -> None:
        entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
        starts = {}
        end = 0
        # The widest dtypes come first, so that every tensor is aligned without padding.
        for name, (dtype, shape) in sorted(tensors.items(), key=lambda item: -item[1][0].itemsize):
            starts[name], end = end, end + math.prod(shape) * dtype.itemsize
            entries[name] = {
                "dtype": _CODES.get(dtype, "U8"),
                "shape": list(shape) if dtype in _CODES else [*shape, dtype.itemsize],
                "data_offsets": [starts[name], end],
            }
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self.header = len(text).to_bytes(8, "little") + text
        self.offsets = {name: len(self.header) + start for name, start in starts.items()}
        self.size = len(self.header) + end
        self._path = path
        self._unflushed = 0

    def __enter__(self) -> Self:
        self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        return self

    def write(self, name: str, data: memoryview) -> None:
        self._write(data, self.offsets[name])

    def __exit__(self, kind: object, *_details: object) -> None:
        try:
            if kind is None:
                self._write(memoryview(self.header), 0)
                os.fsync(self._file)
        finally:
            os.close(self._file)

    def _write(self, data: memoryview, offset: int) -> None:
        while data:
            count = os.pwrite(self._file, data[:_FLUSH_BYTES], offset)
            data, offset = data[count:], offset + count
            self._unflushed += count
            if self._unflushed >= _FLUSH_BYTES:
                # This starts the write to disk now, and frees the pages that have reached it.
                os.posix_fadvise(self._file, 0, 0, os.POSIX_FADV_DONTNEED)
                self._unflushed = 0
