"""`fully_shard`: finds a unit's parameters, and hands them to C++.

A *unit* is the set of parameters that one call shards, and that are gathered together.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from shardwise import _C
from shardwise._checks.comparison import is_comparable
from shardwise._checks.first_steps import OnFirstCalls
from shardwise._checks.hooks import watch
from shardwise._checks.models import check_weights, note_slot
from shardwise._checks.optimizers import note_parameters
from shardwise._compat import (
    GENERATES_IN_STEP,
    buffer_table,
    parameter_table,
    share_gradient_hooks,
    wrap,
)
from shardwise._distributed.mesh import AnyMesh, DeviceMesh, mesh_or_world
from shardwise._fsdp.generation import GeneratingUnit, can_generate
from shardwise._fsdp.module import (
    IS_SHARDED,
    FSDPModule,
    UnitArguments,
    UnitState,
    own_modules,
    refuse_call_on_shards,
)
from shardwise._fsdp.policies import MixedPrecisionPolicy
from shardwise._nn.changes import Change, Patch
from shardwise._nn.layers import SelfShardingLayer
from shardwise._nn.saving import save_whole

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
    wrap("set parametrized", _set_unless_same)
    native = mesh_or_world(mesh)
    precision = mp_policy or MixedPrecisionPolicy()
    options = _C.FsdpOptions(precision, _reshards(reshard_after_forward), pooled)
    ignored = {id(parameter) for parameter in ignored_params or ()}
    # By name, to accept PyTorch's policies without importing them.
    offload = type(offload_policy).__name__ == "CPUOffloadPolicy"

    owners = list(dict.fromkeys(owner for member in members for owner in own_modules(member)))
    for member in members:
        note_parameters(member, "fully_shard")
    _start_from_first_rank(owners, ignored, native)
    layers = [
        owner
        for owner in owners
        if isinstance(owner, SelfShardingLayer) and ignored.isdisjoint(map(id, owner.parameters()))
    ]
    kept = ignored | {
        id(p) for one in layers if one._is_sharded_for(native) for p in one.parameters()
    }
    slots = [
        (parameter_table(owner), name, _sharded(weight, native, offload))
        for owner in owners
        for name, weight in parameter_table(owner).items()
        if weight is not None and id(weight) not in kept
    ]
    arguments = UnitArguments(slots, native, options, _name_nested_units(members), len(members))
    unit = arguments.create(_name(members, native))
    for layer in layers:
        layer._join_data_parallel(native)

    with Patch() as patch:
        for owner in owners:
            own = {
                name: sharded for table, name, sharded in slots if table is parameter_table(owner)
            }
            _take_over(patch, owner, own, ignored, native.device)
            if own and owner not in members:
                patch.pre_hook(owner, functools.partial(refuse_call_on_shards, next(iter(own))))
        for index, member in enumerate(members):
            check = OnFirstCalls(check_weights)
            state = UnitState(unit, index, precision, arguments, layers, check)
            patch.set(member, "_fsdp", state)
            patch.mix_in(member, FSDPModule)
            if can_generate(member):
                patch.mix_in(member, GeneratingUnit)
            save_whole(member, patch)
            watch(member, patch)
            patch.hold(member, member.register_load_state_dict_post_hook(_refresh))
            # The inner units get an edit too, so that `undo` refuses one without this unit.
            for one in member.modules():
                if isinstance(one, FSDPModule):
                    patch.on_undo(one, FSDPModule.reshard)
        change = Change("fully_shard", mesh=DeviceMesh._wrap(native))
        for member in members:
            patch.keep(member, change)
    return module


def _take_over(
    patch: Patch,
    owner: nn.Module,
    sharded: dict[str, _C.FsdpParameter],
    ignored: set[int],
    device: torch.device,
) -> None:
    patch.set(owner, IS_SHARDED, True)
    if hasattr(owner, "generate"):  # torch.compile would skip any other module with this mark.
        patch.set(owner, GENERATES_IN_STEP, True)
    for name, weight in parameter_table(owner).items():
        if name in sharded or id(weight) in ignored:
            note_slot(patch, owner, name, sharded.get(name))
    for name, buffer in buffer_table(owner).items():
        if buffer is not None and not buffer.is_meta:
            buffer_table(owner)[name] = buffer.to(device)


def _refresh(module: FSDPModule, _keys: object) -> None:
    """With assign=True, loading puts new tensors in the slots."""
    module._fsdp.unit.refresh()


def _set_unless_same(set_to: Callable[..., None], dest: torch.Tensor, src: torch.Tensor) -> None:
    """Skips setting a weight to itself, which a unit would take for a write.

    torch does that when it parametrizes a weight, and peft does so with experts in every forward.
    """
    if src is not dest:
        set_to(dest, src)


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
        if vars(member).get(IS_SHARDED):
            raise ValueError(
                f"this {name} is already sharded, by itself or with a module around it; call "
                "fully_shard once for each unit, on the inner modules first"
            )
        checked.append(member)
    inner = {id(m) for member in checked for m in member.modules() if m is not member}
    return [member for member in dict.fromkeys(checked) if id(member) not in inner]


def _reshards(setting: bool | int | None) -> bool:
    """Reads `reshard_after_forward`. A rank count above 1, as FSDP2 takes it, counts as True."""
    if setting is None or isinstance(setting, bool):
        return setting is not False
    if not isinstance(setting, int) or setting < 1:
        raise ValueError(f"reshard_after_forward must be a bool or a rank count, got {setting!r}")
    return setting > 1


def _start_from_first_rank(owners: list[nn.Module], ignored: set[int], mesh: _C.DeviceMesh) -> None:
    """Gives all ranks the weights and buffers of the first.

    A module with an ignored parameter may be each rank's own, so it keeps its buffers too.
    """
    names: dict[torch.Tensor, str] = {}
    for index, owner in enumerate(owners):
        has_ignored = not ignored.isdisjoint(map(id, parameter_table(owner).values()))
        tensors = parameter_table(owner) | ({} if has_ignored else buffer_table(owner))
        for name, tensor in tensors.items():
            if tensor is None or id(tensor) in ignored or tensor in _already_sharded:
                continue
            if is_comparable(tensor):
                names.setdefault(tensor, f"{index}.{name}")
    _C.take_first_ranks_values(mesh, {name: tensor for tensor, name in names.items()})


def _sharded(weight: torch.Tensor, mesh: _C.DeviceMesh, offload: bool) -> _C.FsdpParameter:
    known: _C.FsdpParameter | None = _already_sharded.get(weight, lambda: None)()
    if known is not None:
        return known
    parameter = _C.FsdpParameter(weight, mesh, offload)
    vars(parameter.tensor).update(vars(weight))
    share_gradient_hooks(weight, parameter.tensor)
    _already_sharded[weight] = _already_sharded[parameter.tensor] = weakref.ref(parameter)
    return parameter


def _name(members: list[nn.Module], mesh: _C.DeviceMesh) -> str:
    numbers = _unit_numbers.setdefault(mesh.group(len(mesh.shape) - 1), itertools.count())
    return f"{type(members[0]).__name__} #{next(numbers)}"


def _name_nested_units(members: list[nn.Module]) -> list[UnitState]:
    """Names the units within `members` by their paths, and returns them in order."""
    found: dict[_C.FsdpUnit, dict[str, UnitState]] = {}
    for member in members:
        for path, module in member.named_modules():
            if isinstance(module, FSDPModule):
                found.setdefault(module._fsdp.unit, {})[path] = module._fsdp
    for unit, states in found.items():
        unit.name = " and ".join(states)
    return [next(iter(states.values())) for states in found.values()]
