"""Reads any region of a checkpoint's tensors, and checks each byte that it reads."""

import os
from pathlib import Path
from typing import Any

import torch

from shardwise import _C
from shardwise._checkpoint import encoding, manifest_file
from shardwise._checkpoint.shards import Shard


class Reader:
    """Communicates nothing, and keeps no file open."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest, self.checksum = manifest_file.read(folder)
        self._native = _C.CheckpointReader(os.fsencode(folder), self.manifest["files"])

    def dtype_of(self, name: str) -> torch.dtype:
        return encoding.dtype_named(self.manifest["tensors"][name]["dtype"])

    def shape_of(self, name: str) -> list[int]:
        return self.manifest["tensors"][name]["shape"]

    def value(self, encoded: Any) -> Any:
        """Decodes a value of the manifest, with its tensors whole and on the CPU."""
        return encoding.decode(encoded, self.whole)

    def whole(self, name: str) -> torch.Tensor:
        return self._native.whole(name, self.dtype_of(name), self.manifest["tensors"][name])

    def fill(self, shard: Shard, name: str) -> None:
        stored = self.manifest["tensors"][name]
        self._native.fill(shard.local, shard.region, name, self.dtype_of(name), stored)
