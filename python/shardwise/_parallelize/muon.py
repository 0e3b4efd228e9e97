"""Which of a model's parameters are Muon's, and which AdamW's."""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.optim import Optimizer

from shardwise._compat import Convolution
from shardwise._distributed.agreement import rank
from shardwise._models.families import ELEMENTWISE_MATRICES, EMBEDDING
from shardwise._models.structure import describe
from shardwise._nn.layers import LinearShape, base_of
from shardwise._nn.missing import as_unsplit
from shardwise._nn.paths import generalised
from shardwise._optim.adamw import AdamW
from shardwise._optim.chained import Chained
from shardwise._optim.muon import Muon
from shardwise._parallelize.weight_decay import decay_groups, only
from shardwise._utils.text import table

_HIDDEN = "hidden matrix"


@dataclass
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
    matrices: Collection[str] | None = None,
    no_decay: Collection[str] = (),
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
        matrices: The names of Muon's parameters, if they are not to be found from the model.
        no_decay: The names of those of AdamW's parameters that get no weight decay.
        verbose: Whether rank 0 prints which parameter goes where.
        muon: Further arguments for Muon.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"muon_with_adamw takes the model itself, got a {type(model).__name__}")
    with as_unsplit(model):  # All stages of a pipeline must come to the same groups.
        members = _members_of(model, [exclude] if isinstance(exclude, str) else exclude)
    for member in members if matrices is not None else ():
        if (member.name in (matrices or ())) != (member.role == _HIDDEN):
            member.role = "excluded" if member.role == _HIDDEN else _HIDDEN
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
        Muon([only(present, group) for group in groups], **common | muon),
        AdamW(decay_groups(rest, no_decay, present), **common | dict(adamw or {})),
    ]
    if verbose and rank() == 0:
        print(_summary(members))
    return Chained(itertools.compress(both, (hidden, rest)))


def _members_of(model: nn.Module, exclude: Collection[str]) -> list[_Member]:
    found = describe(model)
    roles = {base_of(model.get_submodule(path)): "embedding" for path in found.embeddings}
    roles |= {base_of(model.get_submodule(path)): "norm" for path in found.norms}
    roles |= {one: "head" for path in found.heads for one in model.get_submodule(path).modules()}
    _check_patterns(
        "exclude", exclude, [n for n, _ in model.named_parameters(remove_duplicate=False)]
    )
    members: dict[nn.Parameter, _Member] = {}
    for path, holder in model.named_modules(remove_duplicate=False):
        for name, parameter in holder.named_parameters(path, recurse=False):
            # A parametrization, such as a weight norm, holds the parameters of its layer.
            plain_name = re.sub(r"parametrizations\.(\w+)\.original\d*$", r"\1", name)
            owner = model.get_submodule(plain_name.rpartition(".")[0])
            role = _role_of(plain_name, parameter, roles.get(owner))
            if any(fnmatchcase(name, pattern) for pattern in exclude):
                role = "excluded"
            # A tied weight is hidden only if it is so in every place.
            known = members.get(parameter)
            if known is None or (known.role == _HIDDEN and role != _HIDDEN):
                members[parameter] = _Member(name, parameter, owner, role)
    return [member for member in members.values() if member.parameter.requires_grad]


def _role_of(path: str, parameter: nn.Parameter, of_owner: str | None) -> str:
    *layers, name = path.lower().split(".")
    if "bias" in name and of_owner != "head":
        return "bias"
    if of_owner is not None:
        return of_owner
    # A patch embedding is a convolution or a linear layer, and only its name tells.
    if EMBEDDING.search(name) or any("embed" in layer for layer in layers[-2:]):
        return "embedding"
    is_matrix = sum(size > 1 for size in parameter.shape) >= 2
    return _HIDDEN if is_matrix and name not in ELEMENTWISE_MATRICES else "elementwise"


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
        settings: dict[str, Any] = {}
        if isinstance(member.owner, Convolution):
            settings["flatten"] = True
        for pattern, parts in split.items():
            if fnmatchcase(member.name, pattern):
                shape = LinearShape.of(member.owner)
                settings |= {"split": parts, "split_dim": shape.out_dim if shape else 0}
        group = groups.setdefault(repr(settings), settings | {"params": []})
        group["params"].append((member.name, member.parameter))
    return list(groups.values())


def _summary(members: list[_Member]) -> str:
    """A line for each kind of parameter, with the layers of a stack as one."""
    counts: dict[tuple[str, ...], int] = {}
    for member in sorted(members, key=lambda member: member.role != _HIDDEN):
        pattern = generalised(member.name)
        optimizer = "Muon" if member.role == _HIDDEN else "AdamW"
        kind = (optimizer, pattern, str(tuple(member.parameter.shape)), member.role)
        counts[kind] = counts.get(kind, 0) + 1
    rows = [(one, name, f"{n} of {shape}", role) for (one, name, shape, role), n in counts.items()]
    return table(rows)
