"""A small YAML file that describes accelerators and their links. docs/planner.md has its keys."""

from pathlib import Path
from typing import Annotated, Self

import torch
import yaml
from pydantic import Field, ValidationError

from shardwise._parallelize.settings import Size
from shardwise._planner.cluster import Link, Rates, Speeds
from shardwise._utils.input_errors import explained
from shardwise._utils.schema import Amount, Count, Section
from shardwise._utils.text import listed
from shardwise.errors import InputError

_BUILT_IN = Path(__file__).with_name("cluster_files")
_LARGEST_BYTES = 1 << 16
_TERA = 1e12
_OPERATORS = 50_000  # A host queues about this many in a second.

Positive = Annotated[Amount, Field(gt=0)]
Bandwidth = Annotated[Size, Field(gt=0)]


class ClusterFile(Section):
    name: str
    devices_per_host: Annotated[Count, Field(le=256)]
    memory: Bandwidth
    bfloat16_tflops: Positive
    float32_tflops: Positive
    attention_tflops: Positive
    memory_bandwidth: Bandwidth
    link_bandwidth: Bandwidth
    network_bandwidth: Bandwidth
    offload_bandwidth: Bandwidth = 20 * 10**9
    link_latency: Amount = 2e-6
    network_latency: Amount = 5e-6

    @classmethod
    def open(cls, name: str) -> Self:
        """`name` is that of a file that comes with Shardwise, or a path."""
        known = {file.stem: file for file in sorted(_BUILT_IN.glob("*.yaml"))}
        path = known.get(name.lower(), Path(name))
        with explained(f"--cluster takes {listed(known)} or a YAML file, and cannot read {name}"):
            with path.open("rb") as file:
                content = file.read(_LARGEST_BYTES + 1)
            if len(content) > _LARGEST_BYTES:
                raise ValueError(f"it is larger than {_LARGEST_BYTES >> 10} KiB")
            values = yaml.load(content, yaml.BaseLoader)
        if not isinstance(values, dict):
            raise InputError(f"{path} must have the keys {listed(cls.model_fields)}")
        try:
            return cls.model_validate({"name": path.stem} | values)
        except ValidationError as error:
            problems = (f"{one['loc'][0]}: {one['msg']}" for one in error.errors())
            raise InputError(f"the cluster {path} cannot be used: {'; '.join(problems)}") from None

    def speeds(self, dtype: torch.dtype) -> Speeds:
        is_wide = dtype == torch.float32
        product = _TERA * (self.float32_tflops if is_wide else self.bfloat16_tflops)
        attention = min(_TERA * self.attention_tflops, product)
        memory, offload = self.memory_bandwidth, self.offload_bandwidth
        return Speeds(
            Rates(product, product, attention, memory, memory, memory, _OPERATORS, offload),
            Link(self.link_bandwidth, self.link_latency),
            Link(self.network_bandwidth, self.network_latency),
        )
