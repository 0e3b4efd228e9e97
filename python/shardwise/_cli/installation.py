"""Whether this installation can train."""

import importlib.util

from shardwise.native import _loader

_TRAIN_EXTRA = (
    *("bs4", "huggingface_hub", "numpy", "PIL", "pydantic", "safetensors", "tensorboard", "tqdm"),
    *("transformers", "xopen", "yaml"),
)


def check() -> None:
    _loader.load()
    if missing := [name for name in _TRAIN_EXTRA if importlib.util.find_spec(name) is None]:
        raise ImportError(
            f"training needs {', '.join(missing)}; run `pip install 'shardwise[train]'`"
        )
