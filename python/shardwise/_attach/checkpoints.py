"""Saving and loading. The files are the Trainer's own, and fit any number of ranks."""

import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from shardwise._attach.optimizer import load_whole
from shardwise._compat import CheckpointAwareTrainer, saves_only_adapters
from shardwise._distributed.agreement import all_gather_values, on_every_rank
from shardwise._models.files.adapter_names import PEFT_PREFIX
from shardwise._models.loading.pretrained import load_weights
from shardwise._nn.changes import Patch
from shardwise._nn.saving import PROMPT_ENCODER, state_to_save, write_model, write_whole

_TRAINED_WEIGHTS_NAME = "trained_weights.pt"


class ShardedCheckpoints(CheckpointAwareTrainer):
    args: Any
    model: Any
    optimizer: Any
    lr_scheduler: Any
    state: Any

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        start = all_gather_values(_resumable(resume_from_checkpoint, self.args.output_dir))[0]
        return super().train(start, *args, **kwargs)  # type: ignore[misc]

    def _around_checkpoint(self, save: Callable[[], None]) -> None:
        # The state is written last, and marks a checkpoint as whole. An earlier run's must go.
        folder = Path(self.args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
        if self.args.should_save:
            (folder / TRAINER_STATE_NAME).unlink(missing_ok=True)
        if hasattr(self.model, PROMPT_ENCODER):
            _save_trained_weights(self.model, folder, self.args.should_save)
        save()
        all_gather_values(None, stage="the end of a checkpoint")

    def _around_saving_model(self, save: Callable[[Any], None], folder: str, state: Any) -> None:
        state = state_to_save(self.model) if state is None else state
        write_model(self.model, state, Path(folder), save, self.args.should_save)

    def _around_saving_optimizer(self, save: Callable[[], None], folder: str) -> None:
        def save_as(whole: dict[str, Any]) -> None:
            with Patch() as patch:
                patch.set(self.optimizer, "state_dict", lambda: whole)
                save()

        write_whole(self.optimizer.state_dict(), Path(folder), save_as, self.args.should_save)

    def _around_saving_random_state(self, save: Callable[[], None]) -> None:
        with on_every_rank(OSError):  # All ranks have then written theirs before the state is.
            save()

    def _around_loading_model(self, load: Callable[[], None], folder: str) -> None:
        model, trained = self.model, Path(folder, _TRAINED_WEIGHTS_NAME)
        if isinstance(model, PreTrainedModel) and not saves_only_adapters(model):
            # The Trainer would miss weights that are stored under other names, as experts are.
            load_weights(folder, model, with_adapters=True)
            return
        with on_every_rank(Exception):
            if isinstance(model, PreTrainedModel):
                _load_added_adapter(model, folder)
            elif hasattr(model, PROMPT_ENCODER) and trained.exists():
                model.load_state_dict(torch.load(trained, map_location="cpu"), strict=False)
            else:
                load()

    def _load_optimizer(self, folder: str) -> None:
        """The Trainer would read the whole state into each rank's memory."""
        path = Path(folder, OPTIMIZER_NAME)
        with on_every_rank(Exception):
            if path.exists():  # With `save_only_model` there is none.
                load_whole(self.optimizer, torch.load(path, map_location="cpu", mmap=True))
                self.lr_scheduler.load_state_dict(torch.load(path.with_name(SCHEDULER_NAME)))


def _save_trained_weights(model: Any, folder: Path, is_writer: bool) -> None:
    """peft saves only the output of a prompt encoder, from which training cannot go on."""

    def write(whole: dict[str, Any]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(whole, folder / _TRAINED_WEIGHTS_NAME)

    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    write_whole(trained, folder, write, is_writer)


def _load_added_adapter(model: Any, folder: str) -> None:
    """The Trainer saves an adapter from transformers' `add_adapter`, but cannot load it."""
    from peft import load_peft_weights, set_peft_model_state_dict

    stored = load_peft_weights(folder, device="cpu")
    state = {key.removeprefix(PEFT_PREFIX): tensor for key, tensor in stored.items()}
    set_peft_model_state_dict(model, state, *model.active_adapters())


def _resumable(wanted: Any, output: str) -> Any:
    """The checkpoint to resume from. If a kill has cut the newest short, it is the one before."""
    newest = get_last_checkpoint(output) if wanted and Path(output).is_dir() else None
    if newest is None or _is_whole(Path(newest)):
        return wanted
    if wanted is not True and Path(wanted).resolve() != Path(newest).resolve():
        return wanted
    whole = filter(_is_whole, Path(output).glob(f"{PREFIX_CHECKPOINT_DIR}-*[0-9]"))
    start = max(whole, key=lambda path: int(path.name.rpartition("-")[2]), default=None)
    warnings.warn(
        f"the run was ended while it saved {newest}, so it resumes from {start or 'the beginning'}",
        stacklevel=3,
    )
    return start and str(start)


def _is_whole(checkpoint: Path) -> bool:
    try:
        return bool(json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes()))
    except (FileNotFoundError, ValueError):
        return False
