"""`parallelize_module`: finds the modules that a plan names, checks them, and applies it."""

import difflib
import warnings
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn

from shardwise._checks.optimizers import note_parameters
from shardwise._distributed.mesh import AnyMesh, line_of
from shardwise._dtensor.tensor import DTensor
from shardwise._modules.layers import joined
from shardwise._modules.missing import as_unsplit, is_present
from shardwise._parallelize.tensor_plan import derive_plan, generalised
from shardwise._tensor_parallel.application import Application
from shardwise._tensor_parallel.inputs import watch_inputs
from shardwise._tensor_parallel.replicas import replicate_the_rest
from shardwise._tensor_parallel.styles import ParallelStyle, SequenceParallel, own_style
from shardwise.moe import FusedExperts

Module = TypeVar("Module", bound=nn.Module)

# A weight is large if it has this many elements, or this share of the model's.
_LARGE_ELEMENTS = 2**22
_LARGE_SHARE = 0.05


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
    line = line_of(device_mesh, "parallelize_module")
    has_local_outputs = False
    if parallelize_plan is None:
        with as_unsplit(module):
            steps = list(derive_plan(module, line.size(), sequence_parallel).items())
    elif sequence_parallel:
        raise ValueError(
            "sequence_parallel is for a derived plan; in your own, use SequenceParallel"
        )
    else:
        plan = parallelize_plan if isinstance(parallelize_plan, Mapping) else {"": parallelize_plan}
        with as_unsplit(module):
            steps = [(path, own_style(plan[key])) for key in plan for path in _matches(module, key)]
        has_local_outputs = any(getattr(one, "use_local_output", False) for one in plan.values())
    description = _describe(steps, line.size())
    steps = _checked(module, [step for step in steps if is_present(module, step[0])])

    if parallelize_plan is None and line.get_rank() == 0:
        print(description, flush=True)
    note_parameters(module, "parallelize_module")
    application = Application(module, line, src_data_rank, has_local_outputs)
    for path, style in steps:
        style._apply(module.get_submodule(path), application)
    replicate_the_rest(module, line, src_data_rank)
    if not any(isinstance(one, SequenceParallel) and one.use_local_output for _, one in steps):
        for layer in module.modules():
            if isinstance(layer, FusedExperts):
                layer._ranks_with_one_batch = line
    watch_inputs(module, line, None if parallelize_plan is None else steps, has_local_outputs)
    _warn_of_whole_weights(module)
    return module


def _matches(root: nn.Module, pattern: str) -> list[str]:
    if not isinstance(pattern, str):
        raise TypeError(f"a plan's keys are paths such as 'layers.*.mlp', got {pattern!r}")
    found = {"": root}
    for glob in pattern.split(".") if pattern else ():
        found = {
            joined(path, name): child
            for path, module in found.items()
            for name, child in module._modules.items()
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
    root: nn.Module, steps: list[tuple[str, ParallelStyle]]
) -> list[tuple[str, ParallelStyle]]:
    """Without the steps that reach a shared module a second time."""
    checked = []
    sharders: dict[nn.Module, ParallelStyle] = {}
    for path, style in steps:
        module = root.get_submodule(path)
        where = f"'{path}'" if path else f"this {type(root).__name__}"
        if vars(module).get("_is_fsdp_managed_module"):
            raise ValueError(
                f"{where} is sharded already; call parallelize_module before fully_shard"
            )
        if style._shards_weights:
            if sharders.get(module) == style:
                continue
            if module in sharders or vars(module).get("_is_tensor_parallel"):
                raise ValueError(f"{where} is given a second style, {style}; a layer takes one")
            sharders[module] = style
        try:
            style._check(module)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{where}: {error}") from None
        checked.append((path, style))
    for module in sharders:
        vars(module)["_is_tensor_parallel"] = True
    return checked


def _describe(steps: list[tuple[str, ParallelStyle]], ranks: int) -> str:
    styles: dict[str, set[str]] = {}
    for path, style in steps:
        styles.setdefault(generalised(path, count=1), set()).add(repr(style))
    patterns = ((generalised(path, count=1), path, repr(style)) for path, style in steps)
    rows = dict.fromkeys(
        (pattern if len(styles[pattern]) == 1 else path, style) for pattern, path, style in patterns
    )
    width = max((len(pattern) for pattern, _ in rows), default=0)
    lines = (f"  {pattern:{width}}  {style}" for pattern, style in rows)
    return "\n".join([f"tensor parallelism over {ranks} rank(s):", *lines])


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
