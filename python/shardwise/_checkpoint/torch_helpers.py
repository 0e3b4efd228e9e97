"""Teaches `get_model_state_dict`, its kin and `async_save` our DTensors.

They have no protocol for another kind of DTensor, so their private functions are wrapped. The
wrappers change no result for a model that Shardwise has not sharded.
"""

from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwise._checks.optimizers import paused
from shardwise._compat import STAGER, STATE_DICT_HELPERS, pytree, wrap
from shardwise._distributed.agreement import on_every_rank, rank
from shardwise._distributed.groups import groups_of
from shardwise._dtensor.tensor import DTensor
from shardwise._nn.missing import check_unsplit
from shardwise._utils.import_hook import when_imported
from shardwise.errors import Error

StateDict = dict[str, Any]


def install() -> None:
    when_imported(STATE_DICT_HELPERS, _adapt)
    when_imported(STAGER, lambda _: wrap("stage tensor", _stage))


def _adapt(_helpers: ModuleType) -> None:
    wrap("get state", _get)
    wrap("load state", _load)
    wrap("gather state", _gather)
    wrap("offload state", _with_any_settings)
    wrap("create state", _create_state)
    wrap("distribute state", _distribute)
    wrap("broadcast state", _broadcast)


def _stage(
    original: Callable[..., Any], stager: object, tensor: Any, *rest: Any, **options: Any
) -> Any:
    if isinstance(tensor, DTensor):
        return tensor.detach().to("cpu", copy=True)
    return original(stager, tensor, *rest, **options)


def _get(original: Callable[..., StateDict], model: nn.Module, *rest: Any) -> StateDict:
    options = rest[-1]
    if options.full_state_dict:
        check_unsplit(model, "full_state_dict=True")
    return original(model, *rest)


def _gather(
    original: Callable[..., StateDict],
    state: StateDict,
    *,
    cpu_offload: bool,
    ranks_only: tuple[int, ...],
) -> StateDict:
    def whole(shards: DTensor) -> torch.Tensor | None:
        """Gathers one tensor at a time, so that a rank that keeps none never holds them all."""
        tensor = shards.to(shards.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
        if ranks_only and dist.get_rank() not in ranks_only:
            return None
        return tensor.cpu() if cpu_offload else tensor  # type: ignore[no-any-return]

    gathered = {key: pytree.tree_map_only(DTensor, whole, value) for key, value in state.items()}
    return _with_any_settings(original, gathered, cpu_offload=cpu_offload, ranks_only=ranks_only)


def _with_any_settings(
    original: Callable[..., StateDict], state: StateDict, **options: Any
) -> StateDict:
    """torch would refuse a dtype among an optimizer's settings, such as Muon's `ns_dtype`."""
    return original(state, type_check=False, **options)


def _create_state(original: Callable[..., None], optimizer: torch.optim.Optimizer) -> None:
    with paused():
        original(optimizer)


def _load(original: Callable[..., Any], model: nn.Module, *rest: Any) -> Any:
    """A rank that has been given nothing would keep its old shards, beside the others' new ones."""
    *_, state, options = rest
    is_wanted = options.handle_optim if len(rest) == 3 else options.handle_model
    if is_wanted and options.full_state_dict and not options.broadcast_from_rank0:
        meshes = [p.device_mesh for p in model.parameters() if isinstance(p, DTensor)]
        with on_every_rank(Error, groups_of(meshes)):
            if meshes and not state:
                raise Error(
                    f"rank {rank()} has passed an empty state dict; pass the whole one on every "
                    "rank, or set broadcast_from_rank0=True in the options"
                )
    return original(model, *rest)


def _distribute(
    original: Callable[..., None], full: StateDict, local: StateDict, **options: Any
) -> None:
    _keeping_layouts(local, list(local), lambda: original(full, local, **options))


def _broadcast(
    original: Callable[..., None], full: StateDict, local: StateDict, keys: list[str], *rest: Any
) -> None:
    _keeping_layouts(local, keys, lambda: original(full, local, keys, *rest))


def _keeping_layouts(local: StateDict, keys: Iterable[str], fill: Callable[[], None]) -> None:
    """`fill` puts whole tensors into `local`. Each that replaces a DTensor is sharded like it."""
    before = {key: local[key] for key in keys if isinstance(local.get(key), DTensor)}
    fill()
    for key, shards in before.items():
        whole = local[key]
        # Loading reports a wrong shape, with the tensor's name.
        if not isinstance(whole, DTensor) and getattr(whole, "shape", None) == shards.shape:
            device = shards.device_mesh.device_type if shards.is_meta else shards.device
            empty = torch.empty_like(shards, dtype=whole.dtype, device=device)
            local[key] = empty.copy_(whole.to(device))
