"""The symmetric heap: tensors that every rank of a host can read and write in place."""

from shardwise._C import Heap

__all__ = ["Heap"]
