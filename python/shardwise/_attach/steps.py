"""The steps of `attach`, in their order."""

from typing import Any

import transformers

from shardwise._attach import models, optimizer, ranks, refusals
from shardwise._attach.accelerator import AttachedAccelerator
from shardwise._attach.settings import Settings
from shardwise._attach.trainer import AttachedTrainer
from shardwise._distributed.agreement import on_every_rank
from shardwise._nn.subclasses import subclass_of
from shardwise.accelerator import empty_cache
from shardwise.errors import InputError
from shardwise.offload import OffloadSession


def attach_to(trainer: Any, keywords: dict[str, Any]) -> None:
    if not issubclass(type(trainer), transformers.Trainer):
        raise TypeError(
            f"attach takes a transformers.Trainer or one of TRL's, got a {type(trainer).__name__}; "
            "for a model in a loop of your own, call sw.fuse and sw.fully_shard"
        )
    settings = Settings.of(keywords)
    with on_every_rank((InputError, ValueError)):
        refusals.check(trainer, settings, ranks.count_ranks(trainer))
        budget = settings.activation_budget
        offload = None if budget is None else OffloadSession(budget)
    ranks.join(trainer)

    accelerator = trainer.accelerator
    models.drop_compiled_wrappers(trainer)
    model, *frozen = models.models_of(trainer)
    names = {parameter: name for name, parameter in model.named_parameters()}
    for one in (model, *frozen):
        models.undo_earlier_attach(one)
    layout = models.lay_out(model, accelerator, settings)
    _mix_in(accelerator, AttachedAccelerator)
    if layout is not None:
        accelerator.adopt(layout, settings)
        if trainer.optimizer is not None:
            optimizer.move_to_shards(trainer.optimizer, names, model)
    del names  # It holds the whole weights.
    _mix_in(trainer, AttachedTrainer)
    trainer._shardwise_settings, trainer._shardwise_offload = settings, offload

    for one in frozen:
        models.freeze(one, accelerator, not getattr(trainer.args, "sync_ref_model", False))
        models.lay_out(one, accelerator, settings)
    for one in (model, *frozen):
        accelerator.prepare_model(one)
    empty_cache()


def _mix_in(instance: object, mixin: type) -> None:
    own: type = type(instance)
    if mixin in own.__mro__:  # A trainer may be attached again.
        return
    bases: tuple[type, ...] = (mixin,) if issubclass(mixin, own) else (mixin, own)
    instance.__class__ = subclass_of(own, bases)
