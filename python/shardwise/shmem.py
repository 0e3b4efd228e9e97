"""The symmetric heap: tensors that every rank of a host can read and write in place."""

from shardwise import _C  # noqa: F401 - raises if the core cannot be loaded.
from shardwise._C import Heap

__all__ = ["Heap"]
