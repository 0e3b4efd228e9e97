"""`attach`: runs a script on transformers' Trainer, or on one of TRL's, with Shardwise."""

from typing import Any, Literal, TypeVar

from shardwise.native import _loader

Trainer = TypeVar("Trainer")


def attach(
    trainer: Trainer,
    *,
    shard: int | Literal["auto"] = "auto",
    replicate: int = 1,
    tensor: int = 1,
    expert: int = 1,
    recompute: bool = False,
    activation_budget: int | str | None = None,
    fuse: bool = True,
    **parallel: Any,
) -> Trainer:
    """Fuses and shards the models of a `transformers.Trainer`, in place. Collective.

    Call it before `train()`. The keywords are those of a recipe's `parallel` and `memory` sections.

    Args:
        shard: The ranks that split the weights and take different batches. By default, all.
        replicate: The number of copies of that, which take different batches too.
        tensor: The ranks that split each layer, and share a batch.
        expert: How many of the ranks with different batches the experts are spread over.
        recompute: Whether to recompute each block in backward, even if the arguments do not say so.
        activation_budget: The bytes of saved activations, such as "2GiB", past which they are
            offloaded.
        fuse: Whether the models get the fused kernels.
        parallel: The section's other keys, such as `sequence` and `pooled`.

    Raises:
        InputError: On every rank, for a setting that cannot work. The trainer is then unchanged.
    """
    _loader.load()
    from shardwise._attach.steps import attach_to  # It imports transformers, which is slow.

    parallel |= {"shard": shard, "replicate": replicate, "tensor": tensor, "expert": expert}
    memory = {"recompute": recompute, "activation_budget": activation_budget}
    attach_to(trainer, parallel | memory | {"fuse": fuse})
    return trainer
