"""Finds a model's stacked experts, and whether `FusedExperts` computes what they do."""

import copy
import inspect

import torch
import torch.nn.functional as F
from torch import nn

from shardwise._dtensor.tensor import is_dtensor
from shardwise.moe._experts import FusedExperts

WEIGHTS = ("gate_up_proj", "down_proj")


def experts_in(model: nn.Module) -> dict[str, nn.Module]:
    """By path: the modules that go by the name of experts, or have their weights."""
    return {
        path: module
        for path, module in model.named_modules()
        if path.rpartition(".")[2] == "experts" or set(WEIGHTS) <= module._parameters.keys()
    }


def problem_with(module: nn.Module) -> str | None:
    """Why `module` cannot become a `FusedExperts`, as the end of a sentence about it."""
    if isinstance(module, FusedExperts):
        return "is spread over ranks already"
    if hasattr(module, "base_layer"):
        return "has adapters on the experts; call expert_parallel before adding those"
    if "forward" in vars(module):
        return "has had its forward replaced, as by accelerate's hooks; load it without device_map"
    weights = dict(module.named_parameters())
    if any(map(is_dtensor, weights.values())):
        return "is sharded already; call expert_parallel before parallelize_module and fully_shard"
    if set(weights) != set(WEIGHTS):
        names = ", ".join(list(weights)[:4]) + (" and more" if len(weights) > 4 else "")
        return f"has the parameters {names}, and not just a stacked {' and '.join(WEIGHTS)}"
    gate_up, down = (tuple(weights[name].shape) for name in WEIGHTS)
    if len(down) != 3 or gate_up != (down[0], 2 * down[2], down[1]):
        return f"has weights of shapes {gate_up} and {down}, and not (E, 2I, H) and (E, H, I)"
    if not _computes_swiglu(module, *down):
        return "does not compute the sum over a token's experts of weight * down(silu(gate) * up)"
    return None


@torch.no_grad()
def _computes_swiglu(module: nn.Module, experts: int, hidden: int, intermediate: int) -> bool:
    """Tries the module's own code on made-up weights, at values large enough to meet any clamp."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    gate_up, down = random(2 * intermediate, hidden) / hidden**0.5, random(hidden, intermediate)
    x = random(4, hidden) * torch.tensor([[0.1], [1], [10], [1000]], device="cpu")
    ids = torch.tensor([[0], [experts - 1]] * 2, device="cpu")
    scales = random(4, 1)
    gate, up = F.linear(x, gate_up).chunk(2, dim=1)
    expected = scales * F.linear(F.silu(gate) * up, down)

    twin = copy.copy(module)
    stacks = (matrix.expand(experts, -1, -1) for matrix in (gate_up, down))
    twin._parameters = dict(zip(WEIGHTS, map(nn.Parameter, stacks), strict=True))
    twin.training = True  # So that dropout shows.
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            # Without the wrapper by which transformers chooses among its implementations.
            actual = inspect.unwrap(type(module).forward)(twin, x, ids, scales)
        return bool(((actual - expected).norm(dim=1) <= 1e-4 * expected.norm(dim=1)).all())
    except Exception:
        return False
