"""Model FLOPs utilisation: a step's useful work, as a share of the rate of one large product."""

import collections
import math
import time
from dataclasses import dataclass

import torch
from torch import nn

from shardwise._C import PICTURE
from shardwise._data.batches import Microbatch, count_labels
from shardwise._distributed.agreement import all_gather_values
from shardwise._distributed.groups import native_group
from shardwise._models.description import Description
from shardwise._models.files.adapter_names import is_adapter
from shardwise._nn.layers import base_of
from shardwise._nn.paths import is_within

_LONG_ENOUGH = 0.005  # Seconds of one product.
_LARGEST_SIDE = 8192
_FIRST_INTERVAL = 5.0  # Seconds between two measurements.


@dataclass(frozen=True)
class UsefulWork:
    """Floating-point operations in forward and backward. Recomputation does not count."""

    per_token: float
    per_label: float  # The head is needed only where there is one.
    per_pair: float  # Of a query and a key that it sees.
    per_image_token: float = 0.0  # This is for the products of the vision encoder and projector.

    @classmethod
    def of(cls, model: nn.Module, found: Description, values_per_token: float = 0) -> "UsefulWork":
        """Takes the whole model, before any layout is applied.

        Args:
            values_per_token: How many values of pixels make one image token.
        """
        vision = found.vision

        def part_of(path: str) -> str:
            return vision.part_of(path) if vision and vision.has(path) else "language"

        trained = {part_of(name) for name, one in model.named_parameters() if one.requires_grad}
        # Backward ends at the first part that is trained.
        has_backward = {"language", *trained, *(["projector"] if "vision" in trained else [])}
        work = collections.defaultdict[str, float](float)

        def add(path: str, name: str, size: float) -> None:
            is_trained = base_of(model.get_submodule(path)).get_parameter(name).requires_grad
            part = "head" if path == found.head else part_of(path)
            work[part] += (6 if is_trained else 4 if part_of(path) in has_backward else 2) * size

        for path, linear in found.linears.items():
            add(path, "weight", linear.inputs * linear.outputs)
        for path, experts in found.experts.items():
            for name, shape in experts.stacks.items():
                add(path, name, (found.experts_per_token or shape[0]) * math.prod(shape[1:]))
        for name, weight in model.named_parameters():
            work[part_of(name)] += 6 * weight.numel() * is_adapter(name)
        # The last layer of an attention module takes the values of all its heads.
        widths = (
            [0, *(one.inputs for inner, one in found.linears.items() if is_within(inner, path))][-1]
            for path in found.attention
            if part_of(path) == "language"
        )
        patches = values_per_token / vision.patch_values if vision and vision.patch_values else 1
        per_image_token = patches * work["vision"] + work["projector"]
        return cls(work["language"], work["head"], 12 * sum(widths), per_image_token)

    @property
    def picture_cost(self) -> float:
        """How many tokens of text take the work that encoding one image token does."""
        return self.per_image_token / max(self.per_token, 1)

    def in_batch(self, rows: torch.Tensor) -> float:
        batch = Microbatch.of(rows)
        columns = torch.arange(rows.shape[1], device="cpu").expand_as(rows)
        positions = (columns if batch.positions is None else batch.positions)[batch.is_token]
        pairs = int(positions.sum()) + len(positions)
        return (
            self.per_token * len(positions)
            + self.per_label * count_labels(rows)
            + self.per_pair * pairs
            + self.per_image_token * int((rows & PICTURE).count_nonzero())
        )


class Utilization:
    """Keeps the best rate of several, since a shared machine can be slow for seconds on end."""

    def __init__(self, work: UsefulWork, dtype: torch.dtype, device: torch.device) -> None:
        self._work, self._dtype, self._device = work, dtype, device
        self._start, self._rate = time.monotonic(), 0.0
        self.measure()

    def measure(self) -> None:
        """Collective, since the ranks of a host slow each other down."""
        native_group(None).barrier()
        rates = all_gather_values(product_rate(self._dtype, self._device))
        self._rate = max(self._rate, sum(rates))
        self._measured_at = time.monotonic()

    def is_due(self) -> bool:
        """The intervals double, so a long run spends next to nothing on measuring."""
        interval = max(self._measured_at - self._start, _FIRST_INTERVAL)
        return time.monotonic() - self._measured_at >= interval

    def of_step(self, rows: torch.Tensor, seconds: float) -> float:
        return self._work.in_batch(rows) / seconds / self._rate


def product_rate(dtype: torch.dtype, device: torch.device) -> float:
    """Measures this rank's floating-point operations a second. It takes a few hundredths of one."""

    def seconds_for(side: int) -> float:
        values = torch.linspace(-1, 1, side * side, device=device).mul_(1e6).sin_()
        matrix = values.view(side, side).to(dtype)
        best = math.inf
        for _ in range(4):
            start = time.perf_counter()
            torch.ops.shardwise.product(matrix, matrix.t())[0, 0].item()
            best = min(best, time.perf_counter() - start)
        return best

    side = 512
    while (seconds := seconds_for(side)) < _LONG_ENOUGH and side < _LARGEST_SIDE:
        side = side * 3 // 2 // 64 * 64
    return 2 * side**3 / seconds
