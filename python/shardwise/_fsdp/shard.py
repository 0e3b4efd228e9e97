"""`fully_shard`: finds a unit's parameters, and hands them to C++."""

import functools
import itertools
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.weak import WeakIdKeyDictionary

from shardwise import _C
from shardwise._checks.comparison import is_comparable, labelled_shards
from shardwise._checks.first_steps import OnFirstCalls
from shardwise._checks.hooks import watch
from shardwise._checks.models import Parallelism, check_weights, note_slot
from shardwise._checks.optimizers import note_parameters
from shardwise._distributed.mesh import AnyMesh, DeviceMesh, mesh_or_world
from shardwise._fsdp import experts
from shardwise._fsdp.module import FSDPModule, Membership, refuse_call_on_shards
from shardwise._fsdp.policies import MixedPrecisionPolicy
from shardwise._modules.changes import mix_in
from shardwise.moe import FusedExperts

Modules = TypeVar("Modules", bound=nn.Module | Sequence[nn.Module])

# A tied weight is met again in a later unit, as the original or as its DTensor. The references are
# weak both ways, since the unit keeps the C++ parameter and that keeps the DTensor.
_already_sharded = WeakIdKeyDictionary()
# Numbers tell apart the outermost units of one class.
_unit_numbers: weakref.WeakKeyDictionary[dist.ProcessGroup, Iterator[int]] = (
    weakref.WeakKeyDictionary()
)


def fully_shard(
    module: Modules,
    *,
    mesh: AnyMesh | None = None,
    reshard_after_forward: bool | int | None = True,
    mp_policy: MixedPrecisionPolicy | None = None,
    offload_policy: object = None,
    ignored_params: Collection[nn.Parameter] | None = None,
    pooled: bool | None = None,
) -> Modules:
    """Shards the parameters of `module` by rows, for data-parallel training. Collective.

    The parameters that no earlier call has taken become one unit, so call this on the blocks first
    and on the whole model last, and create the optimizer afterwards. Outside the unit's forward and
    backward they are DTensors, and their gradients are the mean over the ranks. Weights and buffers
    start with the values of the mesh's first rank.

    Args:
        module: A module, or a list of modules that run one after another. Returned as it is given.
        mesh: 1-D, or 2-D as (replicate, shard). By default, all ranks.
        reshard_after_forward: Whether to free gathered weights between forward and backward.
        mp_policy: A `MixedPrecisionPolicy`, ours or PyTorch's.
        offload_policy: A `CPUOffloadPolicy`, ours or PyTorch's.
        ignored_params: Parameters to leave plain. Their gradients are not reduced.
        pooled: Whether the shards lie side by side in shared memory, so that nothing is gathered.
            By default they do on CPU ranks of the shardwise backend.
    """
    members = _checked_members(module)
    _keep_parametrizing_from_writing()
    native = mesh_or_world(mesh)
    precision = mp_policy or MixedPrecisionPolicy()
    options = _C.FsdpOptions(
        reshard_after_forward=_reshards(reshard_after_forward),
        param_dtype=precision.param_dtype,
        reduce_dtype=precision.reduce_dtype,
        pooled=pooled,
    )
    ignored = {id(parameter) for parameter in ignored_params or ()}
    # By name, to accept PyTorch's policies without importing them.
    offload = type(offload_policy).__name__ == "CPUOffloadPolicy"

    owners = list(dict.fromkeys(owner for member in members for owner in _unsharded(member)))
    for member in members:
        note_parameters(member, "fully_shard")
    _start_from_first_rank(owners, ignored, native)
    _note_ignored(owners, ignored)
    layers = [o for o in owners if isinstance(o, FusedExperts) and id(o.down_proj) not in ignored]
    for layer in layers:
        if experts.stays_as_it_is(layer, native):
            ignored.update(map(id, layer.parameters()))
    slots = [
        (owner._parameters, name, _sharded(weight, native, offload))
        for owner in owners
        for name, weight in owner._parameters.items()
        if weight is not None and id(weight) not in ignored
    ]
    nested = _name_nested_units(members)
    unit = _C.FsdpUnit(_name(members, native), slots, native, options, nested, len(members))

    for layer in layers:
        experts.join(layer, native)
    for owner in owners:
        vars(owner)["_is_fsdp_managed_module"] = True  # transformers keeps `generate` in step.
        own = {name: sharded for table, name, sharded in slots if table is owner._parameters}
        for name, sharded in own.items():
            note_slot(owner, name, sharded)
        if own and owner not in members:
            refusal = functools.partial(refuse_call_on_shards, next(iter(own)))
            owner.register_forward_pre_hook(refusal)
        for name, buffer in owner._buffers.items():
            if buffer is not None and not buffer.is_meta:
                owner._buffers[name] = buffer.to(native.device)
    parallelism = Parallelism("fully_shard", DeviceMesh._wrap(native), shares_batch=False)
    for index, member in enumerate(members):
        mix_in(FSDPModule, member)
        watch(member, parallelism)
        check = OnFirstCalls(check_weights)
        vars(member)["_fsdp"] = Membership(
            unit, native, index, precision, [slot[2] for slot in slots], layers, check
        )
        # With assign=True, loading puts new tensors in the slots.
        member.register_load_state_dict_post_hook(lambda *_: unit.refresh())
    return module


@functools.cache
def _keep_parametrizing_from_writing() -> None:
    """torch sets a weight to itself when it parametrizes it, which a unit would take for a write.

    peft parametrizes stacked experts anew in every forward.
    """
    set_to = parametrize._maybe_set

    def set_to_another(dest: torch.Tensor, src: torch.Tensor) -> None:
        if src is not dest:
            set_to(dest, src)

    parametrize._maybe_set = set_to_another


def _checked_members(module: nn.Module | Sequence[nn.Module]) -> list[nn.Module]:
    members = list(module) if isinstance(module, list | tuple) else [module]
    if not members:
        raise ValueError("fully_shard got an empty list; pass a module, or a list of modules")
    checked = []
    for member in members:
        name = type(member).__name__
        if not isinstance(member, nn.Module):
            raise TypeError(f"fully_shard takes a module or a list of modules, got a {name}")
        if isinstance(member, nn.ModuleList | nn.ModuleDict) and (
            type(member).forward is nn.Module.forward
        ):
            raise ValueError(f"a {name} has no forward to shard around; shard the modules in it")
        if vars(member).get("_is_fsdp_managed_module"):
            raise ValueError(
                f"this {name} is already sharded, by itself or with a module around it; call "
                "fully_shard once for each unit, on the inner modules first"
            )
        checked.append(member)
    inner = {id(m) for member in checked for m in member.modules() if m is not member}
    return [member for member in dict.fromkeys(checked) if id(member) not in inner]


def _reshards(setting: bool | int | None) -> bool:
    """FSDP2 also takes a number of ranks to reshard to. Any but 1 reshards to all here."""
    if setting is None or isinstance(setting, bool):
        return setting is not False
    if not isinstance(setting, int) or setting < 1:
        raise ValueError(f"reshard_after_forward must be a bool or a rank count, got {setting!r}")
    return setting > 1


def _unsharded(module: nn.Module) -> Iterator[nn.Module]:
    """`module` and its descendants, down to the units within it."""
    yield module
    for child in module.children():
        if not isinstance(child, FSDPModule):
            yield from _unsharded(child)


def _start_from_first_rank(owners: list[nn.Module], ignored: set[int], mesh: _C.DeviceMesh) -> None:
    """A module with an ignored parameter may be each rank's own, so it keeps its buffers too."""
    names: dict[torch.Tensor, str] = {}
    for index, owner in enumerate(owners):
        has_ignored = not ignored.isdisjoint(map(id, owner._parameters.values()))
        tensors = owner._parameters | ({} if has_ignored else owner._buffers)
        for name, tensor in tensors.items():
            if tensor is None or id(tensor) in ignored or tensor in _already_sharded:
                continue
            if is_comparable(tensor):
                names.setdefault(tensor, f"{index}.{name}")
    _C.take_first_ranks_values(mesh, labelled_shards({name: t for t, name in names.items()}))


def _note_ignored(owners: list[nn.Module], ignored: set[int]) -> None:
    for owner in owners:
        for name, weight in owner._parameters.items():
            if id(weight) in ignored:
                note_slot(owner, name, None)


def _sharded(weight: torch.Tensor, mesh: _C.DeviceMesh, offload: bool) -> _C.FsdpParameter:
    known: _C.FsdpParameter | None = _already_sharded.get(weight, lambda: None)()
    if known is not None:
        return known
    parameter = _C.FsdpParameter(weight, mesh, offload)
    vars(parameter.tensor).update(vars(weight))
    _already_sharded[weight] = _already_sharded[parameter.tensor] = weakref.ref(parameter)
    return parameter


def _name(members: list[nn.Module], mesh: _C.DeviceMesh) -> str:
    numbers = _unit_numbers.setdefault(mesh.group(len(mesh.shape) - 1), itertools.count())
    return f"{type(members[0]).__name__} #{next(numbers)}"


def _name_nested_units(members: list[nn.Module]) -> list[_C.FsdpUnit]:
    """Names the units within `members` by their paths, and returns them in order."""
    paths: dict[_C.FsdpUnit, list[str]] = {}
    for member in members:
        for path, module in member.named_modules():
            if isinstance(module, FSDPModule):
                paths.setdefault(module._fsdp.unit, []).append(path)
    for unit, names in paths.items():
        unit.name = " and ".join(names)
    return list(paths)
