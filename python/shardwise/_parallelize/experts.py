"""`expert_parallel`: makes the experts of a model `FusedExperts`."""

from typing import TypeVar

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from shardwise import _C
from shardwise._checks.hooks import forward_check, watch
from shardwise._checks.optimizers import note_parameters
from shardwise._distributed.mesh import AnyMesh, DeviceMesh, mesh_1d
from shardwise._dtensor.tensor import is_dtensor
from shardwise._models.description import Description
from shardwise._models.families import DOWN, GATE_UP
from shardwise._models.structure import describe
from shardwise._nn.changes import Change, Patch, replacement_for
from shardwise._nn.layers import base_of
from shardwise._nn.missing import present
from shardwise._nn.saving import save_whole
from shardwise._parallelize.balancing import share_balancing_loss
from shardwise.moe import FusedExperts

Module = TypeVar("Module", bound=nn.Module)


def expert_parallel(model: Module, mesh: AnyMesh | None = None) -> Module:
    """Spreads the stacked experts of a Hugging Face model over a 1-D mesh, in place. Collective.

    Each rank then passes its own batch. Routers and parameter names stay, and the experts' weights
    are those of the mesh's first rank. Call it before `parallelize_module` and `fully_shard`, and
    before creating the optimizer. Without `fully_shard`, all-reduce the other weights' gradients.
    """
    mesh = mesh_1d(mesh, "expert_parallel")
    description = describe(model)
    check_experts(description)
    layers = present(model, description.routed_experts)
    for path, layer in layers.items():
        if problem := _problem_with(layer):
            raise ValueError(f"'{path}', a {type(layer).__name__}, {problem}")

    note_parameters(model, "expert_parallel")
    spread = WeakIdKeyDictionary()  # A tied weight is spread only once, so that it stays tied.
    with Patch() as patch:
        for path, layer in layers.items():
            for name in (GATE_UP, DOWN):
                if (weight := layer.get_parameter(name)) not in spread:
                    spread[weight] = _distributed(mesh, weight)
                layer.register_parameter(name, spread[weight])
            patch.mix_in(layer, FusedExperts)
            layer._distribute_over(mesh, layer.down_proj.shape, path or type(layer).__name__, patch)
            layer._move_into_pool()
        share_balancing_loss(model, description, patch)
        change = Change("expert_parallel", mesh=mesh)
        save_whole(model, patch)
        watch(model, patch)
        backbone = model.get_submodule(description.backbone)
        patch.pre_hook(backbone, forward_check(model, change), with_kwargs=True)
        patch.keep(model, change)
    return model


def check_experts(model: Description) -> None:
    if not model.routed_experts:
        raise ValueError(f"this {model.name} has no experts")
    for path, experts in model.routed_experts.items():
        if experts.obstacle:
            raise ValueError(f"'{path}', a {model.classes[path]}, {experts.obstacle}")


def _problem_with(layer: nn.Module) -> str | None:
    """Says which earlier change to the experts keeps them from being spread, if any does."""
    if isinstance(layer, FusedExperts):
        return "is spread over ranks already"
    if base_of(layer) is not layer:
        return "has adapters on the experts; call expert_parallel before adding those"
    if "forward" in vars(layer):
        return "has had its forward replaced, as by accelerate's hooks; load it without device_map"
    if any(map(is_dtensor, layer.parameters())):
        return "is sharded already; call expert_parallel before parallelize_module and fully_shard"
    return None


def _distributed(mesh: DeviceMesh, weight: nn.Parameter) -> nn.Parameter:
    shards = _C.distribute_tensor(weight, mesh._native, [_C.Shard(0)], 0)
    parameter = replacement_for(weight, shards.detach())
    vars(parameter).update(vars(weight))
    return parameter
