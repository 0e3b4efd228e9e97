"""Draws a run's losses into its output."""

import io
from pathlib import Path

from shardwise._train import output
from shardwise._train.console import print_once
from shardwise._train.progress import Progress
from shardwise._utils import disk
from shardwise._utils.input_errors import first_line
from shardwise._utils.plots import new_figure

_MARK = "Shardwise's loss curves"  # This is in the file's metadata, and tells it from a user's.


def draw(folder: Path, progress: Progress) -> None:
    """A failure is only noted, since a run must not lose its export for a picture."""
    path = folder / output.LOSS_CURVES
    try:
        if path.exists() and _MARK.encode() not in path.read_bytes():
            raise FileExistsError("that is another program's file")
        disk.staging_path(path).write_bytes(_picture(folder, progress))
        disk.publish(disk.staging_path(path), path)
    except (ImportError, OSError) as error:
        print_once(f"note    the losses are not drawn in {path}: {first_line(error)}")


def _picture(folder: Path, progress: Progress) -> bytes:
    trained = {line["step"]: line["loss"] for line in output.metrics_in(folder)}
    held_out = {} if progress.baseline is None else {0: progress.baseline}
    held_out |= output.eval_losses_in(folder, progress.eval_data_since)
    figure = new_figure(7, 4)
    axes = figure.subplots()
    marker = "." if len(trained) == 1 else None
    axes.plot(list(trained), list(trained.values()), label="training", linewidth=1, marker=marker)
    if held_out:
        axes.plot(list(held_out), list(held_out.values()), "o-", label="evaluation", markersize=4)
    axes.set(xlabel="step", ylabel="loss")
    axes.locator_params("x", integer=True)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper right")
    figure.savefig(file := io.BytesIO(), format="png", metadata={"Title": _MARK})
    return file.getvalue()
