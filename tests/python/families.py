"""Small models of many families, and their comparison with a parallel twin."""

import copy
import warnings

import torch
import transformers

import shardwise as sw
from models import VOCABULARY, relative_error
from shardwise._nn.missing import present

COMMON = {
    "vocab_size": VOCABULARY,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 64,
}
GATED = {"intermediate_size": 71, "num_key_value_heads": 2, "head_dim": 8}
EXPERTS = GATED | {"intermediate_size": 32, "moe_intermediate_size": 32, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": GATED | {"tie_word_embeddings": True},
    "qwen3": GATED,
    "qwen2": GATED,
    "mistral": GATED | {"sliding_window": 5},
    "gemma2": GATED
    | {"sliding_window": 5, "attn_logit_softcapping": 0.05, "attn_implementation": "eager"},
    "gemma3_text": GATED
    | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "olmo2": GATED,
    "phi": {"intermediate_size": 71},
    "phi3": {"intermediate_size": 71, "num_key_value_heads": 2},
    "gpt2": {"n_inner": 71},
    "gpt_neox": {"intermediate_size": 71},
    "gpt_bigcode": {},
    "gptj": {"rotary_dim": 4},
    "opt": {"ffn_dim": 71, "word_embed_proj_dim": 48},
    "bloom": {},
    "falcon": {"new_decoder_architecture": True, "num_kv_heads": 3},
    "mixtral": EXPERTS | {"num_local_experts": 3},
    "qwen3_moe": EXPERTS | {"num_experts": 5},
    "olmoe": EXPERTS | {"num_experts": 4},
    "deepseek_v3": {
        "intermediate_size": 71,
        "num_key_value_heads": 6,
        "q_lora_rank": 12,
        "kv_lora_rank": 12,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 4,
        "v_head_dim": 8,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 16,
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "num_experts_per_tok": 2,
    },
}


def model_of(family, **changes):
    torch.manual_seed(0)
    settings = COMMON | FAMILIES.get(family, GATED) | changes
    implementation = settings.pop("attn_implementation", None)
    config = transformers.AutoConfig.for_model(family, **settings)
    for key, rate in config.to_dict().items():
        if "drop" in key and isinstance(rate, float) and key not in changes:
            setattr(config, key, 0.0)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=implementation
    )
    with torch.no_grad():  # Zero biases and unit norms would hide mistakes.
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.05)
    return model


def twins(family, **changes):
    reference = model_of(family, **changes)
    return reference, copy.deepcopy(reference)


def blocks_of(model):
    return present(model, sw.describe(model).blocks)


def tokens(length=13, samples=2, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(VOCABULARY, (samples, length), generator=generator)


def assert_close_gradients(model, reference, tolerance=1e-4):
    """A gradient that is zero but for rounding, as a key's bias has, is held to the largest."""
    largest = max(q.grad.norm() for q in reference.parameters() if q.grad is not None)
    rounding = 4 * torch.finfo(torch.float32).eps * largest
    for (name, p), q in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert (p.grad is None) == (q.grad is None), name
        if q.grad is not None:
            assert type(p.grad) is type(p.detach()), name
            assert getattr(p.grad, "placements", None) == getattr(p, "placements", None), name
            whole = p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad
            assert (whole.cpu() - q.grad).norm() <= max(tolerance * q.grad.norm(), rounding), name


def assert_close_and_update(model, reference, optimizers):
    assert_close_gradients(model, reference)
    norms = [sw.clip_grad_norm_(one.parameters(), 0.1).cpu() for one in (model, reference)]
    assert relative_error(*norms) < 1e-5
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def assert_same_step(model, reference, may_fall_back=False, **inputs):
    inputs = {"input_ids": tokens(), "use_cache": False} | inputs
    inputs.setdefault("labels", inputs["input_ids"])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore" if may_fall_back else "error", ".*no sharding rule")
        outputs = [one(**inputs) for one in (model, reference)]
        for one, output in zip((model, reference), outputs, strict=True):
            one.zero_grad()
            output.loss.backward()
    assert relative_error(outputs[0].loss, outputs[1].loss) < 1e-5
    assert relative_error(outputs[0].logits, outputs[1].logits) < 1e-4
    assert_close_gradients(model, reference)
    return outputs[0]
