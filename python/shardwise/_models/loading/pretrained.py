"""Fills a user's model from a checkpoint, or from the files of a pretrained one."""

import os
import re
import warnings
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from shardwise._checkpoint import naming
from shardwise._checkpoint.background import finish_pending_save
from shardwise._checkpoint.failures import checkpoint_step
from shardwise._checkpoint.load import load_state
from shardwise._checkpoint.reader import Reader
from shardwise._compat import surplus_weights
from shardwise._utils.text import listed
from shardwise.errors import CheckpointError, InputError


def load(
    path: str | os.PathLike[str], model: nn.Module | None = None, optimizer: Optimizer | None = None
) -> Any:
    """Loads into `model` and `optimizer` on any layout, and returns what was saved as `extra`.

    Collective. Nothing is changed until all ranks have read and checked their parts. Frozen weights
    that the trainer has left out of the checkpoint are read from its base model.

    Raises:
        CheckpointError: On every rank, if the checkpoint is damaged or does not fit.
    """
    finish_pending_save()
    base = None
    with checkpoint_step():
        naming.check_arguments(model, optimizer)
        if model is not None and "base" in (reader := Reader(Path(path))).manifest:
            base = _base_of(reader, naming.unwrapped(model))
    extra = load_state(path, model, optimizer)
    if base is not None:
        with checkpoint_step():
            base.load_only(reader.manifest["base"]["weights"])
    return extra


def _base_of(reader: Reader, model: Any) -> Any:
    from shardwise._models.files.weights import StoredWeights
    from shardwise._models.loading.base import open_base, places_of

    if not hasattr(model, "config") or hasattr(model, "get_base_model"):
        raise CheckpointError(
            f"{reader.folder} is of a model of transformers with adapters injected into it, but "
            f"this is a {type(model).__name__}; of a PeftModel, pass get_base_model()"
        )
    base = reader.manifest["base"]
    places = [*places_of(base, reader.folder), *filter(None, [model.name_or_path])]
    try:
        return StoredWeights(model, open_base(base, reader.folder, places, model.config)[1])
    except InputError as error:
        raise CheckpointError(str(error)) from error


def load_pretrained(name: str | os.PathLike[str], model: nn.Module) -> None:
    """Fills a model of transformers from a Hugging Face folder or hub name. Collective.

    The model may be split and sharded in any way, and each rank reads only its own part. Call
    `to_empty` first if it is on the meta device. Adapters are left as they are.
    """
    load_weights(name, model, with_adapters=False)


def load_weights(name: str | os.PathLike[str], model: nn.Module, with_adapters: bool) -> None:
    """The files are `with_adapters` if they were saved after peft had injected those."""
    with checkpoint_step():
        from shardwise._models.files.repository import Repository
        from shardwise._models.files.weight_files import open_weights
        from shardwise._models.files.weights import StoredWeights

        if any(weight.is_meta for weight in model.parameters()):
            raise ValueError("the model is on the meta device; call to_empty(device=...) first")
        base: Any = getattr(model, "get_base_model", lambda: model)()  # Without peft's wrapper.
        try:
            files = open_weights(Repository.open(os.fspath(name)), base.config)
            weights = StoredWeights(base, files, with_adapters)
            for target, source in weights.broken_ties().items():
                raise CheckpointError(
                    f"{target} and {source} are tied here, but differ in {name}; build the model "
                    "with tie_word_embeddings=False"
                )
            weights.load()
        except InputError as error:
            raise CheckpointError(str(error)) from error
    expected = "|".join([r"rotary_emb\.inv_freq", *surplus_weights(base)])
    if unused := listed((key for key in weights.names.unused if not re.search(expected, key)), 3):
        warnings.warn(f"the model has no place for the stored weights {unused}", stacklevel=2)
