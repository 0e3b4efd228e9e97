"""Optimizers that run in C++ on the local shards, of plain tensors and either kind of DTensor."""

from shardwise.optim._adamw import AdamW
from shardwise.optim._chained import Chained
from shardwise.optim._muon import Muon
from shardwise.optim._roles import muon_with_adamw

__all__ = ["AdamW", "Chained", "Muon", "muon_with_adamw"]
