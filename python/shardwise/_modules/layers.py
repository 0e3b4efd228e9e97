"""What a model is made of, as far as its modules show it. No model is known by name."""

import sys
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from torch import nn


class Linear(NamedTuple):
    """An `nn.Linear` or a `Conv1D` of transformers, maybe within a LoRA layer of peft."""

    base: nn.Module
    out_dim: int  # The dimension of the weight that has the output features.

    @classmethod
    def of(cls, module: nn.Module) -> "Linear | None":
        base = base_of(module)
        if isinstance(base, nn.Linear):
            return cls(base, 0)
        return cls(base, 1) if type(base).__name__ == "Conv1D" and hasattr(base, "nf") else None

    @property
    def inputs(self) -> int:
        return self.base.get_parameter("weight").shape[1 - self.out_dim]

    @property
    def outputs(self) -> int:
        return self.base.get_parameter("weight").shape[self.out_dim]


def base_of(module: nn.Module) -> nn.Module:
    """The layer that an adapter wraps, or else `module`."""
    while isinstance(inner := getattr(module, "base_layer", None), nn.Module):
        module = inner
    return module


def linears_in(module: nn.Module, path: str = "") -> Iterator[tuple[str, Linear]]:
    """In the order of their definition, without the insides of adapters."""
    if linear := Linear.of(module):
        yield path, linear
        return
    for name, child in module.named_children():
        yield from linears_in(child, joined(path, name))


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def blocks_of(model: nn.Module) -> dict[str, nn.Module]:
    """The repeated layers by path: those in a list whose class the model declares, if it does."""

    def search(
        module: nn.Module, path: str, declared: Collection[str]
    ) -> Iterator[tuple[str, nn.Module]]:
        for name, child in module.named_children():
            is_declared = not declared or type(child).__name__ in declared
            is_callable = type(child).forward is not nn.Module.forward
            if isinstance(module, nn.ModuleList) and is_declared and is_callable:
                yield joined(path, name), child
            else:
                yield from search(child, joined(path, name), declared)

    classes = getattr(model, "_no_split_modules", None) or ()
    return dict(search(model, "", classes)) or dict(search(model, "", ()))


def pretrained_models_in(model: nn.Module) -> dict[str, Any]:
    """The models of transformers within `model` by path, outermost first."""
    modeling = sys.modules.get("transformers.modeling_utils")
    kind = modeling.PreTrainedModel if modeling else ()
    return {path: module for path, module in model.named_modules() if isinstance(module, kind)}


def backbone_of(model: nn.Module) -> nn.Module:
    """The innermost model of transformers that has all blocks, or else `model`.

    Its hooks run on every forward, whereas wrappers may call an outer model's `forward` directly.
    """
    blocks = blocks_of(model)
    holders = [
        module
        for path, module in pretrained_models_in(model).items()
        if blocks and all(not path or block.startswith(f"{path}.") for block in blocks)
    ]
    return holders[-1] if holders else model
