"""Measures this machine's rates in a few seconds, and keeps them in the user's cache."""

import contextlib
import functools
import hashlib
import itertools
import json
import os
import platform
import re
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from shardwise import _C, accelerator
from shardwise._planner.cluster import Rates
from shardwise._utils.disk import spill_folder, user_cache

ops = torch.ops.shardwise

_VERSION = 1  # Raise it when a rate is measured in another way.
_ROUNDS = 5  # A shared machine can be slow for a while, so the second best of these counts.
_ROUND_SECONDS = 0.05
# Within a step, operators have awkward shapes and find colder caches than they do here.
_SHARE_IN_A_STEP = 0.95
_TERMS = 48  # Together these are larger than a cache.
_OFFLOADED_BYTES = 32 << 20

# It returns a piece of work, and how many operations or bytes that is.
Maker = Callable[[], tuple[Callable[[], object], float]]


def measured_rates(
    device: torch.device, dtype: torch.dtype, quantize: str | None, ranks: int, threads: int
) -> Rates:
    """The rates of one of so many `ranks` that run at once, each with so many `threads`."""
    settings = _VERSION, torch.__version__, _name_of(device), dtype, quantize, ranks, threads
    file = user_cache("rates") / hashlib.sha256(repr(settings).encode()).hexdigest()[:32]
    with contextlib.suppress(OSError, ValueError, TypeError):
        return Rates(*map(float, json.loads(file.read_bytes())))
    rates = _measure(_Workpieces(device, dtype, quantize), ranks, threads)
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(rates))
    return rates


def _name_of(device: torch.device) -> object:
    if device.type != "cpu":
        return getattr(torch.get_device_module(device), "get_device_name", str)(device)
    lines = re.findall(r"(?m)^(?:model|cpu family|CPU part).*", Path("/proc/cpuinfo").read_text())
    return platform.machine(), sorted({*lines}), _C.vector_instructions()


class _Workpieces:
    """Forward and backward of layers of a usual size, whose weights do not stay in a cache."""

    def __init__(self, device: torch.device, dtype: torch.dtype, quantize: str | None) -> None:
        self.device, self.dtype, self._quantize = device, dtype, quantize
        self.width = 512 if device.type == "cpu" else 4096

    def _values(self, *shape: int) -> torch.Tensor:
        values = torch.linspace(-1e4, 1e4, torch.Size(shape).numel(), device=self.device).sin_()
        return values.view(shape).to(self.dtype).requires_grad_()

    def products(self, rows: int) -> tuple[Callable[[], object], float]:
        width, inner = self.width, 3 * self.width
        x = self._values(rows, width)
        pairs = itertools.cycle(
            [(self._values(inner, width), self._values(width, inner)) for _ in range(4)]
        )

        def run() -> None:
            up, down = next(pairs)
            ops.linear(ops.linear(x, up), down).backward(x.detach())

        return run, 12 * rows * width * inner

    def frozen_products(self) -> tuple[Callable[[], object], float]:
        x, weight = self._values(self.width, self.width), self._values(3 * self.width, self.width)
        gradient = frozen = weight.detach()
        frozen = ops.quantize(frozen, self._quantize) if self._quantize else frozen
        gradient = gradient.view(self.width, -1)

        def run() -> object:
            return torch.autograd.grad(ops.frozen_linear(x, frozen, None, len(weight)), x, gradient)

        return run, 4 * len(x) * weight.numel()

    def attention(self) -> tuple[Callable[[], object], float]:
        heads = self._values(1, 8, self.width, 64)
        stop = torch.arange(1, self.width + 1)[None]

        def run() -> object:
            output = ops.attention(heads, heads, heads, 0 * stop, stop)
            return torch.autograd.grad(output, heads, heads.detach())

        return run, 14 * heads.numel() * self.width / 2

    def sums(self) -> tuple[Callable[[], object], float]:
        terms = self._values(2 * self.width, self.width).detach().repeat(_TERMS, 1, 1)
        pairs = itertools.cycle(terms.split(2))
        return lambda: torch.add(*next(pairs)), 3 * terms[0].nbytes

    def masks(self) -> tuple[Callable[[], object], float]:
        mask = self._values(self.width, self.width).detach()
        generator = torch.Generator(self.device) if self.device.type == "cpu" else None
        return lambda: mask.bernoulli_(0.9, generator=generator), mask.nbytes

    def calls(self) -> tuple[Callable[[], object], float]:
        layers = torch.nn.Sequential(*(torch.nn.RMSNorm(8) for _ in range(8)))
        layers, x = layers.to(self.device, self.dtype), self._values(8, 8)
        return lambda: layers(x).backward(x.detach()), 4 * len(layers)


def _measure(pieces: _Workpieces, ranks: int, threads: int) -> Rates:
    few, many = pieces.width // 16, pieces.width
    makers: list[Maker] = [
        functools.partial(pieces.products, many),
        functools.partial(pieces.products, few),
        pieces.frozen_products,
        pieces.attention,
        pieces.sums,
        pieces.masks,
    ]
    if pieces.device.type == "cpu":
        _C.cache_cpu_memory()
    before = torch.get_num_threads()
    barrier = threading.Barrier(ranks)

    def as_one_rank(_: int) -> list[float]:
        torch.get_num_threads()  # A thread's first call would undo an earlier setting.
        torch.set_num_threads(threads)
        return _rates_of(makers, pieces.device, barrier)

    # This thread is one of the ranks, since OpenMP slows down if it has more threads than cores.
    with torch.random.fork_rng([]), ThreadPoolExecutor(ranks) as pool:
        others = pool.map(as_one_rank, range(1, ranks))
        by_rate = zip(as_one_rank(0), *others, strict=True)
        large, small, frozen, attention, memory, random = map(statistics.fmean, by_rate)
        torch.set_num_threads(before)
        [operators] = _rates_of([pieces.calls], pieces.device, threading.Barrier(1))
    # For each weight, a product takes a time for every row and a time for taking the weight in.
    per_row = max(many / large - few / small, many / large / 2) / (many - few)
    taking_in = max(many / large - many * per_row, per_row) * 2 / pieces.dtype.itemsize
    frozen = 1 / max(1 / frozen - (1 / large - per_row), 1 / frozen / 2)
    offload = _offload_rate(pieces.device) / ranks
    accelerator.empty_cache()
    return Rates(1 / per_row, frozen, attention, 1 / taking_in, memory, random, operators, offload)


def _rates_of(makers: list[Maker], device: torch.device, barrier: threading.Barrier) -> list[float]:
    def rate_of(run: Callable[[], object], work: float) -> float:
        barrier.wait()
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < _ROUND_SECONDS:
            run()
            count += 1
        torch.ones((), device=device).item()  # This waits for an accelerator.
        return _SHARE_IN_A_STEP * count * work / (time.perf_counter() - start)

    try:
        with torch.enable_grad():
            pieces = [make() for make in makers]
            for run, _ in pieces:
                run()
            rounds = [[rate_of(*piece) for piece in pieces] for _ in range(_ROUNDS)]
    except BaseException:
        barrier.abort()
        raise
    return [sorted(rates)[-2] for rates in zip(*rounds, strict=True)]


def _offload_rate(device: torch.device) -> float:
    values = torch.ones(_OFFLOADED_BYTES, dtype=torch.uint8, device=device)
    start = time.perf_counter()
    if device.type != "cpu":
        values.cpu()
    else:
        with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=spill_folder()) as file:
            file.write(values.numpy().data)
            os.fsync(file.fileno())
    return _OFFLOADED_BYTES / (time.perf_counter() - start)
