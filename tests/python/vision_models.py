"""Builds image-and-text families of the installed transformers at a tiny size, with processors."""

import copy
import inspect
import re
import statistics
import string

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES

from tiny_models import VOCABULARY, shrunk, tiny_config, with_noise

VISION_FAMILIES = sorted(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
NAMED_FAMILIES = ["llava", "smolvlm", "idefics3", "qwen2_5_vl", "qwen3_vl", "gemma3"]
SIDE, PATCH, CONTEXT = 16, 4, 512

# Like LLaVA's, it prints only content that is in parts.
TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{% for part in message.content %}"
    "{% if part.type == 'image' %}PICTURE{% else %}{{ part.text }}"
    "{{ ' ' if not loop.last }}{% endif %}{% endfor %}"
    "<|end|>\n{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
# Processors look for some of these on their tokenizers.
_TOKEN_NAMES = """image video audio boi eoi boa eoa vision_start vision_end start_image end_image
    context_image img_line_break img_break img_end image_start image_end image_break
    image_boundary video_start video_end"""
_TOKENS = {f"{name}_token": f"<|{name}|>" for name in _TOKEN_NAMES.split()}
_TILES = [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]

_SQUARE = {"height": SIDE, "width": SIDE}
_OF_IMAGE_PROCESSOR = {
    "patch_size": PATCH,
    "crop_size": _SQUARE,
    "max_image_size": {"longest_edge": SIDE},
    "image_grid_pinpoints": [[SIDE, 2 * SIDE], [2 * SIDE, SIDE]],
    "max_patches": 2,
}
_OF_PROCESSOR = {
    "patch_size": PATCH,
    "image_seq_len": 4,
    "image_seq_length": 4,
    "num_image_tokens": 16,
    "vision_feature_select_strategy": "default",
    "num_additional_image_tokens": 1,
}
_OF_ENCODER = {
    "image_size": SIDE,
    "patch_size": PATCH,
    "depth": 3,
    "num_hidden_layers": 3,
    "embed_dim": 32,
    "window_size": 4 * PATCH,
    "fullatt_block_indexes": [1],
    "deepstack_visual_indexes": [0, 1],
    "projection_dim": 32,
}


def _rope(*sections):
    return {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e2, "mrope_section": sections}
    }


_MROPE = {"text_config": _rope(2, 1, 1)}
_MERGING = {"spatial_merge_size": 2}
_PINPOINTS = {"image_grid_pinpoints": _OF_IMAGE_PROCESSOR["image_grid_pinpoints"]}
_LLAMA4 = {
    "intermediate_size": 128,
    "projector_input_dim": 32,
    "projector_output_dim": 32,
    "vision_output_dim": 32,
}
_MLLAMA = {"intermediate_layers_indices": [1], "vision_output_dim": 64}
# What a family needs besides: for its config, its image processor and its processor.
_CONFIGS = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), _MROPE),
    **dict.fromkeys(("glm4v", "glm46v", "glm_ocr", "paddleocr_vl"), _MROPE),
    **dict.fromkeys(("llava_next", "llava_next_video", "llava_onevision"), _PINPOINTS),
    "glm4v_moe": {"text_config": _rope(1, 1, 0)},
    "cohere2_vision": {"alignment_intermediate_size": 64},
    "gemma4": {
        "vision_config": {"position_embedding_size": 128},
        "text_config": {"global_head_dim": 16},
    },
    "granite_docling": {"vision_config": {"scale_factor": 2}},
    "llama4": {"vision_config": _LLAMA4, "text_config": {"attention_chunk_size": 16}},
    "mllama": {"vision_config": _MLLAMA, "text_config": {"cross_attention_layers": [1]}},
    "gemma3": {"mm_tokens_per_image": 4},
    "idefics2": {"perceiver_config": {"resampler_n_latents": 4}},
    "vipllava": {"vision_feature_layers": [-2, -1]},
}
_IMAGE_PROCESSORS = {
    "cohere2_vision": {"patch_size": 2},
    "gemma4": {"max_soft_tokens": 70},
    "idefics2": {"size": {"shortest_edge": SIDE // 2, "longest_edge": SIDE}},
    "lfm2_vl": {
        "encoder_patch_size": PATCH,
        "tile_size": SIDE,
        "min_image_tokens": 2,
        "max_image_tokens": 4,
        "max_tiles": 2,
    },
}
_PROCESSORS = {
    **dict.fromkeys(("lighton_ocr", "mistral3", "mistral_large4"), _MERGING),
    "aya_vision": {"img_size": SIDE, "downsample_factor": 2},
    "llava_onevision": {"vision_feature_select_strategy": "full"},
}
_KIN = {"qwen3_vl_moe": "qwen3_vl", "glm4v_moe": "glm4v", "glm_ocr": "glm46v"}


def _tokenizer(more=(), adds_opening=False):
    """Each letter is a token. So are "Ġ" and "Ċ", which are a space and a line break."""
    letters = ["<|end|>", "<|pad|>", *string.ascii_letters, *string.digits, *".,?:<>ĠĊ"]
    tokenizer = transformers.GPT2Tokenizer(
        {letter: number for number, letter in enumerate(letters)},
        merges=[],
        **dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|end|>"),
        pad_token="<|pad|>",
        extra_special_tokens=_TOKENS,
    )
    tokenizer.add_tokens(["<|turn|>", *_TILES, *more], special_tokens=True)
    tokenizer.add_bos_token = adds_opening
    assert len(tokenizer) <= VOCABULARY
    return tokenizer


def _image_processor(family):
    kind = getattr(transformers, IMAGE_PROCESSOR_MAPPING_NAMES[family]["torchvision"])
    usual = kind().to_dict()
    assert not isinstance(usual.get("max_image_size"), int), "its pictures cannot be made small"
    settings = {key: value for key, value in _OF_IMAGE_PROCESSOR.items() if usual.get(key)}
    size = usual.get("size") or {}
    if size.keys() == {"shortest_edge", "longest_edge"}:  # These count pixels.
        settings["size"] = {"shortest_edge": SIDE**2 // 4, "longest_edge": 3 * SIDE**2}
    elif size:
        settings["size"] = {key: SIDE * (2 if key == "longest_edge" else 1) for key in size}
    return kind(**settings | _IMAGE_PROCESSORS.get(family, {}))


def tiny_processor(family):
    kin = _KIN.get(family, family)
    kind = getattr(transformers, PROCESSOR_MAPPING_NAMES[kin])
    names = inspect.signature(kind.__init__).parameters
    arguments = {name: value for name, value in _OF_PROCESSOR.items() if name in names}
    arguments |= _PROCESSORS.get(family, {}) | {"image_processor": _image_processor(kin)}
    if "video_processor" in names:
        name = VIDEO_PROCESSOR_MAPPING_NAMES.get(kin) or VIDEO_PROCESSOR_MAPPING_NAMES["qwen2_vl"]
        name = name if isinstance(name, str) else name["torchvision"]
        arguments["video_processor"] = getattr(transformers, name)()
    if "feature_extractor" in names:
        arguments["feature_extractor"] = transformers.WhisperFeatureExtractor()
    # A first one shows which tokens it spells by itself.
    texts = vars(kind(tokenizer=_tokenizer(), **arguments)).values()
    own = (one for one in texts if isinstance(one, str) and re.fullmatch(r"[<\[]\S{3,40}", one))
    processor = kind(tokenizer=_tokenizer(own, adds_opening=family == "llava"), **arguments)
    picture = processor.image_token
    if hasattr(processor, "vision_start_token") or family.startswith(("qwen", "glm", "paddle")):
        picture = f"<|vision_start|>{picture}<|vision_end|>"
    processor.chat_template = TEMPLATE.replace("PICTURE", picture)
    return processor


def noise(width, height, seed=0):
    values = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(values)


def tiny_vision_model(family, processor, **changes):
    """In fp32, without dropout, and the same each time. `changes` go to its config."""
    usual = transformers.CONFIG_MAPPING[family]()
    settings = copy.deepcopy(_CONFIGS.get(family, {})) | changes
    kind = type(usual.vision_config) if usual.vision_config else usual.sub_configs["vision_config"]
    encoder = {k: v for k, v in _OF_ENCODER.items() if hasattr(kind(), k)}
    settings["vision_config"] = shrunk(kind, encoder | settings.get("vision_config", {}))
    settings["text_config"] = {"max_position_embeddings": CONTEXT} | settings.get("text_config", {})
    for name in ("text_config", "vision_config"):
        if hasattr(getattr(usual, name, None), "model_type"):
            settings[name] = {"model_type": getattr(usual, name).model_type} | settings.get(
                name, {}
            )
    config = tiny_config(family, **settings)
    text = processor.apply_chat_template([{"role": "user", "content": [{"type": "image"}]}])
    ids = processor(text=[text], images=[[noise(SIDE, SIDE)]], return_tensors="pt")["input_ids"][
        0
    ].tolist()
    for name, token in _TOKENS.items():
        if hasattr(config, f"{name}_id"):
            setattr(config, f"{name}_id", processor.tokenizer.convert_tokens_to_ids(token))
    config.image_token_id = statistics.mode(
        n for n in ids if n in processor.tokenizer.added_tokens_decoder
    )
    with torch.device("meta"):
        size = transformers.AutoModelForImageTextToText.from_config(config).num_parameters()
    assert size < 2e7, f"it still has {size:,} parameters"
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    return with_noise(model)
