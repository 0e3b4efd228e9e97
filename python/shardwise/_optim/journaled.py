"""A step of AdamW, Muon or both that a kill may cut short. `optim/journaled.h` has the method."""

from collections.abc import Callable, Iterator

import torch
from torch.optim import Optimizer

from shardwise import _C
from shardwise._dtensor.interop import TorchDTensorConverter
from shardwise._optim.chained import Chained, parameters_of
from shardwise._optim.muon import Muon, items_of


def state_of(optimizer: Optimizer) -> list[torch.Tensor]:
    """The order depends only on that of the parameters."""
    states = (one.state.get(p, {}) for one in _parts_of(optimizer) for p in parameters_of(one))
    return [state[name] for state in states for name in sorted(state)]


def complete_state(optimizer: Optimizer, like: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Creates what the first step would, for parameters in fp32."""
    for one in _parts_of(optimizer):
        for parameter in (p for p in parameters_of(one) if not one.state.get(p)):
            if isinstance(one, Muon):
                one.state[parameter] = {"momentum_buffer": like(parameter)}
            else:
                one.state[parameter] = {
                    "step": torch.zeros((), dtype=torch.float32, device=parameter.device),
                    "exp_avg": like(parameter),
                    "exp_avg_sq": like(parameter),
                }


@torch.no_grad()
def update_state(optimizer: Optimizer, journal: _C.Journal) -> list[int]:
    """The first phase, which may use up the gradients. Returns the indices of their parameters."""
    muons = [one for one in _parts_of(optimizer) if isinstance(one, Muon)]
    assert len(muons) <= 1, "each Muon would take the whole redo log for its own"
    updated = [i for i, p in enumerate(parameters_of(optimizer)) if p.grad is not None]
    convert = TorchDTensorConverter()
    for one in _parts_of(optimizer):
        if isinstance(one, Muon):
            one._native.update_state(items_of(one), convert, journal)
            continue
        for group in one.param_groups:
            items = [(p, one.state[p]) for p in group["params"] if p.grad is not None]
            _C.adamw_update_state(items, convert, group, journal)
    return updated


@torch.no_grad()
def update_weights(optimizer: Optimizer, journal: _C.Journal, updated: list[int]) -> None:
    """The second phase, for the parameters that the first has named."""
    parameters = list(parameters_of(optimizer))
    due, convert = {parameters[index] for index in updated}, TorchDTensorConverter()
    for one in _parts_of(optimizer):
        if isinstance(one, Muon):
            one._native.update_weights(items_of(one, due.__contains__), convert, journal)
            continue
        for group in one.param_groups:
            items = [(p, one.state[p]) for p in group["params"] if p in due]
            _C.adamw_update_weights(items, convert, group, journal)


def _parts_of(optimizer: Optimizer) -> Iterator[Optimizer]:
    yield from optimizer.optimizers if isinstance(optimizer, Chained) else [optimizer]
