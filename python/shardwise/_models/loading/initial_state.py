"""Makes a model the one that transformers and peft would load, or the one that a run began with.

Its ties and adapters depend on the stored weights, and are settled before it is sharded. Its values
are loaded afterwards.
"""

from collections.abc import Callable, Collection
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from shardwise._checkpoint.manifest_file import Manifest
from shardwise._distributed.agreement import rank
from shardwise._models.adapters import lora, token_rows
from shardwise._models.adapters.settings import Lora
from shardwise._models.files.adapter_names import TOKEN_ROWS, unwrapped_name
from shardwise._models.files.stored_tensor import StoredTensor
from shardwise._models.files.weights import StoredWeights
from shardwise._models.freezing import freeze
from shardwise._models.loading import random_weights
from shardwise._models.loading.source import Source, embeddings_of, resize_vocabulary
from shardwise._models.structure import describe
from shardwise._nn.missing import as_unsplit
from shardwise._utils.progress_bar import ProgressBar
from shardwise.errors import InputError


def prepare_structure(
    model: PreTrainedModel,
    source: Source,
    settings: Lora | None,
    frozen: Collection[str],
    resumed: Manifest | None,
    special_tokens: Callable[[], list[int]] | None,
) -> list[int]:
    """Unties and freezes weights and adds adapters, while the model is on the meta device.

    Returns the tokens whose embeddings the adapters must train too.

    Args:
        resumed: The newest checkpoint's manifest. One of another model is refused later.
        special_tokens: Lists the data's special tokens. A dry run has none, and reads no weight.
    """
    untrained = []
    if resumed is not None and (resumed["transformers"] or {}).get("class") == type(model).__name__:
        config = _prepare_as_saved(model, source, resumed)
    else:
        config = _adapter_config(model, source, settings, frozen)
        if special_tokens is not None and not source.is_random:
            weights = StoredWeights(model, source.open_weights())
            _untie(model, list(weights.broken_ties()))
            if config is not None:
                untrained = _add_untrained_rows(
                    model, config, source, weights, frozen, special_tokens
                )
    if config is not None:
        if source.repository is not None and source.repository.is_pinned:
            config.revision = source.repository.commit
        lora.inject(model, config)
        lora.add_dropout(model, settings.dropout if settings else 0)
    freeze(model, frozen)
    return untrained


def load(model: PreTrainedModel, source: Source, seed: int) -> None:
    """Gives the sharded model of a new run the values that are stored for it, or drawn."""
    weights = StoredWeights(model, source.open_weights())
    values = {} if source.adapter is None else source.adapter.values_for(model)
    if source.is_random:
        values = random_weights.of(source, seed)
    for key in model.state_dict():
        if key.endswith(TOKEN_ROWS) and key not in values:
            path = key.removesuffix(TOKEN_ROWS)
            with as_unsplit(model):
                layer: Any = model.get_submodule(f"{path}.token_adapter")
                table = _stored(f"{path}.weight", model, source, weights)
            assert table is not None
            values[key] = StoredTensor.of(token_rows.rows_of(table, layer.token_indices["default"]))
    title = "drawing the weights" if source.is_random else "loading the weights"
    total = sum(tensor.numel() for tensor in set(model.state_dict(keep_vars=True).values()))
    with ProgressBar(desc=title, total=total, unit="", unit_scale=True, disable=rank() > 0) as bar:
        weights.load(values, bar.update)


def _adapter_config(
    model: PreTrainedModel, source: Source, settings: Lora | None, frozen: Collection[str]
) -> Any:
    if source.adapter is None:
        return None if settings is None else lora.config_for(model, settings, frozen)
    if settings is not None:
        name = source.adapter.repository.name
        raise InputError(f"'{name}' has adapters, which train on; leave model.lora out")
    config = source.adapter.config()
    config.base_model_name_or_path = source.name
    return config


def _prepare_as_saved(model: PreTrainedModel, source: Source, manifest: Manifest) -> Any:
    """Gives the model a checkpoint's vocabulary and ties, and returns its adapters' config."""
    # In reverse, so that a layer's own weight counts and not the copy that peft adds after it.
    entries = (manifest["base"]["weights"] if "base" in manifest else {}) | (
        manifest["model"] or {}
    )
    saved: dict[str, Any] = {unwrapped_name(key): one for key, one in reversed(entries.items())}
    if source.adapter is not None and isinstance(table := saved.get(embeddings_of(model)), dict):
        resize_vocabulary(model, manifest["tensors"][table["tensor"]]["shape"][0])
    ties = model.all_tied_weights_keys.items()
    _untie(model, [first for first, second in ties if saved.get(first) != saved.get(second)])
    if (config := lora.config_in(manifest, model)) is not None:
        config.base_model_name_or_path = source.name  # It may have moved.
    return config


def _untie(model: PreTrainedModel, names: list[str]) -> None:
    for name in names:
        path, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(path), leaf, nn.Parameter(model.get_parameter(name).clone()))
        del model.all_tied_weights_keys[name]
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False


def _add_untrained_rows(
    model: PreTrainedModel,
    config: Any,
    source: Source,
    weights: StoredWeights,
    frozen: Collection[str],
    special_tokens: Callable[[], list[int]],
) -> list[int]:
    found = describe(model)
    if f"{found.head}.weight" in frozen:
        return []
    head = found.head and _stored(f"{found.head}.weight", model, source, weights)
    if not (head and found.head) or token_rows.is_trained(found.head, config):
        return []
    if tokens := token_rows.untrained_among(special_tokens(), head):
        token_rows.train_rows(tokens, found, config, source.tokenizer)
    return tokens


def _stored(
    name: str, model: PreTrainedModel, source: Source, weights: StoredWeights
) -> StoredTensor | None:
    """Finds the initial values of a weight, which may be stored under a name that is tied to it."""
    ties = model.all_tied_weights_keys
    first = ties.get(name, name)
    names = [first, *(other for other in ties if ties[other] == first)]
    found = [source.adapter.replacement_for(one) for one in names] if source.adapter else []
    return next(filter(None, [*found, *map(weights.get, names)]), None)
