"""The symmetric heap: tensors that every rank of a host can read and write in place."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Self

import torch

from shardwise import _C
from shardwise._distributed.groups import AnyGroup, native_group

__all__ = ["Heap"]

_FOREVER = 1e9  # Seconds; a timedelta takes no infinity.


def _sizes(shape: int | Sequence[int]) -> list[int]:
    return list(shape) if isinstance(shape, Sequence) else [shape]


class Heap:
    """Symmetric tensors for a group on the shardwise backend whose ranks share a host.

    `rank` arguments count within the group. A view of a symmetric tensor serves wherever the
    tensor does, except in `free`. The heap closes by itself with its group.
    """

    def __init__(self, group: AnyGroup = None) -> None:
        self._native = _C.Heap(native_group(group))

    def empty(self, shape: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
        """This rank's tensor of a new symmetric one, with any contents. Collective."""
        return self._native.empty(_sizes(shape), dtype or torch.get_default_dtype())

    def zeros(self, shape: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
        """The same, and zero on every rank before any goes on. Collective."""
        return self._native.zeros(_sizes(shape), dtype or torch.get_default_dtype())

    def free(self, t: torch.Tensor) -> None:
        """Lets later tensors use the memory of `t`. Collective."""
        self._native.free(t)

    def peer(self, t: torch.Tensor, rank: int) -> torch.Tensor:
        """The same elements of `rank`'s tensor, in place."""
        return self._native.peer(t, rank)

    def put(self, dst: torch.Tensor, src: torch.Tensor, rank: int) -> None:
        """Copies `src`, any tensor, to `rank`'s `dst`."""
        self._native.put(dst, src, rank)

    def get(self, dst: torch.Tensor, src: torch.Tensor, rank: int) -> None:
        """Copies `rank`'s `src` to `dst`, any tensor."""
        self._native.get(dst, src, rank)

    def signal(self, flag: torch.Tensor, value: int, rank: int, op: str = "set") -> None:
        """Atomically sets `rank`'s `flag`, one int32 or int64, or with op="add" adds to it.

        Whoever waits for the signal also sees all that this rank wrote before it.
        """
        self._native.signal(flag, value, rank, op)

    def wait(
        self,
        flag: torch.Tensor,
        value: int,
        cmp: str = "eq",
        timeout: float | timedelta | None = None,
    ) -> int:
        """Waits until this rank's `flag` is "eq", "ne", "lt", "le", "gt" or "ge" to `value`.

        Returns the flag's value. `timeout` is in seconds, and by default the group's.
        """
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        limit = None if seconds is None else timedelta(seconds=min(seconds, _FOREVER))
        return self._native.wait(flag, value, cmp, limit)

    def barrier(self) -> None:
        """Whatever any rank wrote before it, all see after it. Collective."""
        self._native.barrier()

    def stats(self) -> dict[str, int]:
        """Counts of this rank's allocations, bytes and segments."""
        return self._native.stats()

    def close(self) -> None:
        """Communicates nothing. Tensors stay valid memory, which goes with the last of them."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()
