"""`shardwise export`."""

from pathlib import Path

import torch

from shardwise._models.export import export
from shardwise._train import output
from shardwise.errors import InputError


def run(
    checkpoint: Path,
    folder: Path,
    shard_bytes: int | None = None,
    tokenizer: str | None = None,
    base: str | None = None,
    adapter_only: bool = False,
    dtype: str | None = None,
    trusts_code: bool = False,
) -> None:
    """Exports `checkpoint`, or the newest one if that is a run's output or its `checkpoints`."""
    found = [*output.checkpoints_in(checkpoint / output.CHECKPOINTS).values()]
    found += output.checkpoints_in(checkpoint).values()
    checkpoint = found[-1] if found else checkpoint
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{folder} exists already; remove it, or choose another folder")
    options = export.Options(
        shard_bytes or export.SHARD_BYTES,
        None if dtype is None else getattr(torch, dtype),
        None if tokenizer is None else export.files_of_tokenizer(tokenizer, trusts_code),
        str(Path(base).absolute()) if base and Path(base).is_dir() else base,
        adapter_only,
        trusts_code,
    )
    folder = folder.resolve()
    adapters = folder / output.ADAPTER
    export.export(checkpoint, folder, adapters, options)
    result = adapters if adapter_only else folder
    print(f"saved   {result}, from {checkpoint}")
    if not (result / "tokenizer_config.json").exists():
        print("warning the checkpoint has no tokenizer; name one with --tokenizer")
