"""`torch.compile` on each block, which fuses its norms, rotation and activations."""

from typing import Any

import torch
from torch import nn

from shardwise._compat import COMPILED_CALL
from shardwise._distributed.agreement import all_gather_values
from shardwise._models.structure import describe
from shardwise._nn.changes import Change, Patch
from shardwise._nn.missing import present
from shardwise._parallelize.settings import Parallel
from shardwise._utils.input_errors import first_line


def compile_blocks(model: nn.Module, **options: Any) -> None:
    """Blocks of one kind share a graph, which is compiled when the first of them runs.

    Those of a vision encoder are left out, since their shapes change with each microbatch.
    """
    with Patch() as patch:
        for block in present(model, describe(model).text_blocks).values():
            patch.set(block, COMPILED_CALL, None)  # So that `undo` restores it.
            block.compile(**options)
        patch.keep(model, Change("compilation"))


def pays(model: nn.Module, parallel: Parallel, device: torch.device) -> bool:
    """A CPU has our own kernels, and routing or the ring of keys would cut a block's graph up."""
    # A graph's backward is one piece, so it cannot leave the weights' gradients for later.
    splits_backward = parallel.pipeline > 1 and parallel.schedule == "zbv"
    if device.type == "cpu" or parallel.context > 1 or splits_backward:
        return False
    return not describe(model).routed_experts


def problem_with_compiler(device: torch.device) -> str | None:
    """Tries a small kernel, since a host may lack Triton or a C compiler. Collective."""
    problem = None
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except RuntimeError as error:
        problem = f"torch.compile does not work on this {device.type} host ({first_line(error)})"
    return next(filter(None, all_gather_values(problem)), None)
