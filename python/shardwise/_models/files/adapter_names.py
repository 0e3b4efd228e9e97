"""What peft calls the weights of a model with LoRA adapters, in memory and in files."""

import re

from torch import nn

PEFT_PREFIX = "base_model.model."
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta.default"

_WRAPPERS = re.compile(
    r"\.(base_layer|token_adapter|original_module|modules_to_save(\.default)?)\b"
)


def is_adapter(key: str) -> bool:
    """Whether peft has added this weight to the model."""
    return any(part in key for part in (".lora_", ".trainable_tokens_", ".modules_to_save."))


def unwrapped_name(key: str) -> str:
    """What a weight, or peft's trainable copy of it, is called in the model without adapters."""
    return _WRAPPERS.sub("", key)


def keys_in_adapter_file(model: nn.Module) -> dict[str, str]:
    """Maps each key that peft would save to its key in `model`, trained biases and layers too."""
    from peft import get_peft_model_state_dict

    keys = {tensor.detach(): key for key, tensor in model.state_dict().items()}
    state = {key: tensor for tensor, key in keys.items()}
    stored = get_peft_model_state_dict(model, state, save_embedding_layers=False)
    return {PEFT_PREFIX + name: keys[tensor] for name, tensor in stored.items()}
