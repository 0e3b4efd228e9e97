"""`split`: decides on the stages, and takes those of other ranks out of the model."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import nn

from shardwise import _C
from shardwise._C import Plan
from shardwise._checks.optimizers import note_parameters
from shardwise._compat import INITIALISER, child_table, parameter_table
from shardwise._distributed.mesh import AnyMesh, mesh_1d
from shardwise._dtensor.tensor import is_dtensor
from shardwise._models.pipeline_parts import Parts
from shardwise._models.structure import describe
from shardwise._nn.buffers import RecomputingBuffers
from shardwise._nn.changes import Change, Patch
from shardwise._nn.missing import MissingLayer, as_unsplit
from shardwise._nn.paths import is_within
from shardwise._nn.saving import save_whole
from shardwise._parallelize.model_stage import ModelStage


def split(
    model: nn.Module,
    mesh: AnyMesh | None = None,
    schedule: str | Plan = "1f1b",
    *,
    stages_per_rank: int | None = None,
    boundaries: Sequence[int] | None = None,
) -> list[ModelStage]:
    """Cuts a causal language model of transformers into stages, and returns this rank's.

    In place: `model` keeps this rank's weights under their names, for the other kinds of
    parallelism, the optimizer and checkpoints. Call it before those, and after adding adapters.

    Args:
        mesh: 1-D. By default, all ranks.
        schedule: The one that will run the stages, which decides how many a rank has, and which.
        stages_per_rank: For the interleaved schedule; by default 2.
        boundaries: The first block of each stage but the first. By default their costs are even.
    """
    mesh = mesh_1d(mesh, "split")
    if isinstance(schedule, Plan):
        placement = schedule.placement
        if (ranks := max(placement) + 1) != mesh.size():
            raise ValueError(f"the plan is for {ranks} rank(s), but the mesh has {mesh.size()}")
    else:
        placement = _C.stage_placement(schedule, mesh.size(), stages_per_rank)
    if isinstance(model, _SplitModel) or any(map(is_dtensor, model.parameters())):
        raise ValueError(
            f"this {type(model).__name__} is split or sharded already; call split once, before "
            "expert_parallel, parallelize_module and fully_shard"
        )
    parts = Parts.of(model, describe(model))
    if boundaries is None:
        ranges = parts.even_stages(placement)
    else:
        ranges = _C.stage_ranges(parts.costs(), placement, boundaries)

    own = mesh.get_local_rank()
    holders: dict[str, set[int]] = {}
    for blocks, rank in zip(ranges, placement, strict=True):
        for path in parts.paths_of(blocks):
            holders.setdefault(path, set()).add(rank)
    users = _ranks_by_weight(model, holders, set(placement))
    kept = {weight for weight, ranks in users.items() if own in ranks}
    tied = {n: n for n, weight in model.named_parameters() if users[weight] > {own}}
    stages = [
        ModelStage(model, index, mesh, parts, blocks, tied)
        for index, blocks in enumerate(ranges)
        if placement[index] == own
    ]
    for stage in stages:
        stage._on_this_rank = stages

    foreign = (path for path, ranks in holders.items() if own not in ranks)
    with Patch() as patch:
        patch.replace(
            model, {path: _missing(model, parts.meta_model, path, kept) for path in foreign}
        )
        patch.mix_in(model, _SplitModel)
        save_whole(model, patch)  # It refuses, where transformers would write only this stage.
        for owner in model.modules():
            if hasattr(type(owner), INITIALISER):
                patch.set(owner, INITIALISER, functools.partial(_initialise_unsplit, owner))
        patch.hold(model, model.register_load_state_dict_post_hook(_skip_other_stages))
        here = ", ".join(f"{stage.blocks[0]} to {stage.blocks[-1]}" for stage in stages)
        detail = f"{len(ranges)} stages, with blocks {here} on this rank"
        patch.keep(model, Change("pipeline.split", detail, is_reversible=False))
    if not any(weight.is_meta for weight in kept):
        model.to(mesh._native.device)
    note_parameters(model)
    return stages


def _ranks_by_weight(
    model: nn.Module, holders: dict[str, set[int]], everyone: set[int]
) -> dict[nn.Parameter, set[int]]:
    """A weight that is in no block and no part is on all ranks."""
    users: dict[nn.Parameter, set[int]] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        ranks = next((holders[path] for path in holders if is_within(name, path)), everyone)
        users.setdefault(weight, set()).update(ranks)
    return users


def _missing(
    model: nn.Module, meta_model: nn.Module, path: str, kept: Collection[nn.Parameter]
) -> MissingLayer:
    """A tied weight keeps all its names on each rank, and so has one name in a checkpoint."""
    missing = MissingLayer(meta_model.get_submodule(path))
    for name, weight in model.get_submodule(path).named_parameters(remove_duplicate=False):
        if weight in kept:
            *steps, last = name.split(".")
            owner: nn.Module = missing
            for step in steps:
                owner = child_table(owner).setdefault(step, nn.Module()) or owner
            parameter_table(owner)[last] = weight
    return missing


def _initialise_unsplit(owner: nn.Module, module: nn.Module) -> None:
    """The initialiser of a model may fill buffers in all its blocks, other stages' included."""
    with as_unsplit(module):
        getattr(type(owner), INITIALISER)(owner, module)


def _skip_other_stages(model: nn.Module, outcome: Any) -> None:
    """A state dict of the whole model loads into a split one, which takes its own part."""
    missing = [(path, one) for path, one in model.named_modules() if isinstance(one, MissingLayer)]
    theirs = tuple(f"{path}.{key}" for path, one in missing for key in one._original.state_dict())
    outcome.unexpected_keys[:] = [
        key for key in outcome.unexpected_keys if not key.endswith(theirs)
    ]


class _SplitModel(RecomputingBuffers):
    def _around_conversion(self, convert: Callable[[], object]) -> None:
        """Keeps ties, since torch unties weights on their way from the meta device."""
        firsts: dict[torch.Tensor, str] = {}
        slots = self.named_parameters(remove_duplicate=False)
        ties = [(name, firsts.setdefault(weight, name)) for name, weight in slots]
        firsts.clear()  # The old values may go as soon as they are converted.
        super()._around_conversion(convert)
        for name, first in ties:
            path, _, key = name.rpartition(".")
            parameter_table(self.get_submodule(path))[key] = self.get_parameter(first)
