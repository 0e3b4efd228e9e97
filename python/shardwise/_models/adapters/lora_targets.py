"""Which layers `model.lora.targets` means."""

import difflib
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel

from shardwise._modules.layers import Linear, blocks_of, linears_in
from shardwise._utils.text import listed
from shardwise.errors import InputError

FUSED = "gate_up_proj"
# What the matrices of a stack are called where each expert is a module, as in the model's files.
_NAMES_APART = {FUSED: [{"gate_proj", "up_proj"}, {"w1", "w3"}], "down_proj": [{"w2"}]}
# These run their mixers' `out_proj` from its bare weight, so peft refuses an adapter on it.
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


class Targets(NamedTuple):
    """As peft takes them."""

    modules: list[str]
    parameters: list[str]


def stacked_experts_in(model: nn.Module) -> list[str]:
    """The names of the weights that have a matrix for each expert."""
    return [
        f"{path}.{name}"
        for path, module in model.named_modules()
        if "Experts" in type(module).__name__
        for name, weight in module.named_parameters(recurse=False)
        if weight.dim() == 3 and min(weight.shape[1:]) > 1
    ]


def resolve(model: PreTrainedModel, names: list[str] | None) -> Targets:
    """By default every linear layer of the blocks, be it a module, a stack or a router."""
    stacks = stacked_experts_in(model)
    # peft's usual adapter does not fit these, so it adapts their weights instead.
    unusual = _routers_beside(model, stacks)
    unusual += [path for path, one in linears_in(model) if not _acts_as_linear(one)]
    if names is None:
        blocks = blocks_of(model).items()
        linears = [path for at, block in blocks for path, _ in linears_in(block, at)]
        if model.config.model_type in _MAMBAS:
            linears = [path for path in linears if not path.endswith(".out_proj")]
        weights = [f"{path}.weight" for path in unusual]
        return Targets([path for path in linears if path not in unusual], stacks + weights)

    layers = [path for path, _ in model.named_modules() if path not in unusual]
    modules = [name for name in names if _matches(name, layers)]
    parameters = [f"{path}.weight" for name in names for path in _matches(name, unusual)]
    used = {*modules, *(name for name in names if _matches(name, unusual))}
    for stack in stacks:
        owner, _, leaf = stack.rpartition(".")
        for parts in [{leaf}, *_NAMES_APART.get(leaf, ())]:
            naming = [{n for n in names if _matches(n, [f"{owner}.{part}"])} for part in parts]
            if all(naming):
                parameters.append(stack)
                used.update(*naming)
    for name in names:
        if name not in used:
            raise _unknown(name, model, unusual + stacks)
    return Targets(modules, list(dict.fromkeys(parameters)))


def _matches(name: str, paths: list[str]) -> list[str]:
    return [path for path in paths if f".{path}".endswith(f".{name}")]


def _acts_as_linear(linear: Linear) -> bool:
    """A subclass may return more than its product, as some routers do, or take groups of inputs."""
    layer = linear.base
    if not isinstance(layer, nn.Linear) or type(layer).forward is nn.Linear.forward:
        return True
    try:
        output = layer(layer.weight.new_zeros(3, linear.inputs))
    except Exception:
        return False
    return getattr(output, "shape", None) == (3, linear.outputs)


def _routers_beside(model: nn.Module, stacks: list[str]) -> list[str]:
    """Those that have a bare weight. The others are linear layers."""
    mixtures = dict.fromkeys(stack.rsplit(".", 2)[0] for stack in stacks)
    return [
        f"{path}.{name}"
        for path in mixtures
        for name, child in model.get_submodule(path).named_children()
        if name in ("gate", "router") and not isinstance(child, nn.Linear)
        if (weight := child._parameters.get("weight")) is not None and weight.dim() == 2
    ]


def _unknown(name: str, model: nn.Module, others: list[str]) -> InputError:
    for parts in _NAMES_APART[FUSED]:
        if name in parts and _matches(FUSED, others):
            return InputError(
                f"model.lora.targets has {name} alone, but this model's experts have "
                f"{' and '.join(sorted(parts))} in one weight; name both"
            )
    paths = [path for path, _ in linears_in(model)] + others
    paths += [path for path, module in model.named_modules() if isinstance(module, nn.Embedding)]
    # As many of a path's last parts as the user wrote.
    known = dict.fromkeys(".".join(path.split(".")[-name.count(".") - 1 :]) for path in paths)
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.5)
    return InputError(
        f"model.lora.targets has {name}, but this {type(model).__name__} has no such layer; "
        + (f"did you mean {nearest[0]}? " if nearest else "")
        + f"It has {listed(known)}"
    )
