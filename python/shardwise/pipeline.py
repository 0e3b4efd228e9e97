"""Pipeline parallelism: stages of a model on a row of ranks, and schedules that run them."""

from shardwise import _C  # noqa: F401 - raises if the core cannot be loaded.
from shardwise._C import Plan, Simulation
from shardwise._parallelize.pipeline import split
from shardwise._pipeline.schedule import Schedule
from shardwise._pipeline.stage import Stage

__all__ = ["Plan", "Schedule", "Simulation", "Stage", "split"]
