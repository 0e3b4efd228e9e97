"""Builds any causal family of the installed transformers at a tiny size.

Windows, chunks and budgets shrink too, so that a document of a few dozen tokens crosses them.
"""

import copy
import dataclasses

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

CAUSAL_FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY = 320
CONTEXT = 128
THRESHOLD = 12

# For each size, the names that configs have for it.
_SIZES = {
    VOCABULARY: """vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size
        output_vocab_size""",
    CONTEXT: """max_position_embeddings n_positions n_ctx max_seq_len context_length
        max_target_positions""",
    THRESHOLD: """sliding_window sliding_window_size window_size attention_window_size
        keep_window_size floor_scale index_topk indexer_budget local_attention rel_extent
        log_scaling_n_floor""",
    48: """intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_inner dff
        dim_ff feed_forward_size intermediate_size_mlp dense_intermediate_size mlp_dim
        first_dense_intermediate_size mlp_only_intermediate_size encoder_hash_byte_group_vocab
        ngram_vocab_size_base pronunciation_vocab_size shape_vocab_size""",
    32: """hidden_size d_model n_embd emb_dim embedding_size input_embedding_size
        output_embedding_size hidden_size_global backbone_hidden_size out_hidden_size
        pronunciation_embed_dim shape_embed_dim output_proj_dims mm_embed_dim text_hidden_size
        adapter_in_dim adapter_input_size adapter_out_dim
        base_channels output_channels projector_hidden_size""",
    16: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        shared_experts_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size
        q_lora_rank kv_lora_rank o_lora_rank router_hidden_size codebook_size index_head_dim
        indexer_head_dim prompt_mid_dim mamba_d_head mamba_head_dim position_embedding_size
        mm_posemb_size num_position_embeddings""",
    8: """head_dim swa_head_dim dim_head kv_channels attention_head_size v_head_dim
        qk_nope_head_dim qk_rope_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim
        state_size ssm_state_size mamba_d_state chunk_size mamba_chunk_size block_size adapter_rank
        laurel_rank hidden_size_per_layer_input hc_lowrank loop_gate_rank gated_norm_rank
        make_ngram_vocab_size_divisible_by""",
    4: """num_hidden_layers n_layer n_layers num_layers decoder_layers num_decoder_layers
        num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads
        swa_num_attention_heads linear_num_heads linear_num_value_heads mamba_n_heads
        mamba_num_heads num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim
        prompt_length index_block_size""",
    2: """num_key_value_heads swa_num_key_value_heads kv_n_heads linear_num_key_heads
        num_experts_per_tok moe_k moe_topk moe_top_k index_n_heads index_num_heads indexer_n_heads
        index_topk_blocks o_groups zero_expert_num heads_per_ngram split_ngram_parts""",
    1: """encoder_layers num_encoder_layers depth n_group topk_group n_groups first_k_dense_replace
        num_dense_layers num_res_blocks num_global_layers conf_num_hidden_layers""",
}
_TINY = {name: size for size, names in _SIZES.items() for name in names.split()}
_TINY |= {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 0}
# These are set even where the default is None.
_ALWAYS = {
    *("num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "n_group", "topk_group"),
    *("indexer_n_heads", "indexer_head_dim", "indexer_budget", "log_scaling_n_floor"),
}

_HYBRID = {"layer_types": 2 * ["linear_attention", "full_attention"]}
_DOTS3 = {
    **{f"swa_{name}": 4 for name in ("num_attention_heads", "num_key_value_heads")},
    **{f"swa_{name}": 8 for name in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")},
    **{f"swa_{name}": 16 for name in ("head_dim", "q_lora_rank", "kv_lora_rank")},
}
_GEMMA3N = {"layer_types": 2 * ["sliding_attention", "full_attention"], "num_kv_shared_layers": 2}
_GEMMA4 = {"global_head_dim": 16}
_INKLING2 = {"n_layers_per_attn_res_block": 1}
_LLAMA4 = {"attention_chunk_size": 16}
_QWEN4 = {
    "indexer_kv_heads": 1,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "eos_token_id": 0,
}
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 4,
    "long_factor": [1.0, 2.0, 4.0, 8.0],
}
# What a family needs besides, to be built at all or to use its special parts.
_SETTINGS = {
    "bailing_hybrid": {"layer_group_size": 2},
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [2, 1, 1],
            }
        }
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v4": {"compress_rate_hca": 8},
    # It divides weights by their initial size, so noise would give scores that fp32 cannot follow.
    "dory": {"n_input_layers": 1, "n_output_layers": 1, "initializer_range": 0.2},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {"text_config": _DOTS3, "vision_config": {"pyramid_num_routed": [-1, -1, 4, 4]}},
    "dots3_note_text": _DOTS3,
    "falcon_h1": {"mamba_d_ssm": 32, "ssm_multipliers": [0.5, 0.75, 1.0, 1.25, 1.5]},
    "gemma3n": {"text_config": _GEMMA3N},
    "gemma3n_text": _GEMMA3N,
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _HYBRID,
    "hrm_text": {"num_hidden_layers": 1},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "inkling2_loop_text": _INKLING2 | {"loop_layer_index_start": 1, "loop_layer_index_end": 3},
    "inkling2_text": _INKLING2,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "head_dim": 16,
        "layer_types": 2 * ["sliding_attention", "indexed_attention"],
        "index_compression": 4,
        "index_num_local_tokens": 4,
        "index_num_sink_tokens": 2,
    },
    "lfm2": {"full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": 2 * ["conv", "full_attention"]},
    "llama4": {"text_config": _LLAMA4},
    "llama4_text": _LLAMA4,
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": {"layer_types": 2 * ["full_attention", "indexed_attention"]},
    "ministral": {"head_dim": 8},
    "mllama": {"text_config": {"cross_attention_layers": [1]}},
    "phi3": {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": THRESHOLD},
    "phi4_multimodal": {
        "audio_config": {
            "num_blocks": 1,
            "nemo_conv_channels": 32,
            "ext_pw_out_channel": 32,
            "depthwise_separable_out_channel": 32,
        }
    },
    "qwen4_exp": {"text_config": _QWEN4},
    "qwen4_exp_text": _QWEN4,
    "reformer": {
        "axial_pos_embds": False,
        "attn_layers": 2 * ["local"],
        "local_attn_chunk_length": 1,
    },
    "rwkv": {"rescale_every": 2},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": 2 * ["linear_attention", "hybrid"]},
    "zamba2": {"layers_block_type": 2 * ["linear_attention", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(family, **changes):
    settings = copy.deepcopy(_SETTINGS.get(family, {})) | changes
    kind = transformers.CONFIG_MAPPING[family]
    return kind(**shrunk(kind, settings))


def tiny_model(family, **changes):
    """In fp32, without dropout, and the same each time. `changes` go to its config."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        tiny_config(family, **changes), dtype=torch.float32
    )
    return with_noise(model)


@torch.no_grad()
def with_noise(model):
    """Zero biases and unit norms would hide mistakes."""
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.add_(torch.randn_like(weight), alpha=0.1)
    return model


def shrunk(kind, settings):
    """The arguments for a config of this class."""
    arguments = {}
    for field in dataclasses.fields(kind):
        name, default = field.name, field.default
        if name in _TINY and (isinstance(default, int | list) or name in _ALWAYS):
            arguments[name] = _TINY[name]
        elif any(word in name for word in ("drop", "jitter")) and isinstance(default, float):
            arguments[name] = 0.0
        elif name == "is_decoder":
            arguments[name] = True
    if "kv_lora_rank" in arguments:  # Latent attention has keys for every head.
        arguments["num_key_value_heads"] = _TINY["num_attention_heads"]
    for name in kind.sub_configs:
        inner = getattr(kind(), name)
        if inner is not None and settings.get(name, {}) is not None:
            settings = settings | {name: shrunk(type(inner), settings.get(name, {}))}
    return arguments | settings
