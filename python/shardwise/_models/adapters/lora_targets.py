"""Which layers `model.lora.targets` means."""

import difflib
from collections.abc import Collection
from typing import NamedTuple

from shardwise._models.description import Description
from shardwise._models.families import GATE_UP, UNSTACKED
from shardwise._nn.paths import is_within
from shardwise._utils.text import listed
from shardwise.errors import InputError


class Targets(NamedTuple):
    """The `target_modules` and `target_parameters` of peft's `LoraConfig`."""

    modules: list[str]
    parameters: list[str]


def resolve(model: Description, names: list[str] | None, frozen: Collection[str] = ()) -> Targets:
    """Finds the layers that `names` mean, by default all linear layers, experts and routers.

    It leaves out the `frozen` ones, which are paths of modules or of stacked weights.
    """
    targets = _named(model, names)
    if not frozen:
        return targets
    weights = (f"{path}.weight" for path in frozen)
    left_out = {*frozen, *weights}

    def unfrozen(paths: list[str]) -> list[str]:
        return [path for path in paths if path not in left_out]

    for name in names or ():
        if (paths := _matches(name, list(model.classes))) and not unfrozen(paths):
            raise InputError(
                f"model.lora.targets has {name}, but model.freeze covers all such layers; take it "
                "out, or set model.freeze to []"
            )
    # A name stays short unless it also means a frozen layer.
    modules = []
    for name in targets.modules:
        paths = [name] if names is None else _matches(name, list(model.classes))
        modules += [name] if unfrozen(paths) == paths else unfrozen(paths)
    if not (modules or unfrozen(targets.parameters)):
        raise InputError("model.freeze leaves no layer for model.lora; take something out of it")
    return Targets(modules, unfrozen(targets.parameters))


def _named(model: Description, names: list[str] | None) -> Targets:
    stacks = [f"{path}.{name}" for path, one in model.experts.items() for name in one.stacks]
    # peft's usual adapter does not fit these, so it adapts their weights instead.
    unusual = list(dict.fromkeys(path for one in model.experts.values() for path in one.routers))
    unusual += [path for path, linear in model.linears.items() if not linear.has_usual_shapes]
    if names is None:
        vision = model.vision
        owners = [*model.blocks, *([*vision.encoders, *vision.projectors] if vision else ())]
        inner = (path for path in model.linears if any(is_within(path, one) for one in owners))
        called = (p for p in inner if p.rpartition(".")[2] not in model.family.bypassed_layers)
        weights = [f"{path}.weight" for path in unusual]
        return Targets([path for path in called if path not in unusual], stacks + weights)

    layers = [path for path in model.classes if path not in unusual]
    modules = [name for name in names if _matches(name, layers)]
    parameters = [f"{path}.weight" for name in names for path in _matches(name, unusual)]
    used = {*modules, *(name for name in names if _matches(name, unusual))}
    for stack in stacks:
        owner, _, leaf = stack.rpartition(".")
        for parts in [{leaf}, *UNSTACKED.get(leaf, ())]:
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


def _unknown(name: str, model: Description, others: list[str]) -> InputError:
    for parts in UNSTACKED[GATE_UP]:
        if name in parts and _matches(GATE_UP, others):
            return InputError(
                f"model.lora.targets has {name} alone, but this model's experts have "
                f"{' and '.join(sorted(parts))} in one weight; name both"
            )
    paths = [*model.linears, *others, *model.embeddings]
    # The suggestions have as many of a path's last parts as the user wrote.
    known = dict.fromkeys(".".join(path.split(".")[-name.count(".") - 1 :]) for path in paths)
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.5)
    return InputError(
        f"model.lora.targets has {name}, but this {model.name} has no such layer; "
        + (f"did you mean {nearest[0]}? " if nearest else "")
        + f"It has {listed(known)}"
    )
