"""Confirms what a module computes, by running it and a kernel on the same small input.

A trial runs a copy with made-up weights, so the module may be sharded or on the meta device.
"""

import functools
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from shardwise import _C
from shardwise._compat import child_table, parameter_table
from shardwise._models.families import DOWN, GATE_UP
from shardwise._nn.changes import BOOKKEEPING
from shardwise._nn.layers import LinearShape
from shardwise._nn.subclasses import original_class

ops = torch.ops.shardwise

# The tables, hooks and mode that every module has, and what a patch adds.
_MODULE_STATE = {*vars(nn.Module()), *BOOKKEEPING, "forward"}
# Rows of these sizes meet any epsilon, and any clamp.
_MAGNITUDES = (1e-6, 1e-3, 0.1, 1, 10, 1000)
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 5e-2}


class Memo:
    """Calls a trial once for all modules that it cannot tell apart, as a model's layers are."""

    def __init__(self) -> None:
        self._outcomes: dict[object, Any] = {}

    def __call__(self, trial: Callable[..., Any], subject: object, *details: object) -> Any:
        key = trial, *_identity_of(subject), repr(details)
        if key not in self._outcomes:
            self._outcomes[key] = trial(subject, *details)
        return self._outcomes[key]


def _identity_of(subject: object) -> Iterator[object]:
    if not isinstance(subject, nn.Module):
        yield subject if isinstance(subject, int | float | str) else id(subject)
        return
    yield original_class(type(subject))
    yield from ((name, weight is None) for name, weight in parameter_table(subject).items())
    attributes = {k: v for k, v in vars(subject).items() if k not in _MODULE_STATE}
    for name, value in (attributes | child_table(subject)).items():
        yield name, *_identity_of(value)


def _trial(attempt: Callable[..., bool]) -> Callable[..., bool]:
    """It leaves no trace, and a module that raises has failed it."""

    @functools.wraps(attempt)
    def isolated(*args: Any) -> bool:
        with (
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch.device("cpu"),
            warnings.catch_warnings(action="ignore"),
        ):
            torch.default_generator.manual_seed(0)
            try:
                return attempt(*args)
            except Exception:
                return False

    return isolated


def _bare(module: nn.Module, **parts: torch.Tensor | nn.Module) -> Any:
    """A copy with no weights but `parts` and no hooks, in training mode so that dropout shows."""
    copy = object.__new__(original_class(type(module)))
    nn.Module.__init__(copy)
    vars(copy).update({k: v for k, v in vars(module).items() if k not in _MODULE_STATE})
    child_table(copy).update({name: _bare(child) for name, child in module.named_children()})
    parameter_table(copy).update({k: None for k, v in parameter_table(module).items() if v is None})
    for name, part in parts.items():
        (child_table if isinstance(part, nn.Module) else parameter_table)(copy)[name] = part
    return copy


def _rows(width: int) -> torch.Tensor:
    return torch.randn(2, len(_MAGNITUDES), width) * torch.tensor(_MAGNITUDES)[:, None]


def _agree(own: Callable[..., Any], kernel: Callable[..., Any], *inputs: torch.Tensor) -> bool:
    """In the result, its dtype, and the gradient of the first input."""
    for dtype, tolerance in _TOLERANCES.items():
        first, *rest = (tensor.detach().to(dtype) for tensor in inputs)
        found, expected = (function(first.requires_grad_(), *rest) for function in (own, kernel))
        seed = torch.randn_like(expected)
        gradients = [torch.autograd.grad(result, first, seed)[0] for result in (found, expected)]
        if not (
            _is_close(found, expected, tolerance)
            and _is_close(gradients[0], gradients[1], tolerance)
        ):
            return False
    return True


def _is_close(found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    is_alike = (found.shape, found.dtype) == (expected.shape, expected.dtype)
    error, size = ((found - expected).double().norm(dim=-1), expected.double().norm(dim=-1))
    return is_alike and bool((error <= tolerance * size).all())


def rms_epsilon_of(norm: nn.Module) -> str | None:
    """If `norm` computes weight * x / rms(x), the name of the attribute that has its epsilon."""
    numbers = (name for name, value in vars(norm).items() if isinstance(value, float))
    return next((name for name in numbers if _is_rms_norm(norm, name)), None)


@_trial
def _is_rms_norm(norm: nn.Module, epsilon: str) -> bool:
    [width] = parameter_table(norm)["weight"].shape
    return _agree(
        lambda x, weight: _bare(norm, weight=weight)(x),
        lambda x, weight: ops.rms_norm(x, weight, getattr(norm, epsilon)),
        _rows(width),
        torch.randn(width),
    )


def swiglu_layers_of(mlp: nn.Module, layers: Sequence[str]) -> tuple[str, ...] | None:
    """If `mlp` computes down(silu(gate(x)) * up(x)), the names of gate, up and down."""
    orders = itertools.permutations(layers) if len(layers) == 3 else ()
    return next((order for order in orders if _is_swiglu(mlp, order)), None)


@_trial
def _is_swiglu(mlp: nn.Module, names: Sequence[str]) -> bool:
    layers = gate, up, down = nn.ModuleList(map(nn.Linear, (32, 32, 48), (48, 48, 32)))

    def own(x: torch.Tensor) -> Any:
        return _bare(mlp, **dict(zip(names, layers.to(x.dtype), strict=True)))(x)

    return _agree(own, lambda x: down(ops.swiglu(gate(x), up(x))), _rows(32))


@_trial
def rotates_halves(function: Callable[..., Any]) -> bool:
    """Whether `function(query, key, cos, sin)` is the rotary embedding of Llama."""
    return _agree(
        lambda pair, cos, sin: torch.stack(function(*pair, cos, sin)),
        lambda pair, cos, sin: torch.stack([ops.rotary_embedding(x, cos, sin) for x in pair]),
        torch.randn(2, 2, 3, 5, 16),
        *torch.randn(2, 2, 5, 16),
    )


@_trial
def are_swiglu_experts(module: nn.Module, count: int, hidden: int, inner: int) -> bool:
    """Whether it sums weight * down(silu(gate) * up) over each token's experts."""
    gate_up, down = torch.randn(2 * inner, hidden) / hidden**0.5, torch.randn(hidden, inner)
    x = _rows(hidden)[0]
    ids, weights = torch.tensor([[0], [count - 1]] * (len(x) // 2)), torch.randn(len(x), 1)
    expected = weights * F.linear(ops.swiglu(*F.linear(x, gate_up).chunk(2, dim=1)), down)
    stacks = {GATE_UP: gate_up.expand(count, -1, -1), DOWN: down.expand(count, -1, -1)}
    copy = _bare(module, **stacks)
    # Without the wrapper by which transformers chooses among its implementations.
    found = inspect.unwrap(type(copy).forward)(copy, x, ids, weights)
    return _is_close(found, expected, _TOLERANCES[torch.float32])


@_trial
def acts_as_linear(layer: nn.Module, shape: LinearShape) -> bool:
    """A subclass may return more than its product, as some routers do, or take groups of inputs."""
    weights = {k: torch.empty(v.shape, device="meta") for k, v in layer.named_parameters("", False)}
    output = _bare(layer, **weights)(torch.empty(3, shape.inputs, device="meta"))
    return bool(output.shape == (3, shape.outputs))


@_trial
def is_usual_balancing_loss(function: Callable[..., Any]) -> bool:
    logits, mask = tuple(torch.randn(2, 6, 5)), torch.tensor([[1, 1, 0], [1, 1, 1]])
    return torch.allclose(function(logits, 5, 2, mask), _C.balancing_loss(logits, 2, mask, []))
