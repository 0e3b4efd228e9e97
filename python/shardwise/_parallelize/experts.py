"""`expert_parallel`: makes the experts of a model `FusedExperts`."""

from typing import TypeVar

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from shardwise import _C
from shardwise._checks.hooks import forward_check, watch
from shardwise._checks.models import Parallelism
from shardwise._checks.optimizers import note_parameters
from shardwise._distributed.mesh import AnyMesh, line_of
from shardwise._models.trials import WEIGHTS, experts_in, problem_with
from shardwise._modules.changes import mix_in
from shardwise._modules.layers import backbone_of
from shardwise._modules.missing import as_unsplit
from shardwise._parallelize.balancing import share_balancing_loss
from shardwise.moe._experts import FusedExperts

Module = TypeVar("Module", bound=nn.Module)


def expert_parallel(model: Module, mesh: AnyMesh | None = None) -> Module:
    """Spreads the stacked experts of a Hugging Face model over a 1-D mesh, in place. Collective.

    Each rank then passes its own batch. Routers and parameter names stay, and the experts' weights
    are those of the mesh's first rank. Call it before `parallelize_module` and `fully_shard`, and
    before creating the optimizer. Without `fully_shard`, all-reduce the other weights' gradients.
    """
    line = line_of(mesh, "expert_parallel")
    with as_unsplit(model):
        check_experts(model)
    note_parameters(model, "expert_parallel")
    spread = WeakIdKeyDictionary()  # So that tied weights stay tied.
    for path, module in experts_in(model).items():
        for name in WEIGHTS:
            weight = module.get_parameter(name)
            if weight not in spread:
                shards = _C.distribute_tensor(weight, line._native, [_C.Shard(0)], 0)
                spread[weight] = nn.Parameter(shards.detach(), weight.requires_grad)
                vars(spread[weight]).update(vars(weight))
            module.register_parameter(name, spread[weight])
        mix_in(FusedExperts, module)
        assert isinstance(module, FusedExperts)
        experts, hidden, intermediate = module.down_proj.shape
        module._spread_over(line, hidden, intermediate, experts, path or type(module).__name__)
        module._move_into_pool()
    share_balancing_loss(model)
    parallelism = Parallelism("expert_parallel", line, shares_batch=False)
    watch(model, parallelism)
    check = forward_check(model, parallelism)
    backbone_of(model).register_forward_pre_hook(check, with_kwargs=True)
    return model


def check_experts(model: nn.Module) -> None:
    layers = experts_in(model)
    if not layers:
        raise ValueError(f"this {type(model).__name__} has no experts")
    for path, module in layers.items():
        if problem := problem_with(module):
            raise ValueError(f"'{path}', a {type(module).__name__}, {problem}")
