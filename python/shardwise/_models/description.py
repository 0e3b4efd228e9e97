"""What a model is made of, as plain data. Every feature that needs to know reads it here."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from shardwise._models.families import Family
from shardwise._models.vision import Vision
from shardwise._nn.changes import Change
from shardwise._nn.paths import generalised, is_within
from shardwise._utils.text import table

ops = torch.ops.shardwise


class Linear(NamedTuple):
    inputs: int
    outputs: int
    is_router: bool
    has_usual_shapes: bool  # Whether it maps rows of `inputs` to one tensor of `outputs`.
    is_plain: bool  # Whether it computes its product and adds its bias, and does nothing else.
    split: str | None  # "column", "row" or "gathered", if the model has its own plan for it.


class Attention(NamedTuple):
    heads: int | None
    head_size: int | None
    rotates_halves: bool  # Whether its Python module defines Llama's rotary embedding.
    rotates_part: bool  # Whether that leaves alone the features for which there is no angle.
    caps_scores: bool  # Whether its eager attention is the usual one, with soft-capping.


class Norm(NamedTuple):
    epsilon: str  # The name of the attribute that has it.
    offset: float = 0.0  # This is added to the weight, as in Gemma.
    is_centered: bool = False  # Whether it is a LayerNorm, and not an RMSNorm.

    def apply(self, module: Any, x: torch.Tensor) -> Any:
        """Runs the kernel with the module's weights."""
        eps = getattr(module, self.epsilon)
        if not self.is_centered:
            return ops.rms_norm(x, module.weight, eps, self.offset)
        bias = getattr(module, "bias", None)
        return ops.layer_norm(x, module.weight, bias if torch.is_tensor(bias) else None, eps)


class Mlp(NamedTuple):
    layers: tuple[str, ...]  # The names of its gate, up and down projections.
    approximate: str | None = None  # As for `F.gelu`, or None if it gates with SiLU.

    def gated(self, gates: torch.Tensor, ups: torch.Tensor) -> Any:
        if self.approximate is None:
            return ops.swiglu(gates, ups)
        return ops.gelu(gates, ups, approximate=self.approximate)

    def by_aten(self, gates: torch.Tensor) -> torch.Tensor:
        return F.gelu(gates, approximate=self.approximate) if self.approximate else F.silu(gates)


class Experts(NamedTuple):
    stacks: dict[str, tuple[int, ...]]  # The shapes of its weights with a matrix for each expert.
    is_routed: bool  # Whether a router picks among them, as it does not among shared experts.
    routers: list[str]  # The paths of its routers that have a weight but are not linear layers.
    obstacle: str | None  # Why these are not stacked SwiGLU experts, as the end of a sentence.


@dataclass(frozen=True)
class Description:
    """What `describe` returns. Modules go by their paths, as if no pipeline had split the model.

    Attributes:
        classes: The name of each module's class.
        backbone: The innermost model of transformers that has all blocks, or else the model. Its
            hooks run in every forward, whereas a wrapper may call an outer `forward` directly.
        blocks: The repeated layers.
        stacks: The lists that hold the blocks. The `decoder` is the language model's, and any
            others are encoders.
        vision: The parts through which it sees pictures, if it does.
        adapters: For each adapted linear layer, whether that adds scale * up(down(dropout(x))).
        norms, mlps: What each computes, or None if no kernel does the same.
        gelus: For each activation module so named, its `approximate`, or None if it is no GELU.
        heads: All output layers. A model of transformers names its `head` and `token_embedding`.
        tied: For each further name of a weight, the one under which it is stored.
        float32_weights: The weights that stay in fp32 when the others are cast.
        quantizable: The linear layers of the blocks whose weights only their own product reads.
        arguments: The names of the forward's arguments.
        width: The hidden size, which is that of the activations between the blocks.
        is_causal: Whether its attention modules call themselves causal, or None if none says.
        is_encoder: Whether its config could make it a decoder, and does not.
        balancing_loss: The coefficient of its routers' loss, or None if it has no such loss.
        is_balanced: Whether its config has that loss switched on.
        context_obstacle: Why its attention cannot be replaced, as the end of a sentence.
        changes: What has been applied to each module, and what has not, with the reason.
    """

    classes: dict[str, str]
    is_pretrained: bool
    family: Family
    backbone: str
    blocks: list[str]
    stacks: list[str]
    decoder: str | None
    vision: Vision | None
    linears: dict[str, Linear]
    adapters: dict[str, bool]
    attention: dict[str, Attention]
    norms: dict[str, Norm | None]
    mlps: dict[str, Mlp | None]
    gelus: dict[str, str | None]
    experts: dict[str, Experts]
    embeddings: list[str]
    token_embedding: str | None
    heads: list[str]
    head: str | None
    tied: dict[str, str]
    float32_weights: list[str]
    quantizable: list[str]
    arguments: list[str]
    width: int
    is_causal: bool | None
    is_encoder: bool
    context_length: int | None
    layer_drop: dict[str, float]
    experts_per_token: int | None
    has_router_logits: bool
    balancing_loss: float | None
    is_balanced: bool
    context_obstacle: str | None
    changes: list[tuple[str, Change]]

    @property
    def name(self) -> str:
        return self.classes[""]

    @property
    def routed_experts(self) -> dict[str, Experts]:
        return {path: experts for path, experts in self.experts.items() if experts.is_routed}

    @property
    def text_blocks(self) -> list[str]:
        """The blocks that every token passes."""
        language = self.vision.language[0] if self.vision else ""
        return [path for path in self.blocks if is_within(path, language)]

    @property
    def quantization_obstacle(self) -> str | None:
        """Why its frozen weights cannot be quantised, as the end of a sentence."""
        if not self.adapters:
            return "has no adapters on linear layers; add those first"
        for path in self.quantizable:
            if not self.adapters.get(path, True):
                return f"has an adapter on {path} that reads the frozen weight, as DoRA does"
        return None

    def __str__(self) -> str:
        groups: dict[tuple[str, str, str], list[str]] = {}
        for label, path, text in self._rows():
            # A change that many kinds of module have had takes one line for all.
            pattern = "" if label == "applied" else generalised(path)
            groups.setdefault((label, pattern, text), []).append(path)
        rows = [(f"  {label}", _where(paths), text) for (label, _, text), paths in groups.items()]
        facts = [{True: "causal", False: "not causal", None: ""}[self.is_causal]]
        taken = [name for name in ("position_ids", "attention_mask") if name in self.arguments]
        facts += [f"takes {' and '.join(taken)}"] if taken else []
        facts += [f"up to {self.context_length} positions"] if self.context_length else []
        return "\n".join([", ".join(filter(None, [self.name, *facts])), table(rows)]).rstrip()

    def _rows(self) -> Iterator[tuple[str, str, str]]:
        def row(label: str, path: str, *facts: object) -> tuple[str, str, str]:
            return label, path, ", ".join([self.classes[path], *map(str, filter(None, facts))])

        yield from (row("embedding", path) for path in self.embeddings)
        if self.vision is None:
            yield from (row("encoder", s) for s in self.stacks if self.decoder not in (None, s))
        else:
            yield from (row("encoder", path) for path in self.vision.encoders)
            yield from (row("projector", path) for path in self.vision.projectors)
        yield from (row("block", path) for path in self.blocks)
        for path, (heads, size, rotates, *_) in self.attention.items():
            sizes = heads and f"{heads} heads", size and f"head size {size}"
            yield row("attention", path, *sizes, rotates and "rotary")
        for path, norm in self.norms.items():
            yield row("norm", path, norm and not norm.is_centered and "RMS")
        for path, mlp in self.mlps.items():
            yield row("MLP", path, mlp and ("GeGLU" if mlp.approximate else "SwiGLU"))
        for path, (stacks, *_, obstacle) in self.experts.items():
            counts = (f"{count} stacked" for count in {shape[0] for shape in stacks.values()})
            yield row("experts", path, *counts, not obstacle and "SwiGLU")
        yield from (row("head", path) for path in self.heads)
        yield from (("tied", name, f"to {source}") for name, source in self.tied.items())
        for path, change in sorted(self.changes, key=lambda entry: not entry[1].is_applied):
            text = change.name + (f" over {change.mesh.size()} rank(s)" if change.mesh else "")
            text += f": {change.detail}" if change.detail else ""
            yield "applied" if change.is_applied else "not applied", path, text


def _where(paths: list[str]) -> str:
    if len(paths) == 1:
        return paths[0] or "(the model)"
    first, *others = dict.fromkeys(map(generalised, paths))
    return f"{first}{' and others' if others else ''} ({len(paths)})"
