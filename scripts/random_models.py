"""Save random models as Hugging Face folders, with the same weights on every machine."""

import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

# The special tokens follow one token for each byte. The third is <|turn|>.
START = 256
END = 257
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
SMALL = {
    "vocab_size": 320,  # more rows than the tokenizer has tokens
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "bos_token_id": START,
    "eos_token_id": END,
    "pad_token_id": None,
}
SMALL_QWEN3 = SMALL | {"model_type": "qwen3", "head_dim": 32, "num_attention_heads": 8}
SMALL_QWEN3_MOE = SMALL_QWEN3 | {
    "model_type": "qwen3_moe",
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 48,
    "norm_topk_prob": True,
}
_IMAGE_TOKEN = 259  # the first of the tokens that `save_processor` adds
SMALL_QWEN3_VL: dict[str, Any] = {
    "model_type": "qwen3_vl",
    "text_config": {
        **SMALL_QWEN3,
        "model_type": "qwen3_vl_text",
        "num_hidden_layers": 3,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 100.0,
            "mrope_section": [6, 5, 5],
        },
    },
    "vision_config": {
        "depth": 2,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_heads": 2,
        "patch_size": 4,
        "num_position_embeddings": 16,
        "out_hidden_size": SMALL["hidden_size"],
        "deepstack_visual_indexes": [0, 1],
    },
    "image_token_id": _IMAGE_TOKEN,
    "tie_word_embeddings": True,
}
SMALL_QWEN3_5_TEXT = SMALL_QWEN3 | {
    "model_type": "qwen3_5_text",
    "num_attention_heads": 4,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
    },
}
SMALL_QWEN3_5 = SMALL_QWEN3_VL | {
    "model_type": "qwen3_5",
    "text_config": SMALL_QWEN3_5_TEXT,
    "vision_config": SMALL_QWEN3_VL["vision_config"] | {"deepstack_visual_indexes": []},
}
SMALL_SMOLVLM = {
    "model_type": "idefics3",
    "text_config": SMALL | {"model_type": "llama"},
    "vision_config": {
        "num_hidden_layers": 2,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_attention_heads": 2,
        "image_size": 16,
        "patch_size": 4,
    },
    "scale_factor": 2,
    "image_token_id": _IMAGE_TOKEN,
    "pad_token_id": None,
}


def _qwen3(layers: int, hidden_size: int, intermediate_size: int, heads: int) -> dict[str, Any]:
    return {
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "head_dim": 128,
        "num_key_value_heads": 8,
        "max_position_embeddings": 40_960,
        "tie_word_embeddings": True,
        "num_hidden_layers": layers,
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_attention_heads": heads,
    }


# The shapes of the published models.
SHAPES: dict[str, dict[str, Any]] = {
    "Qwen/Qwen3-0.6B": _qwen3(28, 1024, 3072, 16),
    "Qwen/Qwen3-1.7B": _qwen3(28, 2048, 6144, 16),
    "Qwen/Qwen3-4B": _qwen3(36, 2560, 9728, 32),
    "Qwen/Qwen3-8B": {**_qwen3(36, 4096, 12288, 32), "tie_word_embeddings": False},
    "Qwen/Qwen3-30B-A3B": {
        **_qwen3(48, 2048, 6144, 32),
        "model_type": "qwen3_moe",
        "num_key_value_heads": 4,
        "tie_word_embeddings": False,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
}
SHAPES["zai-org/GLM-4.7-Flash"] = {
    "model_type": "glm4_moe_lite",
    "vocab_size": 154_880,
    "max_position_embeddings": 202_752,
    "num_hidden_layers": 47,
    "hidden_size": 2048,
    "intermediate_size": 10_240,
    "num_attention_heads": 20,
    "num_key_value_heads": 20,
    "q_lora_rank": 768,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "rope_theta": 1_000_000.0,
    "first_k_dense_replace": 1,
    "n_routed_experts": 64,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1536,
    "routed_scaling_factor": 1.8,
    "topk_method": "noaux_tc",
}
SHAPES["openai/gpt-oss-20b"] = {
    "model_type": "gpt_oss",
    "vocab_size": 201_088,
    "num_hidden_layers": 24,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": False,
}
SHAPES["zai-org/GLM-4.5-Air"] = {
    "model_type": "glm4_moe",
    "vocab_size": 151_552,
    "num_hidden_layers": 46,
    "hidden_size": 4096,
    "intermediate_size": 10_944,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "attention_bias": True,
    "partial_rotary_factor": 0.5,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": False,
}
SHAPES["Qwen/Qwen3-VL-4B-Instruct"] = {
    "model_type": "qwen3_vl",
    "text_config": SHAPES["Qwen/Qwen3-4B"] | {"model_type": "qwen3_vl_text"},
    "vision_config": {
        "depth": 24,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "out_hidden_size": 2560,
        "deepstack_visual_indexes": [5, 11, 17],
    },
    "tie_word_embeddings": True,
}
SHAPES["google/gemma-3-4b-it"] = {  # its text model, without the vision tower
    "model_type": "gemma3_text",
    "vocab_size": 262_208,
    "num_hidden_layers": 34,
    "hidden_size": 2560,
    "intermediate_size": 10_240,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 1024,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "tie_word_embeddings": True,
}
SHAPES["google/gemma-4-E2B-it"] = {  # likewise
    "model_type": "gemma4_text",
    "vocab_size": 262_144,
    "num_hidden_layers": 35,
    "layer_types": [*["sliding_attention"] * 4, "full_attention"] * 7,
    "num_kv_shared_layers": 20,
    "hidden_size": 1536,
    "hidden_size_per_layer_input": 256,
    "intermediate_size": 6144,
    "use_double_wide_mlp": True,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "sliding_window": 512,
    "final_logit_softcapping": 30.0,
}
SHAPES["google/gemma-4-26B-A4B-it"] = {  # likewise
    "model_type": "gemma4_text",
    "max_position_embeddings": 262_144,
    "vocab_size": 262_144,
    "num_hidden_layers": 30,
    "hidden_size": 2816,
    "hidden_size_per_layer_input": 0,
    "intermediate_size": 2112,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "final_logit_softcapping": 30.0,
}


def _qwen3_5(
    model_type: str, text: dict[str, Any], vision: tuple[int, int, int], is_tied: bool = False
) -> dict[str, Any]:
    """`vision` is the tower's depth, hidden size and intermediate size."""
    usual_text = {
        "model_type": f"{model_type}_text",
        "vocab_size": 248_320,
        "num_attention_heads": 16,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "max_position_embeddings": 262_144,
        "tie_word_embeddings": is_tied,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    }
    tower = dict(zip(["depth", "hidden_size", "intermediate_size"], vision, strict=True))
    return {
        "model_type": model_type,
        "text_config": usual_text | text,
        "vision_config": tower | {"out_hidden_size": text["hidden_size"]},
        "tie_word_embeddings": is_tied,
    }


_QWEN3_5_DENSE = {"num_hidden_layers": 32, "num_key_value_heads": 4}
SHAPES["Qwen/Qwen3.5-4B"] = _qwen3_5(
    "qwen3_5",
    _QWEN3_5_DENSE | {"hidden_size": 2560, "intermediate_size": 9216},
    vision=(24, 1024, 4096),
    is_tied=True,
)
SHAPES["Qwen/Qwen3.5-9B"] = _qwen3_5(
    "qwen3_5",
    _QWEN3_5_DENSE | {"hidden_size": 4096, "intermediate_size": 12288},
    vision=(27, 1152, 4304),
)
SHAPES["Qwen/Qwen3.5-35B-A3B"] = _qwen3_5(
    "qwen3_5_moe",
    {
        "num_hidden_layers": 40,
        "hidden_size": 2048,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    vision=(27, 1152, 4304),
)


def save_tokenizer(
    folder: Path, template: str | None = TEMPLATE, extra_tokens: Sequence[str] = (), size: int = 0
) -> None:
    """Save a tokenizer with a token for each byte, and filler tokens up to `size`.

    Like Llama's, it puts the start token before each text.
    """
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|start|>", "<|end|>", "<|turn|>"]
    words += [f"<{id_}>" for id_ in range(len(words), size)]
    core = Tokenizer(models.BPE({word: id_ for id_, word in enumerate(words)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|start|>", "<|end|>", "<|turn|>", *extra_tokens])
    core.post_processor = processors.TemplateProcessing(
        single="<|start|> $A", special_tokens=[("<|start|>", START)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<|start|>",
        eos_token="<|end|>",
        pad_token="<|end|>",
        chat_template=template,
    ).save_pretrained(folder)


def save_processor(folder: Path, config: Any) -> None:
    """Save a vision model's processor and tokenizer.

    Like SmolVLM's, its chat template takes a message's content only as a list of parts.
    """
    vision = config.vision_config
    is_qwen = config.model_type.startswith("qwen")
    tokens = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    if is_qwen:
        tokens = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    image = "<|vision_start|><|image_pad|><|vision_end|>" if is_qwen else "<image>"
    part = f"{{{{ '{image}' if p.type == 'image' else p.text }}}}"
    template = TEMPLATE.replace(
        "{{ m.content }}", f"{{% for p in m.content %}}{part}{{% endfor %}}"
    )
    save_tokenizer(folder, None, tokens)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    patch = vision.patch_size
    if is_qwen:
        size = {"shortest_edge": 16 * patch**2, "longest_edge": 256 * patch**2}
        images = transformers.Qwen2VLImageProcessor(size=size, patch_size=patch)
        videos = transformers.Qwen3VLVideoProcessor()
        processor = transformers.Qwen3VLProcessor(images, tokenizer, videos, template)
    else:
        tile = {"longest_edge": vision.image_size}
        whole = {"longest_edge": 2 * vision.image_size}
        images = transformers.Idefics3ImageProcessor(size=whole, max_image_size=tile)
        count = (vision.image_size // patch // config.scale_factor) ** 2
        processor = transformers.Idefics3Processor(images, tokenizer, count, template)
    processor.save_pretrained(folder)


def save_model(
    folder: Path, shape: dict[str, Any], num_token_ids: int = 0, file_size: str = "5GB"
) -> Path:
    """Save a random model of that shape, with its tokenizer, and return the folder."""
    config = transformers.AutoConfig.for_model(**shape)
    has_vision = "vision_config" in shape
    auto_model = transformers.AutoModelForCausalLM
    if has_vision:
        auto_model = transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        model = auto_model.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()

    tensors = dict(model.named_parameters())
    saved_names = model.state_dict().keys()
    tensors |= {name: buffer for name, buffer in model.named_buffers() if name in saved_names}

    def fill(name: str) -> None:
        parameter = tensors[name]
        # Uniform, as normal noise goes through a logarithm, which processors round differently.
        noise = np.random.default_rng(zlib.crc32(name.encode())).random(parameter.shape, np.float32)
        # Norms at 1 and biases at 0 would hide their misuse.
        std = 0.2 if parameter.dim() == 1 else config.get_text_config().initializer_range
        is_factor = name.endswith(("layer_scalar", "router.scale", "per_expert_scale"))
        mean = 1 if "norm" in name or is_factor else 0
        values = torch.from_numpy(noise).sub_(0.5).mul_(std * 12**0.5).add_(mean)
        # transformers holds some routers' weights in fp32, but they are published in bf16.
        parameter.data.copy_(values.bfloat16() if parameter.requires_grad else values)

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, tensors))
    model.save_pretrained(folder, max_shard_size=file_size)
    if has_vision and not config.model_type.startswith("gemma"):  # of which only the text is used
        save_processor(folder, config)
    else:
        save_tokenizer(folder, size=num_token_ids)
    return folder
