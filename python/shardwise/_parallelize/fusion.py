"""`fuse`: gives a model the kernels that trials have shown to compute what its own code does."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from shardwise._dtensor.tensor import DTensor, is_dtensor
from shardwise._models.families import ROTARY
from shardwise._models.structure import describe
from shardwise._nn.changes import Change, Patch, changes_of, record
from shardwise._nn.layers import base_of, has_linear_forward
from shardwise._nn.missing import present
from shardwise._nn.subclasses import calling, global_of, original_class

Module = TypeVar("Module", bound=nn.Module)

ops = torch.ops.shardwise

_CONDITIONS = {"rotary_embedding": f"wherever it calls {ROTARY} on whole heads"}


def fuse(model: Module) -> Module:
    """Makes norms, MLPs, experts, rotary embeddings and linear layers use fused kernels, in place.

    Results change only by rounding. Call it before any sharding. `describe` then says which
    modules are fused, and why the others are not.
    """
    found = describe(model)
    for path, norm in present(model, found.norms).items():
        epsilon = found.norms[path]
        obstacle = None if epsilon else "does not compute weight * x / rms(x)"
        _install("rms_norm", norm, _RMSNorm, obstacle, _shardwise_epsilon=epsilon)
    for path, mlp in present(model, found.mlps).items():
        layers = found.mlps[path]
        obstacle = None if layers else "does not compute down(silu(gate(x)) * up(x))"
        _install("swiglu", mlp, _SwiGLU, obstacle, _shardwise_layers=layers)
    for path, experts in present(model, found.routed_experts).items():
        _install("swiglu", experts, _SwiGLUExperts, found.routed_experts[path].obstacle)
    for path, attention in present(model, found.attention).items():
        if rotary := global_of(original_class(type(attention)), ROTARY):
            obstacle = None if found.attention[path].rotates_halves else "rotates in another way"
            _install("rotary_embedding", attention, calling(_rotate, ROTARY, *rotary), obstacle)
    for path, linear in present(model, found.linears).items():
        obstacle = None if found.linears[path].is_plain else "does not compute x @ weight.T + bias"
        _install("linear", linear, _fused_class_of(base_of(linear)), obstacle)
    return model


def _fused_class_of(linear: nn.Module) -> type:
    if has_linear_forward(linear):
        return _Linear
    return _LinearSubclass if isinstance(linear, nn.Linear) else _Conv1D


def _install(kernel: str, layer: nn.Module, kind: type, obstacle: str | None, **facts: Any) -> None:
    module, name = base_of(layer), f"fused {kernel}"
    if any(change.name == name for change in changes_of(module)):
        return
    if is_parametrized(module):  # torch has made a class for it, which it expects to find.
        obstacle = "has a parametrization"
    if obstacle or "forward" in vars(module):
        reason = f"it {obstacle or 'has had its forward replaced'}"
        record(module, Change(name, reason, is_applied=False))
        return
    with Patch() as patch:
        (patch.mix_in if kind.__base__ is nn.Module else patch.override)(module, kind)
        for key, fact in facts.items():
            patch.set(module, key, fact)
        patch.keep(module, Change(name, _CONDITIONS.get(kernel, "")))


def _is_plain(x: Any) -> bool:
    """The kernels take no nested tensor and no other subclass, such as PyTorch's own DTensor."""
    return type(x) in (torch.Tensor, nn.Parameter, DTensor) and not x.is_nested


def _fit(*values: Any) -> bool:
    """The kernels take tensors of one dtype. Any other call goes the model's own way."""
    return all(_is_plain(one) and one.dtype == values[0].dtype for one in values)


class _Linear(nn.Linear):
    def forward(self, input: torch.Tensor) -> Any:
        linear = ops.linear if _is_plain(input) and _is_plain(self.weight) else F.linear
        return linear(input, self.weight, self.bias)


class _LinearSubclass(nn.Module):
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Its trial ran on a CPU, without mixed dtypes, quantised weights or autocast.
        fits = len(args) == 1 and not kwargs and _fit(*args, *self.parameters())
        if not (fits and args[0].is_cpu) or torch.is_autocast_enabled("cpu"):
            return super().forward(*args, **kwargs)
        return ops.linear(*args, self.weight, self.bias)


class _Conv1D(nn.Module):
    def forward(self: Any, x: torch.Tensor) -> Any:
        return ops.linear(x, self.weight.t(), self.bias)


class _RMSNorm(nn.Module):
    _shardwise_epsilon: str
    weight: torch.Tensor

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if len(args) == 1 and not kwargs else None
        if x is None or not _fit(x, self.weight) or x.shape[-1:] != self.weight.shape:
            return super().forward(*args, **kwargs)
        return ops.rms_norm(x, self.weight, getattr(self, self._shardwise_epsilon))


class _SwiGLU(nn.Module):
    _shardwise_layers: tuple[str, str, str]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1:
            return super().forward(*args, **kwargs)
        gate, up, down = map(self.get_submodule, self._shardwise_layers)
        gates, ups = gate(*args), up(*args)
        return down(ops.swiglu(gates, ups) if _fit(gates, ups) else F.silu(gates) * ups)


class _SwiGLUExperts(nn.Module):
    gate_up_proj: torch.Tensor
    down_proj: torch.Tensor

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        stacks = self.gate_up_proj, self.down_proj
        # The counts of tokens vary from call to call, and must be known on the host.
        is_eager = stacks[0].is_cpu and not torch.compiler.is_compiling()
        is_whole = not any(map(is_dtensor, (*args, *stacks)))
        if kwargs or len(args) != 3 or not (is_eager and is_whole) or not _fit(args[0], *stacks):
            return super().forward(*args, **kwargs)
        x, ids, weights = args
        order = ids.flatten().argsort(stable=True)
        counts = ids.flatten().bincount(minlength=len(self.down_proj)).tolist()
        rows = x.repeat_interleave(ids.shape[1], dim=0).index_select(0, order).split(counts)
        outputs = [
            ops.linear(ops.swiglu(*ops.linear(own, gate_up).chunk(2, dim=1)), down)
            for own, gate_up, down in zip(rows, *stacks, strict=True)
        ]
        by_token = torch.cat(outputs).index_select(0, order.argsort()).unflatten(0, ids.shape)
        return (by_token * weights[..., None]).sum(dim=1).to(x.dtype)


def _rotate(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 4 or not _fit(*args):
        return own(*args, **kwargs)
    query, key, cos, sin = args
    fits = query.dim() == key.dim() == 4 and query.shape[2:] == key.shape[2:] == cos.shape[1:]
    if not fits or cos.requires_grad:
        return own(*args)
    return ops.rotary_embedding(query, cos, sin), ops.rotary_embedding(key, cos, sin)
