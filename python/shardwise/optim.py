"""Optimizers that run in C++ on the local shards, of plain tensors and either kind of DTensor."""

from shardwise._optim.adamw import AdamW
from shardwise._optim.chained import Chained
from shardwise._optim.muon import Muon
from shardwise._parallelize.muon import muon_with_adamw

__all__ = ["AdamW", "Chained", "Muon", "muon_with_adamw"]
