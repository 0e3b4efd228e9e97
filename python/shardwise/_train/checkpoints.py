"""A run's checkpoints: saving in the background, keeping the last few, and resuming."""

import contextlib
import secrets
import shutil
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from shardwise._checkpoint.background import PendingSave
from shardwise._checkpoint.contents import BASE
from shardwise._checkpoint.failures import checkpoint_step, explained, gather_results
from shardwise._checkpoint.folder import is_checkpoint_file
from shardwise._checkpoint.load import load_state
from shardwise._checkpoint.save import start_save
from shardwise._distributed.agreement import all_gather_values, on_every_rank
from shardwise._models.export import export
from shardwise._models.files.weights import StoredWeights
from shardwise._parallelize.fsdp import writes_weights
from shardwise._train import output, run_record
from shardwise._train.console import print_once
from shardwise._train.events import Announcer, Event
from shardwise._train.position import (
    Position,
    RandomState,
    as_tensors,
    generators_for,
    random_state,
    set_random_state,
)
from shardwise._train.preparation import Prepared
from shardwise._train.progress import Progress
from shardwise._train.recovery.attempt import DamagedStateError
from shardwise._train.report import StepMetrics
from shardwise._utils import disk
from shardwise.errors import DamageError, InputError

FROM_REPLICA = "from_replica"  # A checkpoint's `extra` has this key if a rescue has made it.


class Checkpoints:
    """Saves and resumes a run's checkpoints. The methods that do so are collective."""

    def __init__(
        self,
        prepared: Prepared,
        optimizer: torch.optim.Optimizer,
        device: torch.device,
        announcer: Announcer,
        check_saved: Callable[[], None],
    ) -> None:
        self._announcer = announcer
        self._inputs = inputs = prepared.inputs
        self._recipe = inputs.recipe
        self._folder = inputs.recipe.output / output.CHECKPOINTS
        self._model = inputs.model
        if inputs.base is not None:
            vars(self._model)[BASE] = inputs.base
        # Elsewhere a forward that writes to a weight is an error.
        self._writes_weights = not self._recipe.parallel.pooled or writes_weights(
            self._model, inputs.description
        )
        self._check_saved = check_saved
        self._optimizer = optimizer
        self._device = device
        self._identity, self._tokenizer = prepared.identity, prepared.tokenizer_files
        self._saved_step = 0
        self._pending: tuple[PendingSave, Event] | None = None
        self._eval_data_since = 0

    def resume(self) -> Position | None:
        """Loads the newest checkpoint that is whole. Returns None if the run has none."""
        steps = gather_results(lambda: list(output.checkpoints_in(self._folder)))[0]
        damages: dict[Path, str] = {}
        for step in reversed(steps):
            path = output.checkpoint_of(self._recipe.output, step)
            try:
                position = self._load(path)
            except DamageError as error:
                damages[path] = str(error)
                continue
            with checkpoint_step():
                self._set_aside(damages)
            print_once(f"resume  from step {step}, {path}")
            self._saved_step = step
            _, position.lowest_loss = self.best() or (None, position.lowest_loss)
            return position
        if damages:
            lead = "no checkpoint is whole; to start over, choose another folder with --output=...:"
            raise InputError("\n  ".join([lead, *damages.values()]))
        return None

    def go_on_from(self, position: Position) -> None:
        """Takes the place of `resume` if earlier ranks have left the state in memory."""
        self._eval_data_since = position.progress.eval_data_since
        self._saved_step = gather_results(lambda: output.newest_step(self._recipe.output))[0]
        if position.is_save_due and self._saved_step == position.progress.step:
            # They may not have lived to say so.
            self._announcer.announce(Event("save", self._saved_step, path=self.path_for(position)))
        self.prune()

    def save(self, position: Position) -> None:
        """Starts a save, unless the step has one. The next update must wait for it."""
        step = position.progress.step
        if step <= self._saved_step:
            return
        self.wait()
        random = all_gather_values(random_state(self._device))
        extra = self.extra_for(position, random, is_first=dist.get_rank() == 0)
        path = self.path_for(position)
        event = Event("save", step, path=path)
        state = self._model, self._optimizer, extra
        self._pending = start_save(path, *state, may_borrow=True, check=self._check_saved), event
        self._saved_step = step
        if self._writes_weights:
            self.wait()

    def path_for(self, position: Position) -> Path:
        return output.checkpoint_of(self._recipe.output, position.progress.step)

    def extra_for(
        self, position: Position, random: list[RandomState], is_first: bool
    ) -> dict[str, Any]:
        """`random` has the state of each rank. Only what the first to save has is kept."""
        unreported = {"unreported": asdict(position.unreported)} if position.unreported else {}
        return unreported | {
            "progress": asdict(position.progress),
            run_record.KEY: self._identity,
            "random": list(map(as_tensors, random)),
            export.TOKENIZER: self._tokenizer if is_first else {},
        }

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            under_way, event = pending
            try:
                under_way.wait()
            except DamageError as error:
                raise DamagedStateError(str(error)) from error
            self._announcer.announce(event)
            self.prune()

    def close(self) -> None:
        """Waits for the last save. Its error is dropped, as it could hide what ended the run."""
        with contextlib.suppress(RuntimeError):
            self.wait()

    def best(self) -> tuple[int, float] | None:
        """Returns the step and the evaluation loss of the checkpoint for which that is lowest."""
        return all_gather_values(self._best() if dist.get_rank() == 0 else None)[0]

    def prune(self) -> None:
        """Keeps the newest, the one with the lowest `eval_loss`, and any with a user's files."""
        if dist.get_rank() > 0:
            return
        paths = output.checkpoints_in(self._folder)
        best, _ = self._best() or (None, None)
        for step, path in list(paths.items())[: -self._recipe.checkpoint.keep]:
            with contextlib.suppress(OSError):
                if step != best and all(map(is_checkpoint_file, path.iterdir())):
                    path.rename(disk.staging_path(path))  # Half a checkpoint must not look damaged.
        for staging in self._folder.glob(disk.staging_path(Path("step-*")).name):
            shutil.rmtree(staging, ignore_errors=True)

    def _best(self) -> tuple[int, float] | None:
        saved = output.checkpoints_in(self._folder)
        losses = output.eval_losses_in(self._recipe.output, self._eval_data_since).items()
        return min(
            (pair for pair in losses if pair[0] in saved),
            key=lambda pair: (pair[1], -pair[0]),
            default=None,
        )

    def _load(self, path: Path) -> Position:
        extra = load_state(path, None, None)
        if not isinstance(extra, dict) or "progress" not in extra:
            raise InputError(f"{path} was not saved by the trainer; move it out of {self._folder}")
        progress = Progress(**extra["progress"])
        changes = run_record.changes(extra, self._identity, self._inputs, path, progress)
        if run_record.has_other_eval_data(extra[run_record.KEY], self._identity):
            progress.baseline, progress.eval_data_since = None, progress.step
        self._eval_data_since = progress.eval_data_since

        print_once(f"loading {path}")
        settings = [dict(group) for group in self._optimizer.param_groups]
        load_state(path, self._model, self._optimizer)
        if self._inputs.base is not None:
            with on_every_rank(InputError):
                stored = StoredWeights(self._model, self._inputs.source.open_weights())
                stored.load_only(self._inputs.base["weights"])
        for group, from_recipe in zip(self._optimizer.param_groups, settings, strict=True):
            group.update(from_recipe)

        states, rank = extra["random"], dist.get_rank()
        kinds = len(generators_for(self._device))
        if len(states) == dist.get_world_size() and len(states[rank]) == kinds:
            set_random_state(self._device, states[rank])
        else:
            torch.manual_seed(hash((self._recipe.train.seed, rank, progress.step)))
        for change in changes:
            print_once(f"note    {change}")
        unreported = StepMetrics(**extra["unreported"]) if "unreported" in extra else None
        return Position(progress, "replica" if FROM_REPLICA in extra else "checkpoint", unreported)

    def _set_aside(self, damages: dict[Path, str]) -> None:
        for path, damage in damages.items() if dist.get_rank() == 0 else ():
            aside = self._recipe.output / f"damaged-{path.name}-{secrets.token_hex(2)}"
            with explained(f"move {path} out of the way"):
                path.rename(aside)
            print_once(
                f"WARNING {damage}; falling back to an older checkpoint. It is now {aside}", True
            )
