"""Where a model can be cut, as its structure and the start of a forward show it."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardwise._models.stubs import StandIn, blanks_like, has_nan, shapes_from
from shardwise._modules.layers import backbone_of, blocks_of, joined, pretrained_models_in
from shardwise._modules.missing import is_within, replaced

_CPU = torch.device("cpu")
# Costs, beside that of multiplying by as many weights. Backward fills a table's whole gradient,
# and a block has attention, norms and activations.
_LOOKUP_COST = 0.1
_BLOCK_COST = 1.15


@dataclass(frozen=True)
class Anatomy:
    """Apart from the blocks, a model has *parts*: the largest modules with weights and no block.

    Attributes:
        twin: The model on the meta device.
        blocks: Their paths, in order.
        opening: The parts that run before the first block, such as the embedding.
        closing: All others, such as the head.
        opening_feeds_all: Whether blocks get more from the opening than the first one's input.
    """

    twin: nn.Module
    blocks: list[str]
    opening: list[str]
    closing: list[str]
    opening_feeds_all: bool

    @classmethod
    def of(cls, model: nn.Module) -> "Anatomy":
        blocks = _stack_of(model)
        twin = _twin_of(model)
        parts = list(_parts_of(twin, "", blocks))
        try:
            called, feeds_all = _probe(twin, blocks, parts)
        except Exception as error:
            raise ValueError(
                f"a {type(model).__name__} cannot be split, since its forward does not reach the "
                f"first block without its weights ({error}); make a Stage of each part yourself"
            ) from error
        opening = [part for part in parts if part in called]
        return cls(twin, blocks, opening, [part for part in parts if part not in called], feeds_all)

    def costs(self) -> list[float]:
        """For each block, with the opening in the first and the closing in the last."""
        costs = [_BLOCK_COST * self._cost_of(block) for block in self.blocks]
        costs[0] += sum(map(self._cost_of, self.opening))
        costs[-1] += sum(map(self._cost_of, self.closing))
        return costs

    def paths_of(self, blocks: range) -> list[str]:
        """The modules of a stage that has these blocks."""
        opening = self.opening if blocks.start == 0 or self.opening_feeds_all else []
        closing = self.closing if blocks.stop == len(self.blocks) else []
        return [*opening, *self.blocks[blocks.start : blocks.stop], *closing]

    def _cost_of(self, path: str) -> float:
        chosen = getattr(_text_config(self.twin), "num_experts_per_tok", None)
        cost = 0.0
        for name, module in self.twin.get_submodule(path).named_modules():
            for weight in module.parameters(recurse=False):
                if isinstance(module, nn.Embedding):
                    cost += _LOOKUP_COST * weight.numel()
                elif isinstance(chosen, int) and weight.dim() == 3 and name.endswith("experts"):
                    cost += chosen * weight[0].numel()
                else:
                    cost += weight.numel()
        return cost


def _text_config(model: nn.Module) -> Any:
    return next(iter(pretrained_models_in(model).values())).config.get_text_config()


def _stack_of(model: nn.Module) -> list[str]:
    name = type(model).__name__
    if not blocks_of(model) or backbone_of(model) is model:
        raise TypeError(
            f"split takes a causal language model of transformers, got a {name}; for any other, "
            "make a Stage of each part"
        )
    paths = dict.fromkeys(path.rpartition(".")[0] for path in blocks_of(model))
    stacks: dict[str, Any] = {path: model.get_submodule(path) for path in paths}
    if len(stacks) > 1:  # Such as a vision tower's.
        layers = getattr(_text_config(model), "num_hidden_layers", None)
        stacks = {path: stack for path, stack in stacks.items() if len(stack) == layers}
    if len(stacks) != 1:
        raise ValueError(f"a {name} has no one stack of blocks to cut; it has {', '.join(paths)}")
    [(path, stack)] = stacks.items()
    return [joined(path, index) for index in stack._modules]


def _twin_of(model: nn.Module) -> nn.Module:
    memo: dict[int, Any] = {id(b): torch.empty_like(b, device="meta") for b in model.buffers()}
    for weight in model.parameters():
        on_meta = torch.empty_like(weight, device="meta")
        memo[id(weight)] = nn.Parameter(on_meta, weight.requires_grad)
    return copy.deepcopy(model, memo)


def _parts_of(module: nn.Module, path: str, blocks: list[str]) -> Iterator[str]:
    for name, child in module._modules.items():
        inner = joined(path, name)
        if child is None or inner in blocks or next(child.parameters(), None) is None:
            continue
        if is_within(blocks[0], inner) or type(child).forward is nn.Module.forward:
            yield from _parts_of(child, inner, blocks)
        else:
            yield inner


class _Reached(BaseException):
    """Ends the probe's forward."""


@torch.no_grad()
def _probe(twin: nn.Module, blocks: list[str], parts: list[str]) -> tuple[set[str], bool]:
    """Which parts run before the first block, and whether they reach its other arguments."""
    called = set()
    others: list[object] = []

    def run_part(path: str, part: nn.Module, *args: Any, **kwargs: Any) -> Any:
        called.add(path)
        return blanks_like(shapes_from(part, args, kwargs), _CPU)

    def run_block(*args: Any, **kwargs: Any) -> None:
        others.extend([args[1:], kwargs | ({} if args else {"hidden_states": None})])
        raise _Reached

    for path, module in twin.named_modules():
        if not any(is_within(path, outer) for outer in (*blocks, *parts)):
            for name, weight in module.named_parameters(recurse=False):
                module._parameters[name] = blanks_like(weight, _CPU)
            for name, buffer in module.named_buffers(recurse=False):
                module._buffers[name] = torch.zeros_like(buffer, device=_CPU)
    stand_ins = {path: StandIn(twin.get_submodule(path), run_block) for path in blocks}
    for path in parts:
        part = twin.get_submodule(path)
        stand_ins[path] = StandIn(part, functools.partial(run_part, path, part))
    with replaced(twin.eval(), stand_ins), contextlib.suppress(_Reached), _CPU:
        twin(input_ids=torch.full((1, 4), 2), use_cache=False)
        raise ValueError("it calls none")
    return called, has_nan(others)
