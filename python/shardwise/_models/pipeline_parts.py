"""Where a model can be cut, as its structure and the start of a forward show it."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardwise import _C
from shardwise._compat import buffer_table, child_table, parameter_table
from shardwise._models.description import Description
from shardwise._models.files.adapter_names import unwrapped_name
from shardwise._models.stubs import Stub, has_nan, placeholders_like, shapes_from
from shardwise._nn.changes import Patch
from shardwise._nn.paths import is_within, joined

_CPU = torch.device("cpu")
# Costs for each weight, where one in a matrix product costs 1. A lookup is not free because
# backward fills the table's whole gradient, and a block also has attention, norms and activations.
_LOOKUP_COST = 0.1
_BLOCK_COST = 1.15


@dataclass(frozen=True)
class Parts:
    """The blocks of a language model, and the largest modules with weights that are in none.

    Attributes:
        meta_model: A copy of the model on the meta device.
        blocks: The paths of the blocks, in order.
        prologue: The parts that run before the first block, such as the embedding, and
            those for pictures.
        epilogue: All others, such as the head.
        fed: How many of the first blocks get something from the prologue.
    """

    description: Description
    meta_model: nn.Module
    blocks: list[str]
    prologue: list[str]
    epilogue: list[str]
    fed: int

    @classmethod
    def of(cls, model: nn.Module, description: Description) -> "Parts":
        name, stack = description.name, description.decoder
        if not description.backbone:
            raise TypeError(
                f"split takes a causal language model of transformers, got a {name}; for any "
                "other, make a Stage of each part"
            )
        if stack is None:
            stacks = ", ".join(description.stacks)
            raise ValueError(f"a {name} has no one stack of blocks to cut; it has {stacks}")
        blocks = [joined(stack, index) for index in child_table(model.get_submodule(stack))]
        meta_model = _on_meta(model)
        parts = list(_parts_of(meta_model, "", blocks))
        try:
            called, feeds_all = _probe(meta_model, blocks, parts)
        except Exception as error:
            raise ValueError(
                f"a {name} cannot be split, since its forward does not reach the first block "
                f"without its weights ({error}); make a Stage of each part yourself"
            ) from error
        vision = description.vision
        called.update(filter(vision.has, parts) if vision else ())
        fed = len(blocks) if feeds_all else 1 + (vision.deepstack if vision else 0)
        prologue, epilogue = ([p for p in parts if (p in called) == side] for side in (True, False))
        return cls(description, meta_model, blocks, prologue, epilogue, fed)

    def costs(self, vision_share: float | None = None) -> list[float]:
        """Estimates each block's cost. The first includes the prologue, the last the epilogue.

        Args:
            vision_share: The work for pictures, over that of all blocks. By default each weight
                for pictures counts once for each token.
        """
        costs = [_BLOCK_COST * self._cost_of(block) for block in self.blocks]
        prologue, vision = self.prologue, self.description.vision
        if vision is not None and vision_share is not None:
            costs[0] += vision_share * sum(costs)
            prologue = [path for path in prologue if not vision.has(path)]
        costs[0] += sum(map(self._cost_of, prologue))
        costs[-1] += sum(map(self._cost_of, self.epilogue))
        return costs

    def even_stages(
        self, placement: Sequence[int], vision_share: float | None = None
    ) -> list[range]:
        """The fed blocks stay together if they can, or a second stage would run the prologue."""
        costs = self.costs(vision_share)
        spare = self.fed - 1 if len(costs) - self.fed + 1 >= len(placement) else 0
        ranges = _C.stage_ranges([sum(costs[: spare + 1]), *costs[spare + 1 :]], placement, None)
        return _C.stage_ranges(costs, placement, [one.start + spare for one in ranges[1:]])

    def paths_of(self, blocks: range) -> list[str]:
        """The modules of a stage that has these blocks."""
        prologue = self.prologue if blocks.start < self.fed else []
        epilogue = self.epilogue if blocks.stop == len(self.blocks) else []
        return [*prologue, *self.blocks[blocks.start : blocks.stop], *epilogue]

    def _cost_of(self, part: str) -> float:
        chosen, cost = self.description.experts_per_token, 0.0
        for name, weight in self.meta_model.get_submodule(part).named_parameters(part):
            path = unwrapped_name(name).rpartition(".")[0]
            if path in self.description.embeddings:
                cost += _LOOKUP_COST * weight.numel()
            elif chosen and weight.dim() == 3 and path in self.description.routed_experts:
                cost += chosen * weight[0].numel()
            else:
                cost += weight.numel()
        return cost


def _on_meta(model: nn.Module) -> nn.Module:
    memo: dict[int, Any] = {id(b): torch.empty_like(b, device="meta") for b in model.buffers()}
    for weight in model.parameters():
        on_meta = torch.empty_like(weight, device="meta")
        memo[id(weight)] = nn.Parameter(on_meta, weight.requires_grad)
    return copy.deepcopy(model, memo)


def _parts_of(module: nn.Module, path: str, blocks: list[str]) -> Iterator[str]:
    for name, child in child_table(module).items():
        inner = joined(path, name)
        if child is None or inner in blocks or next(child.parameters(), None) is None:
            continue
        if is_within(blocks[0], inner) or type(child).forward is nn.Module.forward:
            yield from _parts_of(child, inner, blocks)
        else:
            yield inner


class _OnCpu(nn.Module):
    """A model of transformers would name the device of its first weight, which is meta."""

    device = _CPU


class _Reached(BaseException):
    """Ends the probe's forward."""


@torch.no_grad()
def _probe(meta_model: nn.Module, blocks: list[str], parts: list[str]) -> tuple[set[str], bool]:
    """Runs a forward up to the first block, and returns the parts that it has called.

    Also returns whether their results reach any argument of the block but the hidden states.
    """
    called = set()
    others: list[object] = []

    def run_part(path: str, part: nn.Module, *args: Any, **kwargs: Any) -> Any:
        called.add(path)
        return placeholders_like(shapes_from(part, args, kwargs), _CPU)

    def run_block(*args: Any, **kwargs: Any) -> None:
        others.extend([args[1:], kwargs | ({} if args else {"hidden_states": None})])
        raise _Reached

    for path, module in meta_model.named_modules():
        if not any(is_within(path, outer) for outer in (*blocks, *parts)):
            for name, weight in module.named_parameters(recurse=False):
                parameter_table(module)[name] = placeholders_like(weight, _CPU)
            for name, buffer in module.named_buffers(recurse=False):
                buffer_table(module)[name] = torch.zeros_like(buffer, device=_CPU)
    stubs = {path: Stub(meta_model.get_submodule(path), run_block) for path in blocks}
    for path in parts:
        part = meta_model.get_submodule(path)
        stubs[path] = Stub(part, functools.partial(run_part, path, part))
    with Patch() as patch, contextlib.suppress(_Reached), _CPU:
        for module in meta_model.modules():
            if isinstance(getattr(type(module), "device", None), property):
                patch.mix_in(module, _OnCpu)
        patch.replace(meta_model.eval(), stubs)
        meta_model(input_ids=torch.full((1, 4), 2), use_cache=False)
        raise ValueError("it calls none")
    return called, has_nan(others)
