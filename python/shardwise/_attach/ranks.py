"""Makes the ranks that a launcher has started into a job on Shardwise's backend."""

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shardwise._compat import DEVICE_SETUP, PrefixStore, default_store, group_registry
from shardwise._distributed import backend
from shardwise.errors import InputError


def count_ranks(trainer: Any) -> int:
    return max(int(os.environ.get("WORLD_SIZE", 1)), int(trainer.args.world_size))


def join(trainer: Any) -> None:
    args = trainer.args
    if args.world_size < count_ranks(trainer):
        _start_on_cpus(trainer)
    # Gloo has no memory for pooled weights, and does not notice ranks that make different calls.
    is_gloo = (
        args.device.type == "cpu" and args.world_size > 1 and "gloo" in dist.get_backend_config()
    )
    if is_gloo and len(group_registry().pg_map) == 1:  # Or else the script's own groups would end.
        store = PrefixStore(backend.NAME, default_store())
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group(
            backend.NAME,
            store=store,
            rank=args.process_index,
            world_size=args.world_size,
            timeout=backend.time_limit() or timedelta(seconds=args.ddp_timeout),
        )


def _start_on_cpus(trainer: Any) -> None:
    """Without `use_cpu`, accelerate takes each process on a CPU to be the only one."""
    args = trainer.args
    has_counted_ranks = hasattr(args, "generation_batch_size")  # GRPO's config has sized that.
    if args.device.type != "cpu" or has_counted_ranks:
        raise InputError(
            f"{count_ranks(trainer)} ranks were launched, but this {type(args).__name__} was made "
            f"for one, on the device {args.device}; pass it use_cpu=True"
        )
    args.use_cpu = True
    del vars(args)[DEVICE_SETUP]
    _ = args.device  # This starts the world group.
    trainer.create_accelerator_and_postprocess()
    trainer.state.is_world_process_zero = trainer.is_world_process_zero()
    trainer.state.is_local_process_zero = trainer.is_local_process_zero()
