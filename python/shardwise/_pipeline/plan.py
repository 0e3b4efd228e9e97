"""Schedules as data, and what they would take. Nothing here needs a process group."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self, TypeAlias

from shardwise import _C
from shardwise._utils.plots import new_figure, save_figure

# One number for all stages, or one for each.
PerStage: TypeAlias = float | Sequence[float]

_COLOURS = {
    "F": ("forward", "#8ab6e0"),
    "B": ("backward", "#7fc49a"),
    "I": ("input gradients", "#7fc49a"),
    "W": ("weight gradients", "#f0c674"),
}
_MOST_LABELS = 64  # In a row of a plot.


class Simulation:
    """What `Plan.simulate` returns. Printing it draws a row for each rank.

    Attributes:
        duration: Of the step, in the units of the costs.
        bubble: The share of all ranks' time in which they are idle.
        peak_activations: For each rank.
        timelines: For each rank, its actions with their starts and stops.
    """

    def __init__(self, native: _C.PipelineSimulation) -> None:
        self._native = native
        self.duration = native.duration
        self.bubble = native.bubble
        self.peak_activations = native.peak_activations
        self.timelines = native.timelines()

    def draw(self, width: int = 100) -> str:
        return self._native.draw(width)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws the timelines as PNG, SVG or PDF."""
        figure = new_figure(12, 1 + 0.4 * len(self.timelines))
        axes = figure.subplots()
        handles = {}
        for rank, timeline in enumerate(self.timelines):
            for letter, (meaning, colour) in _COLOURS.items():
                spans = [(start, stop - start) for name, start, stop in timeline if letter in name]
                if spans:
                    row = rank - 0.4, 0.8
                    handles[meaning] = axes.broken_barh(spans, row, color=colour, edgecolor="white")
            for name, start, stop in timeline if len(timeline) <= _MOST_LABELS else ():
                axes.text((start + stop) / 2, rank, name, ha="center", va="center", fontsize=6)
        ranks = range(len(self.timelines))
        axes.set_yticks(ranks, [f"rank {rank}" for rank in ranks])
        axes.invert_yaxis()
        axes.margins(x=0)
        figure.legend(handles.values(), handles, loc="outside lower center", ncols=4, frameon=False)
        save_figure(figure, Path(path))

    def __str__(self) -> str:
        return self.draw()

    def __repr__(self) -> str:
        return f"Simulation(duration={self.duration:g}, bubble={self.bubble:.3f})"


class Plan:
    """A list of actions for each rank, such as `["0F0 0F1 0B0 0B1", "1F0 1B0 1F1 1B1"]`.

    An action is a stage, a letter and a microbatch. F is forward and B is backward, which may be
    split into I for the inputs' gradients and W for the weights'.

    Raises:
        ValueError: If an action is missing or the plan would deadlock.
    """

    def __init__(self, actions: Iterable[str | Iterable[str]]) -> None:
        rows = actions.strip().splitlines() if isinstance(actions, str) else actions
        self._native = _C.PipelinePlan([r if isinstance(r, str) else " ".join(r) for r in rows])

    @classmethod
    def named(
        cls, name: str, ranks: int, microbatches: int, *, stages_per_rank: int | None = None
    ) -> Self:
        """One of gpipe, 1f1b, zbv and interleaved, which has two stages a rank by default."""
        plan = cls.__new__(cls)
        plan._native = _C.PipelinePlan(name, ranks, microbatches, stages_per_rank)
        return plan

    @property
    def microbatches(self) -> int:
        return self._native.microbatches

    @property
    def placement(self) -> list[int]:
        """The rank of each stage."""
        return self._native.placement

    def actions(self, *, transfers: bool = False) -> list[list[str]]:
        """For each rank. With `transfers`, also the sends and receives that a CPU rank adds."""
        native = self._native.with_transfers() if transfers else self._native
        return [row.split() for row in native.rows()]

    def simulate(
        self,
        forward: PerStage = 1,
        backward_input: PerStage = 1,
        backward_weight: PerStage = 1,
        *,
        transfer: float = 0,
        activations: PerStage = 1,
    ) -> Simulation:
        """Runs the plan on paper. Each cost is that of one microbatch in one stage.

        Args:
            transfer: The delay from one rank to another.
            activations: What a microbatch keeps from its forward until its backward is over.
        """
        stages = len(self.placement)
        columns = [
            list(cost) if isinstance(cost, Iterable) else [cost] * stages
            for cost in (forward, backward_input, backward_weight, activations)
        ]
        if lengths := {len(column) for column in columns} - {stages}:
            raise ValueError(
                f"the plan has {stages} stages, but a cost is given for {min(lengths)}"
            )
        costs = [_C.StageCost(*row) for row in zip(*columns, strict=True)]
        return Simulation(_C.PipelineSimulation(self._native, costs, transfer))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self._native.rows() == other._native.rows()

    def __hash__(self) -> int:
        return hash(str(self))

    def __str__(self) -> str:
        return "\n".join(self._native.rows())

    def __repr__(self) -> str:
        return f"Plan({self._native.rows()})"
