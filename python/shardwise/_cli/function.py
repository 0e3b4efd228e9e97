"""The command as `sw.train`. Importing it needs neither torch nor the `train` extra."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shardwise._cli import installation
from shardwise._train.events import Event, Reply

Callback = Callable[[Event], object]


@dataclass(frozen=True)
class TrainResult:
    """What `train` returns.

    Attributes:
        metrics: The line of `metrics.jsonl` for each step, also those from before a resume.
        model_path: The folder for `from_pretrained`.
        adapter_path: The folder for `PeftModel.from_pretrained`, if the run has adapters.
    """

    metrics: list[dict[str, Any]] = field(repr=False)
    model_path: Path
    adapter_path: Path | None


def train(
    recipe: str | os.PathLike[str] | Mapping[str, Any],
    nproc: int | None = None,
    callbacks: Iterable[Callback] = (),
) -> TrainResult:
    """Does what `shardwise train` does, and returns once the model is exported.

    The ranks are new processes, so a script needs no `__main__` guard. Under torchrun each process
    that calls this is a rank itself, and only the first has its callbacks called.

    Args:
        recipe: A YAML file, or a dict with the same content.
        nproc: The ranks to start. By default there is one for each GPU, or else one.
        callbacks: Each is called in this process with every `Event`, while the run waits. If one
            raises, the run saves and ends, and this raises the same.

    Raises:
        InputError: For a mistake in the recipe, the model or the data.
        Error: If the run has failed, or a signal has stopped it.
    """
    if not isinstance(recipe, str | os.PathLike | Mapping):
        raise TypeError(f"recipe must be a path or a dict, got a {type(recipe).__name__}")
    if not isinstance(nproc, int | None) or isinstance(nproc, bool):
        raise TypeError(f"nproc must be a whole number, got {nproc!r}")
    listener = _Callbacks(callbacks)
    installation.check()
    from shardwise._cli import launch, launcher_process
    from shardwise._train import output
    from shardwise._train.recipe_file import load_recipe

    checked = load_recipe(recipe if isinstance(recipe, Mapping) else Path(recipe).expanduser())
    request = launch.Request(checked, nproc=nproc, listener=listener)
    try:
        if launch.is_under_torchrun():
            launch.run_in_this_process(request)
        else:
            launcher_process.run(request)
    except Exception:
        if listener.error is None:  # Otherwise this only says that the run has stopped for it.
            raise
    if listener.error is not None:
        raise listener.error
    adapter = checked.output / output.ADAPTER
    return TrainResult(
        list(output.metrics_in(checked.output)),
        checked.output / output.MODEL,
        adapter if adapter.exists() else None,
    )


class _Callbacks:
    """Calls each, and keeps what one raises until the run has saved."""

    def __init__(self, callbacks: Iterable[Callback]) -> None:
        if not isinstance(callbacks, Iterable):
            raise TypeError(f"callbacks must be a list, got a {type(callbacks).__name__}")
        self._callbacks = list(callbacks)
        self.error: Exception | None = None
        for callback in self._callbacks:
            if not callable(callback) or isinstance(callback, type):
                raise TypeError(
                    f"a callback must be a function that takes a shardwise.Event, got {callback!r}"
                )

    def __call__(self, event: Event) -> Reply:
        # Each gets a copy, since some loggers take keys out of what they are given.
        copies = [replace(event, metrics=dict(event.metrics)) for _ in self._callbacks]
        try:
            for callback, copy in zip(self._callbacks, copies, strict=True):
                callback(copy)
        except Exception as error:
            self.error = error
            return Reply.ABORT
        return Reply.FINISH if any(copy.should_stop for copy in copies) else Reply.GO_ON
