"""`shardwise plan`: says whether a run fits and how long it takes, without running it."""

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from shardwise._cli import launch
from shardwise._distributed import backend
from shardwise._distributed.cores import MOST_PLANNED_RANKS, MOST_RANKS
from shardwise._distributed.devices import fastest_dtype
from shardwise._planner.cluster_file import ClusterFile
from shardwise._train.recipe_file import load_recipe
from shardwise._utils.text import printable
from shardwise.errors import InputError


@dataclass(frozen=True)
class Request:
    recipe: Path
    overrides: Sequence[str] = ()
    nproc: int | None = None  # On each host.
    hosts: int = 1
    memory: int | None = None
    cluster: str | None = None
    as_json: bool = False
    layouts: int = 5  # So many of the best are shown.


def run(request: Request) -> None:
    if launch.is_under_torchrun():
        raise InputError("run `shardwise plan` without torchrun, and give it --hosts and --nproc")
    # Notes on the way must not get into the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        try:
            text = report_for(request)
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
    print(printable(text))


def report_for(request: Request) -> str:
    recipe = load_recipe(request.recipe, request.overrides)
    recipe.origins()
    described = None if request.cluster is None else ClusterFile.open(request.cluster)
    _check_ranks(request, described)
    recipe = recipe.on_hosts(request.hosts)
    device = torch.device(backend.default_device_type())
    launch.start_world("cpu")

    launch.import_trainer()
    from shardwise._planner.hardware import Hardware, memory_of
    from shardwise._train import run_record
    from shardwise._train.inputs import Inputs
    from shardwise._train.plan_report import PlanReport
    from shardwise._train.planning import Planner

    recipe, start = run_record.with_run_defaults(recipe)
    dtype = torch.bfloat16 if described else fastest_dtype(device.type)
    inputs = Inputs.open(recipe, start.date, start.revisions, dtype)
    limit = request.memory or recipe.memory.limit
    memory = limit or (described.memory if described else memory_of(device))
    planner = Planner(inputs, Hardware(device, memory, request.hosts, described))
    report = PlanReport(planner, planner.best_layouts(request.nproc, request.layouts))
    return report.as_json() if request.as_json else report.as_text()


def _check_ranks(request: Request, described: ClusterFile | None) -> None:
    most = described.devices_per_host if described else MOST_RANKS
    if request.nproc is not None and not 1 <= request.nproc <= most:
        raise InputError(
            f"--nproc is for each host, and must be at least 1 and at most {most}, got "
            f"{request.nproc}; for more ranks, add --hosts"
        )
    ranks = request.hosts * (request.nproc or (described.devices_per_host if described else 1))
    if not 1 <= ranks <= MOST_PLANNED_RANKS:
        raise InputError(
            f"--hosts must be at least 1, and make at most {MOST_PLANNED_RANKS:,} ranks, "
            f"got {request.hosts}"
        )
    if request.memory == 0:
        raise InputError("--memory must be more than 0, such as 16GiB")
