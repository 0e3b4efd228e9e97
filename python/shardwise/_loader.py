"""Loads the compiled core, after checking that it was built for the running torch."""

import importlib

from shardwise.errors import NativeUnavailableError

_REBUILD = "run `make build`, or `pip install --no-build-isolation .` in the source folder"


def _release(version: str) -> str:
    return version.partition("+")[0]


def load() -> None:
    """Imports `shardwise._C`, or raises `NativeUnavailableError`."""
    try:
        import torch
    except Exception as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == "torch"
        raise NativeUnavailableError(
            f"shardwise needs torch, which cannot be imported ({error}); run `pip install torch`",
            "torch_missing" if missing else "torch_import_failed",
        ) from error

    try:
        built_for: str = importlib.import_module("shardwise._build").TORCH_VERSION
    except ImportError as error:
        raise NativeUnavailableError(
            f"shardwise's compiled core has not been built; {_REBUILD}", "payload_missing"
        ) from error
    if _release(built_for) != _release(torch.__version__):
        raise NativeUnavailableError(
            f"shardwise was built for torch {built_for}, but torch {torch.__version__} is "
            f"running; {_REBUILD}",
            "abi_mismatch",
        )

    try:
        importlib.import_module("shardwise._C")
    except ImportError as error:
        raise NativeUnavailableError(
            f"shardwise's compiled core failed to load ({error}); {_REBUILD}", "load_failed"
        ) from error
