"""Seeing what a job communicates."""

from shardwise._C import CollectiveEvent
from shardwise.debug._comm_mode import CommDebugMode
from shardwise.debug._tracer import CollectiveTracer

__all__ = ["CollectiveEvent", "CollectiveTracer", "CommDebugMode"]
