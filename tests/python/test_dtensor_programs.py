"""Runs random programs on DTensors and on plain tensors. PROGRAMS=5000 runs that many.

A failure prints its program and seed; FIRST_PROGRAM=seed PROGRAMS=1 runs it alone.
"""

import math
import os
import warnings

import pytest

import shardwise as sw
from program_runs import assert_runs_as_on_plain_tensors
from programs import MESH_DIM_NAMES, MESHES, draw_program

FIRST = int(os.environ.get("FIRST_PROGRAM", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("PROGRAMS", 300)))
BATCH = 50


def check_programs(mesh_shape, programs):
    mesh = sw.init_device_mesh("cpu", mesh_shape, mesh_dim_names=MESH_DIM_NAMES[: len(mesh_shape)])
    for seed, lines in programs.items():
        try:
            with warnings.catch_warnings(action="ignore"):
                assert_runs_as_on_plain_tensors(mesh, lines)
        except Exception as error:
            text = "\n".join(f"{number:3}  {line}" for number, line in enumerate(lines, 1))
            raise AssertionError(f"seed {seed}, on a mesh of {mesh_shape}:\n{text}") from error


def batches():
    """A seed decides its mesh."""
    for index, mesh_shape in enumerate(MESHES):
        own = [seed for seed in SEEDS if seed % len(MESHES) == index]
        for start in range(0, len(own), BATCH):
            seeds = own[start : start + BATCH]
            yield pytest.param(mesh_shape, seeds, id=f"{mesh_shape} from seed {seeds[0]}")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("mesh_shape", "seeds"), list(batches()))
def test_random_programs_give_the_values_and_gradients_of_plain_tensors(ranks, mesh_shape, seeds):
    programs = {seed: draw_program(seed, mesh_shape) for seed in seeds}
    ranks.run(math.prod(mesh_shape), check_programs, mesh_shape, programs)
