"""Seeing where tensors lie and what a job communicates."""

from shardwise import _C  # noqa: F401 - raises if the core cannot be loaded.
from shardwise._C import CollectiveEvent
from shardwise.debug._comm_mode import CommDebugMode
from shardwise.debug._rule_check import check_rule
from shardwise.debug._sharding import explain, visualize_sharding
from shardwise.debug._tracer import CollectiveTracer

__all__ = [
    "CollectiveEvent",
    "CollectiveTracer",
    "CommDebugMode",
    "check_rule",
    "explain",
    "visualize_sharding",
]
