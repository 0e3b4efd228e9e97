"""`parallelize_module`: finds the modules that a plan names, checks them, and applies it."""

import difflib
import warnings
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn

from shardwise._checks.hooks import forward_check, watch
from shardwise._checks.optimizers import note_parameters
from shardwise._compat import child_table
from shardwise._distributed.mesh import AnyMesh, mesh_1d
from shardwise._dtensor.tensor import DTensor
from shardwise._fsdp.module import IS_SHARDED
from shardwise._models.structure import describe
from shardwise._nn.changes import Change, Patch
from shardwise._nn.compiled import CompilableBlock
from shardwise._nn.layers import base_of
from shardwise._nn.missing import as_unsplit, present
from shardwise._nn.paths import generalised, joined
from shardwise._nn.saving import save_whole
from shardwise._parallelize.tensor_plan import derive_plan
from shardwise._tensor_parallel.input_checks import watch_inputs
from shardwise._tensor_parallel.plan_context import PlanContext
from shardwise._tensor_parallel.replicas import replicate_the_rest, share_random_numbers
from shardwise._tensor_parallel.styles import ParallelStyle, SequenceParallel, own_style
from shardwise._utils.text import table
from shardwise.moe import FusedExperts

Module = TypeVar("Module", bound=nn.Module)

# A weight is large if it has this many elements, or this share of the model's.
_LARGE_ELEMENTS = 2**22
_LARGE_SHARE = 0.05

_HAS_STYLE = "_shardwise_has_style"  # Marks a layer whose weights a style has split.


def parallelize_module(
    module: Module,
    device_mesh: AnyMesh | None = None,
    parallelize_plan: object | Mapping[str, object] | None = None,
    *,
    src_data_rank: int | None = 0,
    sequence_parallel: bool = False,
) -> Module:
    """Splits the weights of `module` over a 1-D mesh, in place. Collective.

    All ranks then pass the same inputs, and get the results of one device as DTensors. Call it
    before `fully_shard`, and before creating the optimizer.

    Args:
        parallelize_plan: A style, or styles by the paths of submodules, in which each name may be a
            glob. By default a plan is derived from the model, and printed.
        src_data_rank: Whose weights to take. With None, each rank has the same already.
        sequence_parallel: Whether a derived plan splits the sequence between the sublayers.
    """
    mesh = mesh_1d(device_mesh, "parallelize_module")
    description = describe(module)
    has_local_outputs = False
    if parallelize_plan is None:
        derived = derive_plan(description, mesh.size(), sequence_parallel)
        spread = [path for path, one in present(module, derived).items() if _is_distributed(one)]
        steps = [(path, style) for path, style in derived.items() if path not in spread]
    elif sequence_parallel:
        raise ValueError(
            "sequence_parallel is for a derived plan; in your own, use SequenceParallel"
        )
    else:
        plan = parallelize_plan if isinstance(parallelize_plan, Mapping) else {"": parallelize_plan}
        with as_unsplit(module):
            steps = [(path, own_style(plan[key])) for key in plan for path in _matches(module, key)]
        has_local_outputs = any(getattr(one, "use_local_output", False) for one in plan.values())
    summary, layers = _summary(steps, mesh.size()), present(module, dict(steps))

    with Patch() as patch:
        steps = _checked(module, [step for step in steps if step[0] in layers], patch)
        if parallelize_plan is None and mesh.get_rank() == 0:
            print(summary, flush=True)
        note_parameters(module, "parallelize_module")
        context = PlanContext(module, mesh, src_data_rank, has_local_outputs, patch)
        for path, style in steps:
            style._apply_to(layers[path], context)
        if not any(isinstance(one, SequenceParallel) and one.use_local_output for _, one in steps):
            for layer in filter(_is_distributed, module.modules()):
                patch.set(layer, "_ranks_with_one_batch", mesh)

        for block in present(module, description.blocks).values():
            if not isinstance(block, CompilableBlock):
                patch.mix_in(block, CompilableBlock)

        backbone = module.get_submodule(description.backbone)
        replicate_the_rest(module, mesh, src_data_rank)
        share_random_numbers(backbone, mesh, patch)
        change = Change("parallelize_module", f"{len(steps)} styles", mesh, shares_batch=True)
        select = watch_inputs(module, None if parallelize_plan is None else steps, context)
        save_whole(module, patch)
        watch(module, patch)
        # The model gets the labels too, but a wrapper may bypass its hooks.
        for path in dict.fromkeys(["", description.backbone]):
            check = forward_check(module, change, select)
            patch.pre_hook(module.get_submodule(path), check, with_kwargs=True, prepend=True)
        patch.keep(module, change)
    _warn_of_whole_weights(module)
    return module


def _is_distributed(layer: nn.Module) -> bool:
    return isinstance(base_of(layer), FusedExperts)


def _matches(root: nn.Module, pattern: str) -> list[str]:
    if not isinstance(pattern, str):
        raise TypeError(f"a plan's keys are paths such as 'layers.*.mlp', got {pattern!r}")
    found = {"": root}
    for glob in pattern.split(".") if pattern else ():
        found = {
            joined(path, name): child
            for path, module in found.items()
            for name, child in child_table(module).items()
            if child is not None and fnmatchcase(name, glob)
        }
    if not found:
        paths = dict.fromkeys(generalised(path) for path, _ in root.named_modules())
        nearest = difflib.get_close_matches(pattern, paths, n=1, cutoff=0.4)
        raise ValueError(
            f"the plan's pattern {pattern!r} matches no module of this {type(root).__name__}"
            + (f"; did you mean {nearest[0]!r}?" if nearest else "")
        )
    return list(found)


def _checked(
    root: nn.Module, steps: list[tuple[str, ParallelStyle]], patch: Patch
) -> list[tuple[str, ParallelStyle]]:
    """Returns the checked steps, less those that reach a shared module a second time."""
    checked = []
    sharders: dict[nn.Module, ParallelStyle] = {}
    for path, style in steps:
        module = root.get_submodule(path)
        where = f"'{path}'" if path else f"this {type(root).__name__}"
        if vars(module).get(IS_SHARDED):
            raise ValueError(
                f"{where} is sharded already; call parallelize_module before fully_shard"
            )
        if style._shards_weights:
            if sharders.get(module) == style:
                continue
            if module in sharders or vars(module).get(_HAS_STYLE):
                raise ValueError(f"{where} is given a second style, {style}; a layer takes one")
            sharders[module] = style
        try:
            style._check(module)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{where}: {error}") from None
        checked.append((path, style))
    for module in sharders:
        patch.set(module, _HAS_STYLE, True)
    return checked


def _summary(steps: list[tuple[str, ParallelStyle]], ranks: int) -> str:
    styles: dict[str, set[str]] = {}
    for path, style in steps:
        styles.setdefault(generalised(path, count=1), set()).add(repr(style))
    patterns = ((generalised(path, count=1), path, repr(style)) for path, style in steps)
    rows = dict.fromkeys(
        (pattern if len(styles[pattern]) == 1 else path, style) for pattern, path, style in patterns
    )
    lines = table([(f"  {pattern}", style) for pattern, style in rows])
    return f"tensor parallelism over {ranks} rank(s):\n{lines}".rstrip()


def _warn_of_whole_weights(module: nn.Module) -> None:
    limit = min(_LARGE_ELEMENTS, _LARGE_SHARE * sum(p.numel() for p in module.parameters()))
    whole = dict.fromkeys(
        f"{generalised(name)} {list(weight.shape)}"
        for name, weight in module.named_parameters()
        if weight.dim() > 1 and weight.numel() >= limit and not isinstance(weight, DTensor)
    )
    if whole:
        warnings.warn(
            f"these large weights stay whole on every rank: {', '.join(whole)}; to split one, give "
            "its layer a style in the plan",
            stacklevel=3,
        )
