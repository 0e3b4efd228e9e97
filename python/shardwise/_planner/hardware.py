"""The hardware that a plan is for: this machine, more like it, or what a file describes."""

from dataclasses import dataclass

import torch

from shardwise import _C
from shardwise._distributed.cores import count_cores, threads_for
from shardwise._planner.cluster import Cluster, Link, Rates, Speeds
from shardwise._planner.cluster_file import ClusterFile
from shardwise._planner.measuring import measured_rates

_MIB = 1 << 20
# What processes take besides their tensors. These are constants, since a choice that went by a
# measurement might differ between two runs. docs/planner.md says how they were found.
_LIBRARIES = (420 if torch.version.cuda else 240) * _MIB  # The ranks of a host share these pages.
_IMPORTS = 330 * _MIB  # Forked ranks share these too.
_RANK = 65 * _MIB
_FORKED_RANK = 25 * _MIB  # It copies the pages that it writes to,
_LAUNCHER = 70 * _MIB  # and the launcher is left with the originals.
_TOKENIZER_ENTRY = 750  # Each rank takes this for each token, and the one that tokenises twice.
_DEVICE_CONTEXT = 2048 * _MIB  # The driver, NCCL and cuBLAS take this outside of torch.

_NOMINAL_CPU = Rates(2e11, 2e11, 1e11, 2e10, 2e10, 5e8, 3e4, 1e9)
_NOMINAL_ACCELERATOR = "a100"
_NETWORK = Link(1.1e9, 1e-4)  # Hosts of CPUs are taken to have Ethernet of 10 Gb/s.
_SHARED_MEMORY_LATENCY = 5e-4  # This is nearly all the wait for the rank that comes last.
_COPIES = 4  # A collective copies into shared memory and out of it, and each copy reads and writes.


@dataclass(frozen=True)
class Hardware:
    """Hosts that are all alike.

    Attributes:
        device: One of this host's. It does not count if the devices are `described`.
        memory: That of each accelerator, or else of each host.
        may_fork: Whether one command starts the ranks, so that they share its imports.
    """

    device: torch.device
    memory: int
    hosts: int = 1
    described: ClusterFile | None = None
    may_fork: bool = True

    @property
    def is_accelerator(self) -> bool:
        return self.described is not None or self.device.type != "cpu"

    def rank_counts(self) -> list[int]:
        """The numbers of ranks on a host that leave no core or device idle."""
        if self.described is not None:
            return [self.described.devices_per_host]
        if self.is_accelerator:
            return [torch.get_device_module(self.device).device_count()]
        cores = count_cores()
        return [count for count in range(1, cores + 1) if cores % count == 0]

    def cluster(
        self, ranks_per_host: int, dtype: torch.dtype, vocabulary: int, rates: Rates | None = None
    ) -> Cluster:
        """Without measured `rates`, it has the nominal ones."""
        if self.is_accelerator:
            nominal = (self.described or ClusterFile.open(_NOMINAL_ACCELERATOR)).speeds(dtype)
            speeds = nominal._replace(rates=rates or nominal.rates)
            shared, own = 0, _DEVICE_CONTEXT
        else:
            nominal, speeds = (
                _of_cpus(one, ranks_per_host) for one in (_NOMINAL_CPU, rates or _NOMINAL_CPU)
            )
            tokenizer = _TOKENIZER_ENTRY * vocabulary
            shared, own = _LIBRARIES + tokenizer, _RANK + tokenizer
            if self.may_fork and self.hosts == 1:
                shared, own = shared + _IMPORTS + _LAUNCHER, own + _FORKED_RANK
            else:
                own += _IMPORTS
        sizes = self.memory, shared, own
        return Cluster(self.hosts, ranks_per_host, self.is_accelerator, *sizes, speeds, nominal)

    def rates(self, ranks_per_host: int, dtype: torch.dtype, quantize: str | None) -> Rates | None:
        """Measures them, unless a file has them."""
        if self.described is not None:
            return None
        if self.is_accelerator:
            return measured_rates(self.device, dtype, quantize, 1, torch.get_num_threads())
        running = min(ranks_per_host, count_cores())
        rates = measured_rates(self.device, dtype, quantize, running, threads_for(ranks_per_host))
        return Rates(*(rate * running / ranks_per_host for rate in rates))


def memory_of(device: torch.device) -> int:
    """All that the device has, or the host or its container, whatever is in use now."""
    vendor = torch.get_device_module(device)
    if device.type != "cpu" and hasattr(vendor, "mem_get_info"):
        return int(vendor.mem_get_info(device)[1])
    return _C.total_memory()


def _of_cpus(rates: Rates, ranks_per_host: int) -> Speeds:
    within_host = Link(rates.memory_bytes / _COPIES, _SHARED_MEMORY_LATENCY)
    return Speeds(rates, within_host, Link(_NETWORK.bandwidth / ranks_per_host, _NETWORK.latency))
