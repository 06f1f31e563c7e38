"""Read a Hugging Face config as a ModelSpec, refusing whatever the decoder would get wrong."""

import json
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from rlmesh.errors import ConfigError
from rlmesh.models.fp8 import QUANTIZATION_CONFIG
from rlmesh.models.spec import ModelSpec, VisionSpec


def _biases(config: Any) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "out_bias": config.attention_bias}


def _qwen2(config: Any) -> dict[str, Any]:
    return {"qkv_bias": True}


def _qwen3(config: Any) -> dict[str, Any]:
    return _biases(config) | {"qk_norm": True}


def _qwen3_moe(config: Any) -> dict[str, Any]:
    step = config.decoder_sparse_step
    layers = range(step - 1, config.num_hidden_layers, step) if config.num_experts else ()
    moe_layers = tuple(layer for layer in layers if layer not in config.mlp_only_layers)
    return _qwen3(config) | {
        "moe_layers": moe_layers,
        "num_experts": config.num_experts if moe_layers else 0,
        "experts_per_token": config.num_experts_per_tok,
        "moe_intermediate_size": config.moe_intermediate_size,
        "normalize_routing": config.norm_topk_prob,
    }


def _granite_moe(config: Any) -> dict[str, Any]:
    return _biases(config) | {
        "attention_scale": config.attention_multiplier,
        "embedding_scale": config.embedding_multiplier,
        "residual_scale": config.residual_multiplier,
        "logit_scale": 1 / config.logits_scaling,
        "moe_layers": tuple(range(config.num_hidden_layers)),
        "num_experts": config.num_local_experts,
        "experts_per_token": config.num_experts_per_tok,
        "moe_intermediate_size": config.intermediate_size,
        "stacked_experts": True,
    }


def _llama(config: Any) -> dict[str, Any]:
    return _biases(config) | {"mlp_bias": config.mlp_bias}


def _smolvlm(config: Any) -> dict[str, Any]:
    vision = VisionSpec(tower="model.vision_model.", projector=("model.connector.",))
    return _llama(config) | {"prefix": "model.text_model", "vision": vision}


def _qwen3_vl(config: Any) -> dict[str, Any]:
    # Interleaved M-RoPE: the frequencies take time, height and width in turn, until height and
    # width have filled their sections. The rest take time.
    sections = config.rope_parameters.get("mrope_section", [24, 20, 20])
    axes = (n % 3 if n // 3 < sections[n % 3] else 0 for n in range(_head_dim(config) // 2))
    mergers = ("model.visual.merger.", "model.visual.deepstack_merger_list.")
    vision = VisionSpec(tower="model.visual.", projector=mergers, mrope_axes=tuple(axes))
    return _qwen3(config) | {"prefix": "model.language_model", "vision": vision}


class _Family(NamedTuple):
    architecture: str
    spec_fields: Callable[[Any], dict[str, Any]]  # from the text config to the family's own fields
    text_model_type: str | None = None  # the model_type of `text_config`, if the family has one


_FAMILIES = {  # by model_type
    "llama": _Family("LlamaForCausalLM", _llama),
    "qwen2": _Family("Qwen2ForCausalLM", _qwen2),
    "qwen3": _Family("Qwen3ForCausalLM", _qwen3),
    "qwen3_moe": _Family("Qwen3MoeForCausalLM", _qwen3_moe),
    "granitemoe": _Family("GraniteMoeForCausalLM", _granite_moe),
    "idefics3": _Family("Idefics3ForConditionalGeneration", _smolvlm, "llama"),
    "qwen3_vl": _Family("Qwen3VLForConditionalGeneration", _qwen3_vl, "qwen3_vl_text"),
}

# Keys of config.json that change the model's function, with the values that the decoder implements.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_dropout": (0,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "auto_map": (),
}
# The dynamic and longrope types change with the sequence's length, so no cached key would hold.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def read_spec(folder: Path, num_token_ids: int) -> ModelSpec:
    """Return the spec of the model in `folder`, whose tokenizer has `num_token_ids` ids."""
    full_config = read_config(folder)
    config = _text_config(full_config)
    frequencies, rope_scale = _rope_frequencies(config)
    family = _FAMILIES[full_config.model_type]
    family_fields = {"attention_scale": _head_dim(config) ** -0.5} | family.spec_fields(config)
    return ModelSpec(
        folder=folder,
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=_head_dim(config),
        vocab_size=config.vocab_size,
        num_token_ids=min(num_token_ids, config.vocab_size),
        max_positions=_max_positions(config),
        norm_eps=config.rms_norm_eps,
        tied_head=full_config.tie_word_embeddings,
        rope_frequencies=tuple(frequencies.tolist()),
        rope_scale=rope_scale,
        **family_fields,
    )


def read_config(folder: Path) -> Any:
    """Return the folder's transformers config, or raise ConfigError if it is not all supported."""
    file = folder / "config.json"
    try:
        raw = dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"cannot read {file}: {error}") from None
    _check_raw_config(raw, file)
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise ConfigError(f"transformers refuses {file}: {error}") from None
    _check_parsed_config(config, file)
    return config


def _unsupported(file: Path, key: str, value: Any, hint: str = "") -> ConfigError:
    message = f"{file}: {key}={value!r} is not supported"
    return ConfigError(f"{message}; {hint}" if hint else message)


def _check_raw_config(raw: dict[str, Any], file: Path) -> None:
    """Check the keys that can be judged as config.json states them."""
    model_type = raw.get("model_type")
    if model_type not in list(_FAMILIES):  # a list, since a JSON value may not be hashable
        raise _unsupported(file, "model_type", model_type, f"use {', '.join(_FAMILIES)}")
    architecture = _FAMILIES[raw["model_type"]].architecture
    if raw.get("architectures") not in (None, [architecture]):
        raise _unsupported(file, "architectures", raw["architectures"], f"use {architecture}")
    sections = [section for section in (raw, raw.get("text_config")) if isinstance(section, dict)]
    for section, (key, values) in product(sections, _IMPLEMENTED.items()):
        if section.get(key) is not None and section[key] not in values:
            raise _unsupported(file, key, section[key])
    quantization = raw.get("quantization_config")
    if quantization is not None and not _is_block_fp8(quantization):
        hint = "only FP8 in blocks of 128 x 128 is"
        raise _unsupported(file, "quantization_config", quantization, hint)


def _is_block_fp8(quantization: Any) -> bool:
    if not isinstance(quantization, dict):
        return False
    with_defaults = {"fmt": "e4m3", "activation_scheme": "dynamic"} | quantization
    return all(with_defaults.get(key) == value for key, value in QUANTIZATION_CONFIG.items())


def _check_parsed_config(full_config: Any, file: Path) -> None:
    """Check the values that transformers has normalised or given defaults."""
    config = _text_config(full_config)
    family = _FAMILIES[full_config.model_type]
    if config.model_type != (family.text_model_type or full_config.model_type):
        raise _unsupported(file, "text_config.model_type", config.model_type)
    rope = config.rope_parameters
    rope_type = rope.get("rope_type")
    if rope_type not in _ROPE_TYPES:
        raise _unsupported(file, "rope_type", rope_type, f"use {', '.join(_ROPE_TYPES)}")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise _unsupported(file, "partial_rotary_factor", rope["partial_rotary_factor"])
    if _has_sliding_window(config):
        raise _unsupported(file, "sliding_window", config.sliding_window)
    num_kv_heads = config.num_key_value_heads
    if config.num_attention_heads % num_kv_heads:
        raise _unsupported(file, "num_key_value_heads", num_kv_heads, "it must divide the heads")
    head_dim = _head_dim(config)
    if head_dim % 2 or head_dim > 256:
        raise _unsupported(file, "head_dim", head_dim, "it must be even and at most 256")


def _text_config(config: Any) -> Any:
    return config.text_config if _FAMILIES[config.model_type].text_model_type else config


def _has_sliding_window(config: Any) -> bool:
    layer_types = getattr(config, "layer_types", None)
    if layer_types:
        return set(layer_types) != {"full_attention"}
    return bool(getattr(config, "use_sliding_window", False))


def _head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _max_positions(config: Any) -> int:
    """Return the longest context, which YaRN may extend past `max_position_embeddings`."""
    rope = config.rope_parameters
    if rope["rope_type"] != "yarn":
        return config.max_position_embeddings
    extended = rope.get("original_max_position_embeddings", 0) * (rope.get("factor") or 1)
    return max(config.max_position_embeddings, int(extended))


def _rope_frequencies(config: Any) -> tuple[torch.Tensor, float]:
    """Return RoPE's inverse frequencies [head_dim / 2], and the factor on its cos and sin."""
    rope = config.rope_parameters
    if rope["rope_type"] != "default":
        return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    head_dim = _head_dim(config)
    exponents = -torch.arange(0, head_dim, 2, dtype=torch.float64) / head_dim
    return (rope["rope_theta"] ** exponents).float(), 1.0
