"""Which weights a recipe's `model.freeze` means."""

import difflib
from collections.abc import Collection
from fnmatch import fnmatchcase

from torch import nn

from shardwise._models.description import Description
from shardwise._models.files.adapter_names import unwrapped_name
from shardwise._nn.paths import generalised, is_within
from shardwise._utils.text import listed
from shardwise.errors import InputError

_PARTS = ("vision", "projector", "language")


def frozen_by(
    patterns: list[str], model: nn.Module, found: Description, takes_pictures: bool
) -> set[str]:
    """Returns the names of the weights, of a model that has no adapters yet.

    A pattern is a part of the model, or the end of the path of a module or weight, with globs.
    A family that `takes_pictures` may have been built without those parts, for text alone.
    """
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    frozen = set()
    for pattern in patterns:
        if pattern in _PARTS:
            matches = [name for name in names if _part_of(name, found) == pattern]
        else:
            matches = [name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")]
        if not (matches or (takes_pictures and pattern in _PARTS)):
            raise _unknown(pattern, names, found)
        frozen.update(matches)
    return frozen


def modules_among(frozen: Collection[str]) -> set[str]:
    """The layers whose matrices are frozen. They get no adapters."""
    return {name.removesuffix(".weight") for name in frozen}


def freeze(model: nn.Module, frozen: Collection[str]) -> None:
    """Also freezes the adapters that a frozen layer has come with."""
    layers = modules_among(frozen)
    for name, weight in model.named_parameters(remove_duplicate=False):
        if unwrapped_name(name) in frozen or name.partition(".lora_")[0] in layers:
            weight.requires_grad_(False)


def check_something_learns(model: nn.Module, found: Description, has_pictures: bool) -> None:
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    if not trained:
        raise InputError("model.freeze leaves no weight to train; take something out of it")
    language = found.vision.language if found.vision and not has_pictures else [""]
    if not any(is_within(name, part) for name in trained for part in language):
        raise InputError(
            "only weights for pictures are left to train, but the data has none; take `language` "
            "out of model.freeze, or give the records `images`"
        )


def _part_of(name: str, found: Description) -> str:
    return found.vision.part_of(name) if found.vision else "language"


def _unknown(pattern: str, names: list[str], found: Description) -> InputError:
    parts = list(dict.fromkeys(_part_of(name, found) for name in names))
    steps = (step for name in names for step in generalised(name).split("."))
    known = [step for step in dict.fromkeys([*parts, *steps]) if step != "*"]
    nearest = difflib.get_close_matches(pattern, known, n=1, cutoff=0.7)
    return InputError(
        f"model.freeze has {pattern}, but this {found.name} has no such part; "
        + (f"did you mean {nearest[0]}? " if nearest else "")
        + f"It has {listed(known, 20)}"
    )
