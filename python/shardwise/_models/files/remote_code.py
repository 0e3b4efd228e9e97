"""Models whose code comes with their files. It runs only if the user trusts it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock
from transformers.utils.hub import HF_MODULES_CACHE

from shardwise._utils.input_errors import explained
from shardwise.errors import InputError

RECIPE_KEY = "set model.trust_remote_code to true"
OPTION = "pass --trust-remote-code"


@contextlib.contextmanager
def loading(problem: str, name: object, is_trusted: bool, fix: str = RECIPE_KEY) -> Iterator[None]:
    """Like `explained`, around a call of transformers that may need the code of `name`."""
    with explained(problem), contextlib.ExitStack() as lock:
        if is_trusted:
            # transformers copies the code to its cache, where another rank could import half of it.
            Path(HF_MODULES_CACHE).mkdir(parents=True, exist_ok=True)
            lock.enter_context(FileLock(Path(HF_MODULES_CACHE, ".shardwise.lock")))
        try:
            yield
        except ValueError as error:
            if is_trusted or "trust_remote_code" not in str(error):
                raise
            raise refusal(name, fix) from error


def model_class_in(config: object) -> str:
    """Names the causal model in the code that comes with `config`, if there is one."""
    return str((getattr(config, "auto_map", None) or {}).get("AutoModelForCausalLM", ""))


def refusal(name: object, fix: str = RECIPE_KEY) -> InputError:
    return InputError(
        f"'{name}' comes with code of its own, which would run on this machine; read its .py "
        f"files, and if you trust them, {fix}"
    )
