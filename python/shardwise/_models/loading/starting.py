"""Makes a model the one that transformers and peft would load, or the one that a run began with.

Its ties and adapters depend on the stored weights, and are settled before it is sharded. Its values
are loaded afterwards.
"""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from shardwise._checkpoint import manifest_file
from shardwise._data.corpus import Corpus
from shardwise._models.adapters import lora, token_rows
from shardwise._models.files.adapter_names import TOKEN_ROWS, unwrapped_name
from shardwise._models.files.weight_files import StoredTensor
from shardwise._models.files.weights import StoredWeights
from shardwise._models.loading.source import Source, embeddings_of, resize_vocabulary
from shardwise._modules.missing import as_unsplit
from shardwise._train import output
from shardwise._train.problems import say
from shardwise._train.recipe import Recipe
from shardwise._utils.text import listed
from shardwise.errors import InputError


def settle_structure(
    model: PreTrainedModel, source: Source, recipe: Recipe, corpus: Corpus, reads_weights: bool
) -> None:
    """On the meta device. A dry run does not read the weights, since it would download them."""
    settings = recipe.model.lora
    if (manifest := _newest_manifest(recipe, model)) is not None:
        config = _settle_as_saved(model, source, manifest)
    else:
        config = _adapter_config(model, source, recipe)
        if reads_weights:
            weights = StoredWeights(model, source.open_weights())
            _untie(model, list(weights.broken_ties()))
            if config is not None:
                _add_untrained_rows(model, config, source, weights, corpus)
    if config is not None:
        lora.inject(model, config)
        lora.add_dropout(model, settings.dropout if settings else 0)


def load(model: PreTrainedModel, source: Source) -> None:
    """Gives the sharded model of a new run the values that are stored for it."""
    weights = StoredWeights(model, source.open_weights())
    values = {} if source.adapter is None else source.adapter.values_for(model)
    for key in model.state_dict():
        if key.endswith(TOKEN_ROWS) and key not in values:
            path = key.removesuffix(TOKEN_ROWS)
            with as_unsplit(model):
                layer: Any = model.get_submodule(f"{path}.token_adapter")
                table = _stored(f"{path}.weight", model, source, weights)
            assert table is not None
            values[key] = StoredTensor.of(token_rows.rows_of(table, layer.token_indices["default"]))
    weights.load(values)


def _adapter_config(model: PreTrainedModel, source: Source, recipe: Recipe) -> Any:
    if source.adapter is None:
        return None if recipe.model.lora is None else lora.config_for(model, recipe.model.lora)
    if recipe.model.lora is not None:
        raise InputError(
            f"'{recipe.model.name}' has adapters, which train on; leave model.lora out"
        )
    config = source.adapter.config()
    config.base_model_name_or_path = source.name
    return config


def _newest_manifest(recipe: Recipe, model: PreTrainedModel) -> manifest_file.Manifest | None:
    """None also for a checkpoint of another model, which resuming refuses."""
    if (reader := output.newest_manifest(recipe.output)) is None:
        return None
    is_alike = (reader.manifest["transformers"] or {}).get("class") == type(model).__name__
    return reader.manifest if is_alike else None


def _settle_as_saved(
    model: PreTrainedModel, source: Source, manifest: manifest_file.Manifest
) -> Any:
    """Whatever today's defaults are. Returns the config of its adapters, if it has any."""
    # In reverse, so that a layer's own weight counts and not the copy that peft adds after it.
    saved = {unwrapped_name(key): one for key, one in reversed((manifest["model"] or {}).items())}
    if source.adapter is not None and (table := saved.get(embeddings_of(model))):
        resize_vocabulary(model, manifest["tensors"][table["tensor"]]["shape"][0])
    ties = model.all_tied_weights_keys.items()
    _untie(model, [first for first, second in ties if saved.get(first) != saved.get(second)])
    return lora.config_in(manifest, model)


def _untie(model: PreTrainedModel, names: list[str]) -> None:
    for name in names:
        path, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(path), leaf, nn.Parameter(model.get_parameter(name).clone()))
        del model.all_tied_weights_keys[name]
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False


def _add_untrained_rows(
    model: PreTrainedModel, config: Any, source: Source, weights: StoredWeights, corpus: Corpus
) -> None:
    if (layer := model.get_output_embeddings()) is None:
        return
    path = token_rows.path_of(layer, model)
    head = _stored(f"{path}.weight", model, source, weights)
    if head is None or token_rows.is_trained(path, config):
        return
    used = token_rows.special_tokens_in(corpus, source.tokenizer)
    if tokens := token_rows.untrained_among(used, head):
        token_rows.train_rows(tokens, model, config, source.tokenizer)
        names = listed(source.tokenizer.convert_ids_to_tokens(tokens))
        say(f"note    the model has never learnt {names}, so LoRA trains those embeddings too")


def _stored(
    name: str, model: PreTrainedModel, source: Source, weights: StoredWeights
) -> StoredTensor | None:
    """The first values of a weight, which may be stored under the name of one tied to it."""
    ties = model.all_tied_weights_keys
    first = ties.get(name, name)
    names = [first, *(other for other in ties if ties[other] == first)]
    found = [source.adapter.replacement_for(one) for one in names] if source.adapter else []
    return next(filter(None, [*found, *map(weights.get, names)]), None)
