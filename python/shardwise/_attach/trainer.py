"""What a trainer does differently in its steps of training and evaluation."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from shardwise import _C
from shardwise._attach import batches, models, optimizer
from shardwise._attach.accelerator import AttachedAccelerator
from shardwise._attach.batches import WHOLE_ROUND, Round
from shardwise._attach.checkpoints import ShardedCheckpoints
from shardwise._attach.settings import Settings
from shardwise._distributed.agreement import on_every_rank
from shardwise._dtensor.tensor import full_tensor
from shardwise._nn.changes import Patch
from shardwise._nn.lazy_logits import IGNORED
from shardwise.errors import InputError
from shardwise.offload import BudgetError, OffloadSession


class _Step(NamedTuple):
    """The microbatches of one update. Only the last of them can be a filler."""

    rounds: int = 1
    last: object = None
    last_round: Round = WHOLE_ROUND


class AttachedTrainer(ShardedCheckpoints):
    """It goes before the trainer's own class, so it is around whatever that overrides."""

    accelerator: AttachedAccelerator
    # The prefix keeps these apart from the attributes of a subclass.
    _shardwise_settings: Settings
    _shardwise_offload: OffloadSession | None
    _shardwise_step = _Step()

    def call_model_init(self, *args: Any, **kwargs: Any) -> nn.Module:
        model: nn.Module = super().call_model_init(*args, **kwargs)  # type: ignore[misc]
        models.lay_out(model.to(self.args.device), self.accelerator, self._shardwise_settings)
        return model

    def hyperparameter_search(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        raise InputError(
            "hyperparameter_search does not work with attach, since its first rank runs alone; "
            "make and attach a trainer for each trial"
        )

    def get_optimizer_cls_and_kwargs(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        kind, options = super().get_optimizer_cls_and_kwargs(*args, **kwargs)  # type: ignore[misc]
        return optimizer.fastest_form(kind, self.model), options

    def get_total_train_batch_size(self, args: Any) -> int:
        return int(super().get_total_train_batch_size(args) // self._shardwise_settings.tensor)  # type: ignore[misc]

    def floating_point_ops(self, inputs: Any) -> float:
        return float(super().floating_point_ops(inputs) / self._shardwise_settings.tensor)  # type: ignore[misc]

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        count = super().get_batch_samples  # type: ignore[misc]
        self.accelerator.round = WHOLE_ROUND  # A callback may have run `prediction_step`.
        own = list(itertools.islice(epoch_iterator, num_batches))
        own = batches.from_first_rank(own, self.accelerator.tensor_mesh, device)
        samples, labels = count(iter(own), num_batches, device)
        loader = self.accelerator.gradient_state.active_dataloader
        if last_round := batches.last_round_of(loader):
            loader.remainder = 0  # Or else accelerate would cut the metrics of each microbatch.
        last_round = last_round or WHOLE_ROUND
        self._shardwise_step = _Step(len(samples), samples[-1] if samples else None, last_round)
        if labels is None or last_round.batches == last_round.ranks:
            return samples, labels
        if not self.args.average_tokens_across_devices:
            # Each rank takes its own mean, in which the last batch has only the round's weight.
            _, last_labels = count(iter(own[-1:]), 1, device)
            return samples, labels - (1 - last_round.weight) * last_labels
        if last_round.has_filler:
            keys = own[-1].keys() & {"labels", "shift_labels"}
            own[-1] = {**own[-1], **{k: torch.full_like(own[-1][k], IGNORED) for k in keys}}
        return samples, count(iter(own), num_batches, device)[1]

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        rounds, last, last_round = self._shardwise_step
        # The Trainer divides a mean by this, and the ranks average their gradients.
        self.current_gradient_accumulation_steps = (
            rounds - 1 + last_round.batches / last_round.ranks
        )
        self.accelerator.round = last_round if inputs is last else WHOLE_ROUND
        with self._within_budget():
            loss = super().training_step(model, inputs, *args, **kwargs)  # type: ignore[misc]
        return self.accelerator.round.weight * loss

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        result = super().compute_loss(*args, **kwargs)  # type: ignore[misc]
        loss = full_tensor(result[0] if isinstance(result, tuple) else result)
        return (loss, *result[1:]) if isinstance(result, tuple) else loss

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if (mesh := self.accelerator.data_mesh) is not None:
            # Each rank has gathered its own statistics. The first one's are those that are saved.
            _C.take_first_ranks_values(mesh._native, _persistent_buffers(self.model))
        with Patch() as patch:
            patch.set(self.accelerator, "round", WHOLE_ROUND)
            # Each batch then has the loss that it has in one process.
            patch.set(self.args, "average_tokens_across_devices", False)
            return super().evaluation_loop(*args, **kwargs)  # type: ignore[misc]

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        loader = self.accelerator.gradient_state.active_dataloader
        self.accelerator.round = batches.last_round_of(loader) or WHOLE_ROUND
        inputs = batches.from_first_rank(inputs, self.accelerator.tensor_mesh, self.args.device)
        return super().prediction_step(model, inputs, *args, **kwargs)  # type: ignore[misc]

    @contextlib.contextmanager
    def _within_budget(self) -> Iterator[None]:
        if self._shardwise_offload is None:
            yield
            return
        # The error comes after backward, so the ranks are still in step.
        with on_every_rank(BudgetError), self._shardwise_offload:
            yield


def _persistent_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    saved = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}
