from pathlib import Path

from shardwise import _C
from shardwise._utils.plots import new_figure, save_figure
from shardwise.errors import Error

_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB")


def plot_timeline(samples: list[_C.OffloadSample], budget: int, path: Path) -> None:
    if not samples:
        raise Error("there is nothing to plot yet; run a step within `with session:` first")
    most = max(1, *(sample.resident + sample.away for sample in samples))
    power = (most.bit_length() - 1) // 10
    unit = 1024**power
    seconds = [sample.seconds for sample in samples]
    resident = [sample.resident / unit for sample in samples]
    saved = [(sample.resident + sample.away) / unit for sample in samples]

    figure = new_figure(8, 3.6)
    axes = figure.subplots()
    axes.fill_between(seconds, saved, step="post", color="0.82", label="without offloading")
    axes.fill_between(seconds, resident, step="post", color="tab:blue", label="with offloading")
    if budget <= 2 * most:  # A far larger one would flatten the curves.
        axes.axhline(budget / unit, color="tab:red", linestyle="--", label="budget")
    axes.set(
        xlabel="seconds of computation", ylabel=f"saved activations in memory, {_UNITS[power]}"
    )
    axes.set_ylim(bottom=0)
    axes.margins(x=0)
    axes.legend(loc="upper right")
    save_figure(figure, path)
