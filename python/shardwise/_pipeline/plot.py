"""Draws a simulated pipeline, for `Simulation.plot`."""

import os
from pathlib import Path

from shardwise._utils.plots import new_figure, save_figure

_COLOURS = {
    "F": ("forward", "#8ab6e0"),
    "B": ("backward", "#7fc49a"),
    "I": ("input gradients", "#7fc49a"),
    "W": ("weight gradients", "#f0c674"),
}
_MOST_LABELS = 64  # A row with more actions has no room for their names.


def plot_timelines(
    timelines: list[list[tuple[str, float, float]]], path: str | os.PathLike[str]
) -> None:
    """Each rank has a timeline, which lists its actions with their starts and stops."""
    figure = new_figure(12, 1 + 0.4 * len(timelines))
    axes = figure.subplots()
    handles = {}
    for rank, timeline in enumerate(timelines):
        for letter, (meaning, colour) in _COLOURS.items():
            spans = [(start, stop - start) for name, start, stop in timeline if letter in name]
            if spans:
                row = rank - 0.4, 0.8
                handles[meaning] = axes.broken_barh(spans, row, color=colour, edgecolor="white")
        for name, start, stop in timeline if len(timeline) <= _MOST_LABELS else ():
            axes.text((start + stop) / 2, rank, name, ha="center", va="center", fontsize=6)
    ranks = range(len(timelines))
    axes.set_yticks(ranks, [f"rank {rank}" for rank in ranks])
    axes.invert_yaxis()
    axes.margins(x=0)
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=4, frameon=False)
    save_figure(figure, Path(path))
