"""`shardwise export`."""

from pathlib import Path

from shardwise._models.export import export
from shardwise._train import output
from shardwise.errors import InputError


def run(checkpoint: Path, folder: Path, shard_bytes: int | None, tokenizer: str | None) -> None:
    """Exports `checkpoint`, or the newest one if that is a run's output or its `checkpoints`."""
    found = [*output.checkpoints_in(checkpoint / output.CHECKPOINTS).values()]
    found += output.checkpoints_in(checkpoint).values()
    checkpoint = found[-1] if found else checkpoint
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{folder} exists already; remove it, or choose another folder")
    files = None if tokenizer is None else export.files_of_tokenizer(tokenizer)
    folder = folder.resolve()
    export.export(checkpoint, folder, folder / "adapter", shard_bytes or export.SHARD_BYTES, files)
    print(f"saved   {folder}, from {checkpoint}")
    if not (folder / "tokenizer_config.json").exists():
        print("warning the checkpoint has no tokenizer; name one with --tokenizer")
