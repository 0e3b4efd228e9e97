"""`describe`: finds the parts of a model from its structure, and has trials confirm them."""

import contextlib
import inspect
import re
import statistics
import sys
from collections.abc import Collection, Sequence
from typing import Any

from torch import nn

from shardwise import _compat
from shardwise._models import families, trials
from shardwise._models.description import Attention, Description, Experts, Linear, Mlp
from shardwise._models.files.adapter_names import unwrapped_name
from shardwise._models.vision import find_vision
from shardwise._nn.changes import changes_of
from shardwise._nn.layers import LinearShape, SelfShardingLayer, base_of, has_linear_forward
from shardwise._nn.missing import as_unsplit
from shardwise._nn.paths import generalised, is_within, joined, parent_of
from shardwise._nn.subclasses import global_of, original_class
from shardwise._utils.text import listed

Modules = dict[str, Any]  # By path.

_TABLES = nn.Embedding, nn.EmbeddingBag


def describe(model: nn.Module) -> Description:
    """What `model` is made of, what has been applied to it, and why something has not.

    Print it for a summary. It reads no weight, changes nothing and does not communicate, so the
    model may be sharded or on the meta device.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a model, as an nn.Module, got a {type(model).__name__}")
    with as_unsplit(model):
        return _describe(model)


def _describe(model: nn.Module) -> Description:
    modules: Modules = dict(model.named_modules())
    paths = {module: path for path, module in modules.items()}
    layers, pretrained = _layers_among(modules), _pretrained_among(modules)
    outermost = next(iter(pretrained.values()), None)
    config = outermost and (_named_by(outermost.config, "get_text_config") or outermost.config)
    forward = original_class(type(outermost or model)).forward

    # A Sequential counts last, since beside a list of blocks it is likely to be a head.
    searches = (_compat.block_classes(model), nn.ModuleList), ((), nn.ModuleList), ((), nn.Module)
    blocks: list[str] = next(filter(None, (_blocks_of(model, *one) for one in searches)), [])
    holders = [path for path in pretrained if blocks and all(is_within(b, path) for b in blocks)]
    stacks = list(dict.fromkeys(map(parent_of, blocks)))
    # `named_modules` has left out the second path of a shared module.
    modules |= {path: model.get_submodule(path) for path in (*stacks, *blocks)}
    tokens = paths.get(_named_by(outermost, "get_input_embeddings"))
    head = paths.get(_named_by(outermost, "get_output_embeddings"))
    decoder = _decoder_among(stacks, modules, config, tokens)
    vision = find_vision(modules, pretrained, decoder, head)

    tried = trials.Memo()
    linears = _linears_among(layers, pretrained, tried)
    inner = {path for b in blocks or [""] for path, _ in modules[b].named_modules(prefix=b)}
    of_text = {path for path in inner if not (vision and vision.has(path))}
    width = statistics.mode([one.inputs for path, one in linears.items() if path in of_text] or [0])
    attention, mlps = _sublayers_among(layers, linears, tried)
    flags = {getattr(layers[path], "is_causal", None) for path in attention} - {None}
    norms = (path for path, one in layers.items() if families.NORM.search(type(one).__name__))
    adapted = (path for path in linears if modules[path] is not layers[path])
    gelus = (path for path, one in layers.items() if families.GELU.search(type(one).__name__))
    experts = {p: _as_experts(p, layers, width if p in inner else None, tried) for p in layers}
    tables = (path for path, one in modules.items() if isinstance(base_of(one), _TABLES))
    settings, tied = _settings_in(config), _ties_of(model)
    plain = [path for path in linears if blocks and path in inner and linears[path].is_plain]
    to_split = vision.language[:1] if vision else holders
    return Description(
        classes={path: type(module).__name__ for path, module in (modules | layers).items()},
        is_pretrained=bool(pretrained),
        backbone=holders[-1] if holders else "",
        blocks=blocks,
        stacks=stacks,
        decoder=decoder,
        vision=vision,
        linears=linears,
        adapters={path: tried(trials.is_plain_lora, modules[path]) for path in adapted},
        attention=attention,
        norms={path: tried(trials.norm_of, layers[path]) for path in norms},
        mlps=mlps,
        gelus={path: tried(trials.gelu_of, layers[path]) for path in gelus},
        experts={path: found for path, found in experts.items() if found},
        embeddings=[path for path in tables if not path.endswith(".base_layer")],
        token_embedding=tokens,
        heads=[paths[head] for head in dict.fromkeys(_heads_of(model)) if head in paths],
        head=head,
        tied=tied,
        float32_weights=_float32_weights_of(model),
        quantizable=[
            path
            for path in plain
            if not linears[path].is_router
            and _is_quantizable(path, outermost, settings["family"], tied)
        ],
        arguments=list(inspect.signature(forward).parameters),
        width=width,
        is_causal=any(flags) if flags else None,
        context_obstacle=_context_obstacle(modules[to_split[-1]] if to_split else None),
        changes=[(path, change) for path in modules for change in changes_of(modules[path])],
        **settings,
    )


def _decoder_among(
    stacks: list[str], modules: Modules, config: Any, token_embedding: str | None
) -> str | None:
    """The language model's stack is as deep as its config says, and lies beside its embedding."""
    depth = getattr(config, "num_hidden_layers", None)
    found = [path for path in stacks if len(stacks) == 1 or len(modules[path]) == depth]
    if len(found) > 1 and not getattr(config, "is_encoder_decoder", False):
        found = [path for path in found if is_within(token_embedding or "", parent_of(path))]
    return found[0] if len(found) == 1 else None


def _settings_in(config: Any) -> dict[str, Any]:
    """Reads the fields of a description that only the language model's config has."""
    per_token = _first_count(config, ["num_experts_per_tok"])
    return {
        "family": families.FAMILIES.get(getattr(config, "model_type", ""), families.Family()),
        "is_encoder": getattr(config, "is_decoder", None) is False,
        "context_length": _first_count(config, families.CONTEXT_LENGTH),
        "layer_drop": {k: rate for k in families.LAYER_DROP if (rate := getattr(config, k, None))},
        "experts_per_token": per_token,
        "has_router_logits": hasattr(config, "output_router_logits"),
        "balancing_loss": getattr(config, "router_aux_loss_coef", None) if per_token else None,
        "is_balanced": bool(getattr(config, "output_router_logits", False)),
    }


def _layers_among(modules: Modules) -> Modules:
    """Leaves out the insides of adapters, and takes each adapter for the layer that it wraps."""
    adapters = (one for one in modules.values() if base_of(one) is not one)
    inside = {module for adapter in adapters for module in [*adapter.modules()][1:]}
    return {path: base_of(one) for path, one in modules.items() if one not in inside}


def _pretrained_among(modules: Modules) -> Modules:
    """Selects the models of transformers, outermost first, without importing that library."""
    modeling = sys.modules.get("transformers.modeling_utils")
    kind = modeling.PreTrainedModel if modeling else ()
    return {path: module for path, module in modules.items() if isinstance(module, kind)}


def _repeated_in(stack: nn.Module) -> list[nn.Module]:
    """Lists the members of a ModuleList, or those of a Sequential whose class occurs twice.

    A Sequential within a Sequential only groups layers, so it does not count.
    """
    if not isinstance(stack, nn.Sequential):
        return list(stack.children()) if isinstance(stack, nn.ModuleList) else []
    kinds = [type(child) for child in stack if not isinstance(child, nn.Sequential)]
    return [child for child in stack if kinds.count(type(child)) > 1]


def _blocks_of(
    module: nn.Module, declared: Collection[str], holder: type, path: str = ""
) -> list[str]:
    """Finds the outermost repeated modules in a `holder`, of the `declared` classes if any."""
    blocks, repeated = [], _repeated_in(module) if isinstance(module, holder) else []
    for name, child in module.named_children():
        is_block = (
            child in repeated
            and (not declared or type(child).__name__ in declared)
            and getattr(type(child), "forward", None) is not nn.Module.forward
            and (isinstance(module, nn.ModuleList) or bool(_compat.child_table(base_of(child))))
        )
        inner = joined(path, name)
        blocks += [inner] if is_block else _blocks_of(child, declared, holder, inner)
    return blocks


def _linears_among(layers: Modules, pretrained: Modules, tried: trials.Memo) -> dict[str, Linear]:
    splits = {
        generalised(joined(path, pattern)): "column" if "colwise" in style else "row"
        for path, model in pretrained.items()
        for pattern, style in (getattr(model, "tp_plan", None) or {}).items()
        if "colwise" in style or "rowwise" in style
    }
    planned = set(map(parent_of, splits))
    linears = {}
    for path, layer in layers.items():
        if shape := LinearShape.of(layer):
            pattern = generalised(path)
            is_usual = shape.out_dim == 1 or has_linear_forward(layer)
            linears[path] = Linear(
                shape.inputs,
                shape.outputs,
                is_router=bool(families.ROUTER.search(path)) and shape.outputs < shape.inputs,
                has_usual_shapes=is_usual or tried(trials.has_linear_shapes, layer, shape),
                is_plain=is_usual or tried(trials.is_plain_product, layer),
                split=splits.get(pattern, "gathered" if parent_of(pattern) in planned else None),
            )
    return linears


def _first_count(owner: object, names: Sequence[str]) -> int | None:
    values = (getattr(owner, name, None) for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), None)


def _sublayers_among(
    layers: Modules, linears: Collection[str], tried: trials.Memo
) -> tuple[dict[str, Attention], dict[str, Mlp | None]]:
    """Attention knows its heads. An MLP has several linear layers, and no other weights."""
    attention, mlps = {}, {}
    for path, module in layers.items():
        own = [name for name, _ in module.named_children() if joined(path, name) in linears]
        heads = _first_count(module, families.HEAD_COUNT)
        size = _first_count(module, families.HEAD_SIZE)
        # A state-space mixer has heads too, but no such flag, and calls no rotary embedding.
        has_flag = hasattr(module, "is_causal")
        if (heads or size) and (own or has_flag):
            attention[path] = _as_attention(module, heads, size, tried)
        elif len(own) > 1 and all(k.split(".")[0] in own for k, _ in module.named_parameters()):
            mlps[path] = tried(trials.mlp_of, module, own)
    return attention, mlps


def _as_attention(
    module: nn.Module, heads: int | None, size: int | None, tried: trials.Memo
) -> Attention:
    kind = original_class(type(module))
    rotary = global_of(kind, families.ROTARY) if hasattr(module, "is_causal") else None
    rotates = bool(rotary and tried(trials.rotates_halves, rotary[1], 16))
    eager = getattr(module, families.SOFTCAP, None) and global_of(kind, families.EAGER_ATTENTION)
    return Attention(
        heads,
        size,
        rotates_halves=rotates,
        rotates_part=bool(rotary and rotates and tried(trials.rotates_halves, rotary[1], 6)),
        caps_scores=bool(eager and tried(trials.caps_scores, module, eager[1])),
    )


def _as_experts(
    path: str, layers: Modules, width: int | None, tried: trials.Memo
) -> Experts | None:
    """A module holds experts if it is named so, or stacks matrices with a side of `width`."""
    module, parent = layers[path], parent_of(path)
    stacks = {
        name: tuple(weight.shape)
        for name, weight in module.named_parameters(recurse=False)
        if _is_matrix(weight) and weight.dim() == 3 and min(weight.shape[1:]) > 1
        if not hasattr(module, "kernel_size")
    }
    is_routed = path.rpartition(".")[2] == families.EXPERTS or families.GATE_UP in stacks
    if not (is_routed or any(width in shape[1:] for shape in stacks.values())):
        return None
    routers = [
        joined(parent, name)
        for name, sibling in layers[parent].named_children()
        if stacks and families.ROUTER.match(name) and not LinearShape.of(sibling)
        if getattr(_compat.parameter_table(sibling).get("weight"), "ndim", 0) == 2
    ]
    return Experts(stacks, is_routed, routers, _experts_obstacle(module, stacks, tried))


def _experts_obstacle(
    module: nn.Module, stacks: dict[str, tuple[int, ...]], tried: trials.Memo
) -> str | None:
    names = [name for name, _ in module.named_parameters()]
    wanted = families.GATE_UP, families.DOWN
    if set(names) != set(wanted) or len(stacks) != 2:
        return (
            f"has the parameters {listed(names, 4)}, and not just a stacked {' and '.join(wanted)}"
        )
    gate_up, down = (stacks[name] for name in wanted)
    if gate_up != (down[0], 2 * down[2], down[1]):
        return f"has weights of shapes {gate_up} and {down}, and not (E, 2I, H) and (E, H, I)"
    if isinstance(module, SelfShardingLayer):  # Our own layer cannot run without the other ranks.
        return None
    # The real sizes may take seconds and gigabytes, and only code that has stored them needs them.
    sizes = (down[0], 32, 48), down
    if not any(tried(trials.are_swiglu_experts, module, *size) for size in sizes):
        return "does not compute the sum over a token's experts of weight * down(silu(gate) * up)"
    return None


def _named_by(model: Any, method: str) -> Any:
    """Calls an accessor of transformers. Returns None if there is no such part, or several."""
    with contextlib.suppress(AttributeError, NotImplementedError, ValueError):
        return getattr(model, method)()
    return None


def _heads_of(model: nn.Module) -> list[nn.Module]:
    """Finds the output layers by the model's accessor and by name, or else takes its last layer."""
    repeated = (one for stack in model.modules() for one in _repeated_in(stack))
    inner = {module for one in repeated for module in [*one.modules()][1:]}
    outer = {name: one for name, one in model.named_modules() if one not in inner}
    named = (_named_by(one, "get_output_embeddings") for one in outer.values())
    heads = [one for one in named if one is not None]
    heads += [one for name, one in outer.items() if families.HEAD.search(name)]
    if heads or hasattr(model, "get_output_embeddings"):
        return heads
    layers = [one for one in model.modules() if any(map(_is_matrix, one.parameters(False)))]
    is_head = len(layers) > 1 and isinstance(layers[-1], nn.Linear | _compat.Convolution)
    return layers[-1:] if is_head and layers[-1] not in inner else []


def _is_matrix(weight: nn.Parameter) -> bool:
    return not nn.parameter.is_lazy(weight) and weight.ndim > 1


def _ties_of(model: nn.Module) -> dict[str, str]:
    copies = getattr(model, "all_tied_weights_keys", None) or ()
    names: dict[nn.Parameter, list[str]] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        names.setdefault(weight, []).append(name)
    groups = (sorted(group, key=lambda name: name in copies) for group in names.values())
    return {name: source for source, *others in groups for name in others}


def _float32_weights_of(model: nn.Module) -> list[str]:
    patterns = [glob.replace("*", ".*") for glob in _compat.float32_patterns(model)]
    names = (name for name, _ in model.named_parameters())
    return [name for name in names if any(re.search(p, unwrapped_name(name)) for p in patterns)]


def _is_quantizable(path: str, model: Any, family: families.Family, tied: dict[str, str]) -> bool:
    """A model may cast activations to the dtype of a weight that it keeps in fp32, as T5 does."""
    exact = [*_compat.float32_patterns(model), *_compat.unquantized_patterns(model)]
    return (
        path.rpartition(".")[2] not in family.bypassed_layers
        and not any(re.search(glob.replace("*", ".*"), f"{path}.weight") for glob in exact)
        and f"{path}.weight" not in map(unwrapped_name, [*tied, *tied.values()])
    )


def _context_obstacle(backbone: Any) -> str | None:
    if backbone is None:
        return "is not a model of transformers with blocks"
    if not _compat.uses_attention_interface(backbone):
        return (
            "computes attention itself and not through transformers' AttentionInterface, so its "
            "sequence cannot be split; use tensor parallelism or fully_shard"
        )
    if backbone.config.is_encoder_decoder or backbone.config.sub_configs:
        return "has several stacks of blocks, and only one can be split; pass its language model"
    return None
