"""Low-rank adapters, through peft: a recipe's `model.lora`, or those that a checkpoint has."""

import json
import math
import warnings
import zlib
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from shardwise._checkpoint.manifest_file import Manifest
from shardwise._models.adapters import lora_targets
from shardwise._models.adapters.settings import Lora
from shardwise._models.families import GATE_UP
from shardwise._models.files.adapter_names import PEFT_PREFIX, unwrapped_name
from shardwise._models.freezing import modules_among
from shardwise._models.structure import describe
from shardwise._nn.changes import Change, record
from shardwise._utils.input_errors import explained


def config_for(model: PreTrainedModel, settings: Lora, frozen: Collection[str] = ()) -> Any:
    """The layers of the `frozen` weights get no adapters."""
    from peft import LoraConfig

    targets = lora_targets.resolve(describe(model), settings.targets, modules_among(frozen))
    alpha = settings.alpha or 2 * settings.rank
    # Two matrices in one get the rank of two, as peft gives them.
    fused = {
        r".*\." + r"\.".join(name.split(".")[-2:])
        for name in targets.parameters
        if name.endswith(f".{GATE_UP}")
    }
    return LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=model.name_or_path,
        r=settings.rank,
        lora_alpha=alpha,
        lora_dropout=0.0 if targets.parameters else settings.dropout,  # See `add_dropout`.
        target_modules=targets.modules,
        target_parameters=targets.parameters or None,
        rank_pattern=dict.fromkeys(fused, 2 * settings.rank),
        alpha_pattern=dict.fromkeys(fused, 2 * alpha),
    )


def config_in(manifest: Manifest, model: PreTrainedModel) -> Any:
    """The config that gives `model` the adapters of a checkpoint, or None if that has none."""
    if (text := (manifest["transformers"] or {}).get("adapter_config")) is None:
        return None
    from peft import PeftConfig

    config: Any = PeftConfig.from_peft_type(**json.loads(text))
    adapts_only_modules = not getattr(config, "target_parameters", True)
    if adapts_only_modules and any(one.stacks for one in describe(model).experts.values()):
        # peft shortens long lists of paths to names such as down_proj, and when it reads those
        # again it takes them for the experts' too.
        keys = [key.removeprefix(PEFT_PREFIX) for key in manifest["model"] or ()]
        config.target_modules = {
            unwrapped_name(k.split(".lora_")[0]) for k in keys if ".lora_" in k
        }
    return config


def inject(model: PreTrainedModel, config: Any) -> None:
    """Adds the adapters to a model on the meta device, and freezes all other weights."""
    from peft import inject_adapter_in_model
    from peft.tuners.trainable_tokens import TrainableTokensLayer

    with warnings.catch_warnings(), torch.device("meta"), explained("cannot add the adapters"):
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # It finds that out by itself.
        inject_adapter_in_model(config, model)
    record(model, Change("LoRA", "through peft", is_reversible=False))
    for layer in model.modules():
        if isinstance(layer, TrainableTokensLayer):
            # peft keeps these only to undo a merge, and nothing would fill them.
            layer.trainable_tokens_original.clear()


def add_dropout(model: PreTrainedModel, rate: float) -> None:
    """Gives dropout to the adapters that wrap a whole layer.

    peft refuses dropout in a config that also adapts a bare weight, whose input it never sees.
    """
    from peft.tuners.lora import LoraLayer, ParamWrapper

    for layer in model.modules() if rate > 0 else ():
        if isinstance(layer, LoraLayer) and not isinstance(layer, ParamWrapper):
            layer.lora_dropout["default"] = nn.Dropout(rate)


def has_adapters(model: nn.Module) -> bool:
    return hasattr(model, "peft_config")


@torch.no_grad()
def initialise_adapters(model: nn.Module, seed: int) -> None:
    """Draws the adapters from peft's distributions. A seed gives the same on any layout."""
    for name, weight in model.named_parameters():
        if ".lora_" not in name:
            continue
        # Each weight has its own seed, since a pipeline stage has only some of the weights.
        torch.manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        if ".lora_A." in name:
            bound = 1 / math.sqrt(weight.shape[1])
            weight.uniform_(-bound, bound)
        elif ".lora_embedding_B." in name:
            weight.normal_()
        else:
            weight.zero_()
