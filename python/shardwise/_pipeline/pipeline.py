"""This rank's stages, joined to the other ranks' and to the C++ executor."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwise import _C
from shardwise._C import Plan
from shardwise._checks.models import meshes_of, note_pipeline
from shardwise._distributed.agreement import all_gather_values
from shardwise._dtensor.tensor import DTensor, is_dtensor, to_local
from shardwise._pipeline.clipping import guard_clipping
from shardwise._pipeline.stage import Arguments, Stage, Values, as_values


class Pipeline:
    """This rank's stages, with the plan that runs them. Making one is collective."""

    def __init__(
        self, stages: Stage | Iterable[Stage], schedule: str | Plan, microbatches: int | None
    ) -> None:
        given = [stages] if isinstance(stages, Stage | nn.Module) else list(stages)
        self.stages = [stage for stage in given if isinstance(stage, Stage)]
        if not given or self.stages != given:
            raise TypeError(
                "a schedule takes what split() returned, or Stage(module, index, mesh) for each of "
                f"this rank's modules, got {[type(one).__name__ for one in given]}"
            )
        self.mesh = self.stages[0]._mesh
        self._rank = self.mesh.get_local_rank()
        self._by_index = {stage.index: stage for stage in self.stages}

        indices = sorted(stage.index for stage in self.stages)
        request = f"{schedule!r} with microbatches={microbatches}"
        own = request, indices, list(self._tied()), self._spans_stages()
        requests, held, keys, spanning = zip(*all_gather_values(own, self.mesh), strict=True)
        if any(spanning):
            raise ValueError(
                f"a stage is sharded over ranks of the pipeline itself, {self.mesh}, which hold "
                "other stages; give fully_shard and the other kinds another dimension of the "
                "mesh, as in mesh=mesh['dp']"
            )
        if (
            other := next((request for request in requests if request != requests[0]), None)
        ) is not None:
            raise ValueError(f"the ranks ask for different schedules: {requests[0]} and {other}")
        self.plan = _plan_for(schedule, microbatches, held)
        self.executor = _C.PipelineExecutor(self.plan, self.mesh._native)
        self._holders = {
            key: [rank for rank, theirs in enumerate(keys) if key in theirs]
            for key in sorted(self._tied())
        }
        if self.mesh.size() > 1:
            for stage in self.stages:
                guard_clipping(stage.module)

    @property
    def last_stage(self) -> Stage | None:
        """The pipeline's last stage, or None if that is on another rank."""
        return self._by_index.get(len(self.plan.placement) - 1)

    def companions(self) -> list[dist.ProcessGroup]:
        """The other groups in which this rank's stages communicate."""
        groups = dict.fromkeys(group for stage in self.stages for group in stage._groups())
        return [group for group in groups if group.size() > 1 and group != self.mesh.get_group()]

    def describe_ties(self) -> dict[str, str]:
        """Describes each tied weight. Ranks can sum its gradients only if their texts agree."""
        descriptions = {}
        for key, weight in self._tied().items():
            descriptions[key] = f"{weight.dtype} of shape {tuple(to_local(weight).shape)}"
            if isinstance(weight, DTensor):
                descriptions[key] += f", as {weight.placements} of {tuple(weight.shape)}"
            elif is_dtensor(weight):
                descriptions[key] += ", as PyTorch's DTensor"
        return descriptions

    def run(
        self,
        microbatches: int,
        arguments_for: Callable[[Stage, int], Arguments],
        loss_of: Callable[[int, Any], torch.Tensor | None],
        *,
        has_backward: bool,
        replicas: Sequence[dist.ProcessGroup] = (),
    ) -> torch.Tensor | None:
        """Returns the sum of the losses, as a mean over the `replicas` of the last stage."""
        last = self.last_stage

        def forward(index: int, microbatch: int, received: Values) -> Values:
            stage = self._by_index[index]
            output = stage._forward(received, arguments_for(stage, microbatch))
            if stage is not last:
                return as_values(output, f"stage {index}")
            loss = loss_of(microbatch, output)
            return [] if loss is None else [loss]

        tied = self._tied()
        copies = {tied[key] for key, ranks in self._holders.items() if ranks[0] != self._rank}
        for stage in self.stages:
            note_pipeline(self.mesh._native, stage.module.parameters(), copies)
        return self.executor.run(
            forward,
            has_backward=has_backward,
            microbatches=microbatches,
            ties=[(tied[key], ranks) for key, ranks in self._holders.items()],
            replicas=list(map(_C.Group, replicas)),
            companions=list(map(_C.Group, self.companions())),
        )

    def _spans_stages(self) -> bool:
        others = set(self.mesh._native.ranks) - {dist.get_rank()}
        modules = (module for stage in self.stages for module in stage.module.modules())
        meshes = (mesh for module in modules for mesh in meshes_of(module))
        return any(others.intersection(mesh._native.ranks) for mesh in meshes)

    def _tied(self) -> dict[str, nn.Parameter]:
        return {key: p for stage in self.stages for key, p in stage._tied_parameters().items()}


def _plan_for(schedule: str | Plan, microbatches: int | None, held: Sequence[list[int]]) -> Plan:
    if isinstance(schedule, Plan):
        plan = schedule
        if microbatches not in (None, plan.microbatches):
            raise ValueError(f"the plan has {plan.microbatches} microbatches, not {microbatches}")
    elif not isinstance(schedule, str):
        raise TypeError(f"a schedule is a name such as '1f1b', or a Plan, got {schedule!r}")
    elif microbatches is None:
        raise ValueError(f"the {schedule} schedule needs a number of microbatches")
    else:
        laps = max(len(held[0]), 2) if _C.schedule_named(schedule) == "interleaved" else None
        plan = Plan.named(schedule, len(held), microbatches, stages_per_rank=laps)
    ranks = range(max(plan.placement) + 1)
    wanted = [[stage for stage, at in enumerate(plan.placement) if at == rank] for rank in ranks]
    if wanted != list(held):
        raise ValueError(
            f"the ranks have the stages {list(held)}, but the schedule needs {wanted}; pass it to "
            "split too, as in split(model, mesh, schedule)"
        )
    return plan
