"""The machines of a run, as the search sees them. `plan/cluster.h` says what the fields mean."""

from typing import NamedTuple


class Rates(NamedTuple):
    product: float
    frozen_product: float
    attention: float
    weight_bytes: float
    memory_bytes: float
    random_bytes: float
    operators: float
    offload_bytes: float


class Link(NamedTuple):
    bandwidth: float
    latency: float


class Speeds(NamedTuple):
    rates: Rates
    within_host: Link
    between_hosts: Link


class Cluster(NamedTuple):
    hosts: int
    ranks_per_host: int
    is_accelerator: bool
    memory: float
    shared_bytes: float
    rank_bytes: float
    speeds: Speeds
    nominal_speeds: Speeds

    @property
    def ranks(self) -> int:
        return self.hosts * self.ranks_per_host
