"""All that Shardwise knows of models by name. To support an odd family, edit this file.

Names only say where to look: what a module computes is found by running it, in `trials.py`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Family:
    """The facts about a family of models that neither its structure nor a trial shows.

    Attributes:
        writes_weights: Whether its forward changes weights in place, so ranks cannot share them.
        settings: Values that its config must have in training and evaluation.
        bypassed_layers: Names of linear layers whose weights it uses without calling them.
    """

    writes_weights: bool = False
    settings: Mapping[str, object] = field(default_factory=dict)
    bypassed_layers: tuple[str, ...] = ()


# By the `model_type` of the language model's config.
FAMILIES = {
    "gemma3n_text": Family(writes_weights=True),  # It clamps AltUp's coefficients.
    # It would scale its weights at each change of mode, and a checkpoint could catch them scaled.
    "rwkv": Family(settings={"rescale_every": 0}),
    **dict.fromkeys(
        ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"),
        Family(bypassed_layers=("out_proj",)),
    ),
}

# Names of classes.
NORM = re.compile(r"Norm(\dd)?$")
GELU = re.compile("gelu", re.IGNORECASE)

# Names of modules and weights.
HEAD = re.compile(r"(^|[._])(heads?|classifier|cls|score|pred|qa_outputs)$")
EMBEDDING = re.compile(r"embed|token|^(wpe|wte|pos|pos_emb)$")
ROUTER = re.compile(r"(^|[._])(gate|router)$")
EXPERTS = "experts"
PROJECTOR = re.compile("project|connector|merger|adapter|aligner|resampler")
AUDIO = re.compile("audio|speech|sound")
# Shapes cannot tell these from a layer that ends a sublayer, if they are square.
INPUT_PROJECTION = re.compile(r"(^|_)(w?[qkv]|query|key|value|gate|up)(_|$)")
# Under Megatron's name for it, a fused weight has each head's query, key and value together.
INTERLEAVED_QKV = "query_key_value"
GATE_UP, DOWN = "gate_up_proj", "down_proj"
# What the matrices of those stacks are called where each expert is a module, as in model files.
UNSTACKED = {GATE_UP: [{"gate_proj", "up_proj"}, {"w1", "w3"}], DOWN: [{"w2"}]}
ELEMENTWISE_MATRICES = ("a_log",)  # Mamba's decay rates.

# Names of functions, in the Python module of a model.
ROTARY = "apply_rotary_pos_emb"
ATTENTION_FUNCTIONS = "ALL_ATTENTION_FUNCTIONS"
EAGER_ATTENTION = "eager_attention_forward"
MASK_FUNCTIONS = (
    "create_bidirectional_mask",
    "create_bidirectional_sliding_window_mask",
    "create_causal_mask",
    "create_chunked_causal_mask",
    "create_sliding_window_causal_mask",
)
BALANCING_LOSS = "load_balancing_loss_func"
ROPE_INDEX = "get_rope_index"

# Names of attributes, of attention modules and of configs. The first that is there counts.
HEAD_SIZE = ("v_head_dim", "head_dim", "head_size", "attention_head_size")
HEAD_COUNT = ("num_heads", "num_attention_heads", "n_heads", "n_head")
CONTEXT_LENGTH = ("max_position_embeddings", "max_seq_len")
SOFTCAP = "attn_logit_softcapping"
LAYER_DROP = ("layerdrop", "decoder_layerdrop")
DEEPSTACK = "deepstack_visual_indexes"

# Names of a forward's arguments that make a model run its vision encoder.
PIXELS = re.compile("pixel_values|_patches$")

# Names of tensors that a model may pass its attention. Any other would change the scores in an
# unknown way, so fused attention leaves such a call alone, and context parallelism refuses it.
HARMLESS_ARGUMENTS = {
    "cache_position",
    "cu_seq_lens_k",
    "cu_seq_lens_q",
    "labels",
    "logits_to_keep",
    "num_items_in_batch",
    "position_ids",
    "seq_idx",
    "shift_labels",
}
