import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, overload

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from shardwise import _C
from shardwise._checkpoint import encoding
from shardwise._checkpoint.background import PendingSave, finish_pending_save
from shardwise._checkpoint.contents import Contents, merged
from shardwise._checkpoint.failures import checkpoint_step, explained, gather_results
from shardwise._checkpoint.folder import StagedSave, shard_file
from shardwise._checkpoint.manifest_file import File, Manifest, Piece, Stored, crc32c
from shardwise._distributed.agreement import rank
from shardwise._utils import disk, safetensors_file

AnyPath = str | os.PathLike[str]


@overload
def save(
    path: AnyPath,
    model: nn.Module | None = None,
    optimizer: Optimizer | None = None,
    extra: Any = None,
    wait: Literal[True] = True,
) -> None: ...
@overload
def save(
    path: AnyPath,
    model: nn.Module | None = None,
    optimizer: Optimizer | None = None,
    extra: Any = None,
    *,
    wait: Literal[False],
) -> PendingSave: ...
def save(
    path: AnyPath,
    model: nn.Module | None = None,
    optimizer: Optimizer | None = None,
    extra: Any = None,
    wait: bool = True,
) -> PendingSave | None:
    """Saves to the folder `path`, whose old checkpoint stays until this is whole. Collective.

    Args:
        extra: Tensors, numbers, text, and lists and dicts of them. Rank 0's is saved.
        wait: If False, this returns as soon as the state is copied to host memory.

    Raises:
        CheckpointError: On every rank, if any cannot write.
    """
    if not wait:
        return start_save(path, model, optimizer, extra, may_borrow=False)
    finish_pending_save()
    with checkpoint_step(), torch.no_grad():
        saver = _Saver(Path(path).resolve(), Contents(model, optimizer, extra, rank()))
    saver.run(None)
    return None


def start_save(
    path: AnyPath,
    model: nn.Module | None,
    optimizer: Optimizer | None,
    extra: Any,
    may_borrow: bool,
    check: Callable[[], None] | None = None,
) -> PendingSave:
    """Saves in the background. If it may borrow the state, wait for it before the next update.

    Each rank calls `check` once it has written its part. If that raises, nothing is saved.
    """
    finish_pending_save()
    with checkpoint_step(), torch.no_grad():
        contents = Contents(model, optimizer, extra, rank())
        contents.snapshot(may_borrow)
        saver = _Saver(Path(path).resolve(), contents, check)
    return PendingSave(saver.run)


def save_contents(path: Path, contents: Contents, group: dist.ProcessGroup) -> None:
    """Only the ranks of `group` take part, so they must have every shard between them."""
    _Saver(path.resolve(), contents).run(group)


def _block_bytes(size: int) -> int:
    """Whole blocks are checked, so small ones shorten a read, and large ones the manifest."""
    return min(max(1 << (size // 32).bit_length(), 64 << 10), 1 << 20)


class _Saver:
    def __init__(
        self, path: Path, contents: Contents, check: Callable[[], None] | None = None
    ) -> None:
        self._check = check
        self._path = path
        self._contents = contents
        self._rank = contents.rank
        self._staged: StagedSave | None = None

    def run(self, group: dist.ProcessGroup | None) -> None:
        try:
            plans = gather_results(self._local_plan, group)
            written = gather_results(lambda: self._write(plans), group)
            if self._check is not None:
                gather_results(self._check, group)
            with checkpoint_step(group):
                self._commit(plans, written)
        finally:
            self._contents.shards.clear()
            self._close()

    def _close(self) -> None:
        staged, self._staged = self._staged, None
        if staged is not None:
            staged.close()

    def _local_plan(self) -> dict[str, Any]:
        plan: dict[str, Any] = {"metadata": self._contents.metadata, "tensors": {}}
        checks_replicas = os.environ.get("SHARDWISE_CHECK", "") not in ("", "0")
        for name, (local, shape, region) in self._contents.shards.items():
            is_shared = name not in self._contents.unshared
            is_checked = checks_replicas and is_shared and local.numel() > 0
            checksum = crc32c(safetensors_file.bytes_of(local)) if is_checked else None
            dtype = encoding.dtype_name(local.dtype)
            plan["tensors"][name] = dtype, shape, local.itemsize, region, is_shared, checksum
        if self._rank == 0:
            self._staged = StagedSave(self._path)
            plan |= {"save": self._staged.save, "is_new": self._staged.is_new}
        return plan

    def _write(self, plans: list[Any]) -> dict[str, Any] | None:
        names = _C.names_to_write([plan["tensors"] for plan in plans], self._rank)
        own = {name: self._contents.shards[name] for name in names}
        if not own:
            return None
        folder = disk.staging_path(self._path) if plans[0]["is_new"] else self._path
        path = folder / shard_file(self._rank, plans[0]["save"])
        layout = {name: (shard.local.dtype, shard.local.shape) for name, shard in own.items()}
        pieces = {}
        with explained(f"write {path}"), safetensors_file.Writer(path, layout) as writer:
            for name, offset in writer.offsets.items():
                data = safetensors_file.bytes_of(own[name].local)
                block = _block_bytes(len(data))
                pieces[name] = Piece(
                    file=path.name,
                    offset=offset,
                    region=own[name].region,
                    block_bytes=block,
                    crc32c=_C.crc32c(data, block),
                )
                writer.write(name, data)
        self._contents.check_borrowed()
        header = writer.header
        file = File(bytes=writer.size, header_bytes=len(header), header_crc32c=crc32c(header))
        return {"files": {path.name: file}, "pieces": pieces}

    def _commit(self, plans: list[Any], written: list[Any]) -> None:
        if self._staged is None:
            return
        manifest = Manifest(**merged([plan["metadata"] for plan in plans]), files={}, tensors={})
        tensors = manifest["tensors"]
        for plan in plans:
            for name, (dtype, shape, *_) in plan["tensors"].items():
                tensors.setdefault(name, Stored(dtype=dtype, shape=shape, pieces=[]))
        for part in filter(None, written):
            manifest["files"] |= part["files"]
            for name, piece in part["pieces"].items():
                tensors[name]["pieces"].append(piece)
        for name, tensor in tensors.items():
            if not _C.is_grid(tensor["shape"], [piece["region"] for piece in tensor["pieces"]]):
                raise ValueError(
                    f"the ranks' shards of {name} do not make up one tensor; all ranks that have "
                    "it must save it, with the same placements"
                )
        self._staged.commit(manifest)
        self._close()  # The folder must be clean before other ranks go on and look at it.
