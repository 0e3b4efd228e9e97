import os
import re
import warnings
from typing import Any

from torch import nn

from shardwise._checkpoint.failures import checkpoint_step
from shardwise._compat import surplus_weights
from shardwise._utils.text import listed
from shardwise.errors import CheckpointError, InputError


def load_pretrained(name: str | os.PathLike[str], model: nn.Module) -> None:
    """Fills a model of transformers from a Hugging Face folder or hub name. Collective.

    The model may be split and sharded in any way, and each rank reads only its own part. Call
    `to_empty` first if it is on the meta device. Adapters are left as they are.
    """
    with checkpoint_step():
        from shardwise._models.files.repository import Repository
        from shardwise._models.files.weight_files import open_weights
        from shardwise._models.files.weights import StoredWeights

        if any(weight.is_meta for weight in model.parameters()):
            raise ValueError("the model is on the meta device; call to_empty(device=...) first")
        base: Any = getattr(model, "get_base_model", lambda: model)()  # Without peft's wrapper.
        try:
            files = open_weights(Repository.open(os.fspath(name)), base.config)
            weights = StoredWeights(base, files)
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
