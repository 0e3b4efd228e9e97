"""Which of a model's parameters are Muon's, and which AdamW's."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, cast

import torch.distributed as dist
from torch import nn
from torch.nn.modules.conv import _ConvNd
from torch.optim import Optimizer

from shardwise._modules.missing import as_unsplit
from shardwise._optim.adamw import AdamW
from shardwise._optim.chained import Chained
from shardwise._optim.muon import Muon
from shardwise._utils.text import table

_HEAD = re.compile(r"(^|[._])(heads?|classifier|cls|score|pred|qa_outputs)$")
_EMBEDDING = re.compile(r"embed|token|^(wpe|wte|pos|pos_emb)$")
_HIDDEN = "hidden matrix"


@dataclass(frozen=True)
class _Member:
    name: str
    parameter: nn.Parameter
    owner: nn.Module
    role: str


def muon_with_adamw(
    model: nn.Module,
    lr: float = 1e-3,
    weight_decay: float = 0.1,
    *,
    adamw: Mapping[str, Any] | None = None,
    exclude: Collection[str] = (),
    split: Mapping[str, int | Sequence[int]] | None = None,
    verbose: bool = False,
    **muon: Any,
) -> Chained:
    """Muon for the hidden matrices, and AdamW for embeddings, the head, norms and biases.

    Frozen parameters are left out. Patterns are those of `fnmatch`, on parameter names.

    Args:
        lr: For both optimizers, as is `weight_decay`. So that one rate suits both, Muon's
            `adjust_lr_fn` defaults to "match_rms_adamw" here.
        adamw: Arguments for AdamW alone, which may include its own `lr`.
        exclude: Patterns of further parameters to give to AdamW.
        split: For patterns of fused weights, their parts; see `Muon`.
        verbose: Whether rank 0 prints which parameter goes where.
        muon: Further arguments for Muon.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"muon_with_adamw takes the model itself, got a {type(model).__name__}")
    with as_unsplit(model):  # So that all stages of a pipeline have the same groups.
        members = _members_of(model, [exclude] if isinstance(exclude, str) else exclude)
    present = set(model.parameters())
    hidden = [member for member in members if member.role == _HIDDEN]
    rest = [(member.name, member.parameter) for member in members if member.role != _HIDDEN]
    if not members:
        raise ValueError(f"this {type(model).__name__} has no parameter that requires a gradient")

    common: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay}
    muon.setdefault("adjust_lr_fn", "match_rms_adamw")
    # Both are made in any case, so that a wrong argument for either is noticed.
    groups = _muon_groups(hidden, split or {}) or [{"params": []}]
    both: list[Optimizer] = [
        Muon([_only(present, group) for group in groups], **common | muon),
        AdamW([_only(present, {"params": rest})], **common | dict(adamw or {})),
    ]
    if verbose and (not dist.is_initialized() or dist.get_rank() == 0):
        print(_describe(members))
    return Chained(itertools.compress(both, (hidden, rest)))


def _only(present: set[nn.Parameter], group: dict[str, Any]) -> dict[str, Any]:
    named = [pair for pair in group["params"] if pair[1] in present]
    return group | {"params": named, "param_names": [name for name, _ in named]}


def _members_of(model: nn.Module, exclude: Collection[str]) -> list[_Member]:
    head = {module for outermost in _heads_of(model) for module in outermost.modules()}
    _check_patterns(
        "exclude", exclude, [n for n, _ in model.named_parameters(remove_duplicate=False)]
    )
    members: dict[nn.Parameter, _Member] = {}
    for path, holder in model.named_modules(remove_duplicate=False):
        for name, parameter in holder.named_parameters(path, recurse=False):
            # A parametrization, such as a weight norm, holds the parameters of its layer.
            plain_name = re.sub(r"parametrizations\.(\w+)\.original\d*$", r"\1", name)
            owner = model.get_submodule(plain_name.rpartition(".")[0])
            role = "head" if owner in head else _role_of(plain_name, parameter, owner)
            if any(fnmatchcase(name, pattern) for pattern in exclude):
                role = "excluded"
            # A tied weight is hidden only if it is so in every place.
            known = members.get(parameter)
            if known is None or (known.role == _HIDDEN and role != _HIDDEN):
                members[parameter] = _Member(name, parameter, owner, role)
    return [member for member in members.values() if member.parameter.requires_grad]


def _role_of(path: str, parameter: nn.Parameter, owner: nn.Module) -> str:
    *layers, name = path.lower().split(".")
    if "bias" in name:
        return "bias"
    if re.search(r"Norm(\dd)?$", type(owner).__name__):
        return "norm"
    # A patch embedding is a convolution or a linear layer, and only its name tells.
    is_named_so = _EMBEDDING.search(name) or any("embed" in layer for layer in layers[-2:])
    if isinstance(owner, nn.Embedding | nn.EmbeddingBag) or is_named_so:
        return "embedding"
    is_matrix = sum(size > 1 for size in parameter.shape) >= 2
    return _HIDDEN if is_matrix and name != "a_log" else "elementwise"  # Mamba's decay rates.


def _heads_of(model: nn.Module) -> list[nn.Module]:
    within_blocks = {inner for block in _blocks_of(model) for inner in [*block.modules()][1:]}
    outer = {name: one for name, one in model.named_modules() if one not in within_blocks}
    askable = [one for one in outer.values() if hasattr(one, "get_output_embeddings")]
    heads = [cast(Any, one).get_output_embeddings() for one in askable]
    heads = [one for one in heads if one is not None]
    heads += [one for name, one in outer.items() if _HEAD.search(name)]
    if heads or model in askable:
        return heads
    layers = [one for one in model.modules() if any(p.ndim > 1 for p in one.parameters(False))]
    is_head = len(layers) > 1 and isinstance(layers[-1], nn.Linear | _ConvNd)
    return layers[-1:] if is_head and layers[-1] not in within_blocks else []


def _blocks_of(model: nn.Module) -> Iterator[nn.Module]:
    """The repeated layers. A Sequential within a Sequential only groups layers."""
    for stack in model.modules():
        if isinstance(stack, nn.ModuleList):
            yield from stack.children()
        elif isinstance(stack, nn.Sequential):
            kinds = [type(child) for child in stack if not isinstance(child, nn.Sequential)]
            yield from (child for child in stack if kinds.count(type(child)) > 1)


def _check_patterns(argument: str, patterns: Collection[str], names: list[str]) -> None:
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ValueError(
                f"{argument} has the pattern {pattern!r}, which matches none of the names, such "
                f"as {names[:3]}; '*' stands for any text"
            )


def _muon_groups(
    members: list[_Member], split: Mapping[str, int | Sequence[int]]
) -> list[dict[str, Any]]:
    _check_patterns("split", split, [member.name for member in members])
    groups: dict[str, dict[str, Any]] = {}
    for member in members:
        reading: dict[str, Any] = {}
        if isinstance(member.owner, _ConvNd):
            reading["flatten"] = True
        for pattern, parts in split.items():
            if fnmatchcase(member.name, pattern):
                # transformers' Conv1D, as in GPT-2, is a linear layer with its outputs in columns.
                reading |= {
                    "split": parts,
                    "split_dim": int(type(member.owner).__name__ == "Conv1D"),
                }
        group = groups.setdefault(repr(reading), reading | {"params": []})
        group["params"].append((member.name, member.parameter))
    return list(groups.values())


def _describe(members: list[_Member]) -> str:
    """A line for each kind of parameter, with the layers of a stack as one."""
    counts: dict[tuple[str, ...], int] = {}
    for member in sorted(members, key=lambda member: member.role != _HIDDEN):
        pattern = re.sub(r"(?<=\.)\d+(?=\.)", "*", member.name)
        optimizer = "Muon" if member.role == _HIDDEN else "AdamW"
        kind = (optimizer, pattern, str(tuple(member.parameter.shape)), member.role)
        counts[kind] = counts.get(kind, 0) + 1
    rows = [(one, name, f"{n} of {shape}", role) for (one, name, shape, role), n in counts.items()]
    return table(rows)
