"""Fused kernels for a sharded model, where they compute what its own code does."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers.activations import SiLUActivation
from transformers.models.llama import modeling_llama as llama

from shardwise._classes import overriding
from shardwise._dtensor import DTensor

ops = torch.ops.shardwise


class FusedLayers:
    """Tensors that a kernel does not take go the model's own way."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._is_on_cpu = device.type == "cpu"
        self._replacements = list(_replacements_in(model)) if self._is_on_cpu else []

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Around both forward and backward, which may recompute."""
        with contextlib.ExitStack() as undo:
            for owner, name, function in self._replacements:
                undo.enter_context(overriding(owner, name, function))
            yield


class FusedHead:
    """Makes a model return its loss in place of its logits, which then never exist all at once."""

    def __init__(self, head: nn.Linear) -> None:
        self._head = head

    @classmethod
    def of(cls, model: Any, forward: Callable[[], Any]) -> "FusedHead | None":
        """If the logits of `forward` are the untouched output of a plain linear layer."""
        head = model.get_output_embeddings()
        if type(head) is not nn.Linear or "forward" in vars(head):
            return None
        outputs = []

        def watch(hidden: torch.Tensor) -> torch.Tensor:
            outputs.append(nn.Linear.forward(head, hidden))
            return outputs[-1]

        with overriding(head, "forward", watch):
            logits = forward().logits
        is_untouched = len(outputs) == 1 and logits is outputs[0] and logits._version == 0
        return cls(head) if is_untouched and type(logits) is torch.Tensor else None

    def giving_loss(
        self, labels: torch.Tensor, scale: float
    ) -> contextlib.AbstractContextManager[None]:
        def loss(hidden: torch.Tensor) -> Any:
            return ops.linear_cross_entropy(
                hidden, self._head.weight, self._head.bias, labels, scale
            )

        return overriding(self._head, "forward", loss)


def _replacements_in(model: nn.Module) -> Iterator[tuple[object, str, Callable[..., Any]]]:
    for module in model.modules():
        if "forward" not in vars(module) and (forward := _fused_forward_of(module)):
            yield module, "forward", functools.partial(forward, module)
    rotary = "apply_rotary_pos_emb", "rotate_half"
    for source in {sys.modules.get(type(module).__module__) for module in model.modules()}:
        if all(_is_copy(getattr(source, name, None), getattr(llama, name)) for name in rotary):
            yield source, rotary[0], functools.partial(_rotate, getattr(source, rotary[0]))


def _fused_forward_of(module: nn.Module) -> Callable[..., Any] | None:
    own = type(module).forward
    if _is_copy(own, llama.LlamaRMSNorm.forward):
        return _rms_norm
    if _is_copy(own, llama.LlamaMLP.forward) and type(module.act_fn) in (nn.SiLU, SiLUActivation):
        return _gated_mlp
    if own is nn.Linear.forward:
        return _linear
    if type(module) is nn.Embedding and module.max_norm is None and not module.scale_grad_by_freq:
        return _embed
    return None


def _is_copy(function: Any, original: Any) -> bool:
    """transformers repeats Llama's code in many families, where a name would prove nothing."""

    def essence(one: Any) -> object:
        if isinstance(one, nn.Module):  # The `kernels` package makes one of a function.
            one = inspect.getclosurevars(type(one).forward).nonlocals.get("func", one)
        if (code := getattr(one, "__code__", None)) is None:
            return one
        constants = [constant for constant in code.co_consts if constant is not one.__doc__]
        inner = essence(getattr(one, "__wrapped__", None))
        return code.co_code, code.co_names, constants, one.__defaults__, inner

    return essence(function) == essence(original)


def _have_one_dtype(tensors: Sequence[torch.Tensor]) -> bool:
    return len({tensor.dtype for tensor in tensors}) == 1


def _linear(module: nn.Linear, input: torch.Tensor) -> Any:
    return ops.linear(input, module.weight, module.bias)


def _rms_norm(module: Any, hidden_states: torch.Tensor) -> Any:
    if module.weight.shape == hidden_states.shape[-1:] and _have_one_dtype(
        [hidden_states, module.weight]
    ):
        return ops.rms_norm(hidden_states, module.weight, module.variance_epsilon)
    return type(module).forward(module, hidden_states)


def _gated_mlp(module: Any, x: torch.Tensor) -> Any:
    gate, up = module.gate_proj(x), module.up_proj(x)
    is_fused = _have_one_dtype([gate, up])
    return module.down_proj(ops.swiglu(gate, up) if is_fused else module.act_fn(gate) * up)


def _embed(module: nn.Embedding, input: torch.Tensor) -> torch.Tensor:
    """A sparse gradient adds its few rows to a tied head's, without a table of zeros."""
    is_plain = type(input) is torch.Tensor and not isinstance(module.weight, DTensor)
    return F.embedding(input, module.weight, module.padding_idx, sparse=is_plain)


def _rotate(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 4 or not _have_one_dtype(args):
        return own(*args, **kwargs)
    query, key, cos, sin = args
    fits = query.dim() == key.dim() == 4 and query.shape[2:] == key.shape[2:] == cos.shape[1:]
    if not fits or cos.requires_grad:
        return own(*args)
    return ops.rotary_embedding(query, cos, sin), ops.rotary_embedding(key, cos, sin)
