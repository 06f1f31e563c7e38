"""Read a Hugging Face config as a ModelSpec, refusing whatever the decoder would get wrong."""

import json
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from rlmesh.errors import ConfigError
from rlmesh.models.fp8 import BLOCK_FP8
from rlmesh.models.spec import ModelSpec, VisionSpec


def _biases(config: Any) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "out_bias": config.attention_bias}


def _qwen3(config: Any) -> dict[str, Any]:
    return _biases(config) | {"qk_norm": True}


def _qwen3_moe(config: Any) -> dict[str, Any]:
    every, dense = config.decoder_sparse_step, config.mlp_only_layers
    layers = range(every - 1, config.num_hidden_layers, every) if config.num_experts else ()
    moe_layers = tuple(layer for layer in layers if layer not in dense)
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
    """The pairs take time, row and column in turn, until the last two have had their share."""
    sections = config.rope_parameters.get("mrope_section", [24, 20, 20])
    axes = (n % 3 if n // 3 < sections[n % 3] else 0 for n in range(_head_dim(config) // 2))
    mergers = ("model.visual.merger.", "model.visual.deepstack_merger_list.")
    vision = VisionSpec(tower="model.visual.", projector=mergers, mrope_axes=tuple(axes))
    return _qwen3(config) | {"prefix": "model.language_model", "vision": vision}


# By model_type: the architecture's name, and what sets the family apart.
_FAMILIES: dict[str, tuple[str, Callable[[Any], dict[str, Any]]]] = {
    "llama": ("LlamaForCausalLM", _llama),
    "qwen2": ("Qwen2ForCausalLM", lambda config: {"qkv_bias": True}),
    "qwen3": ("Qwen3ForCausalLM", _qwen3),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _qwen3_moe),
    "granitemoe": ("GraniteMoeForCausalLM", _granite_moe),
    "idefics3": ("Idefics3ForConditionalGeneration", _smolvlm),
    "qwen3_vl": ("Qwen3VLForConditionalGeneration", _qwen3_vl),
}
_DECODERS = {"idefics3": "llama", "qwen3_vl": "qwen3_vl_text"}  # the model_type of `text_config`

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
    whole = read_config(folder)
    config = _decoder_of(whole)
    frequencies, rope_scale = _rope(config)
    rope = config.rope_parameters
    stretched = rope.get("original_max_position_embeddings", 0) * (rope.get("factor") or 1)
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
        max_positions=max(
            config.max_position_embeddings, int(stretched) if rope["rope_type"] == "yarn" else 0
        ),
        norm_eps=config.rms_norm_eps,
        tied_head=whole.tie_word_embeddings,
        rope_frequencies=tuple(frequencies.tolist()),
        rope_scale=rope_scale,
        **{"attention_scale": _head_dim(config) ** -0.5} | _FAMILIES[whole.model_type][1](config),
    )


def read_config(folder: Path) -> Any:
    """The folder's config as transformers reads it, if the decoder implements all of it."""
    file = folder / "config.json"
    try:
        raw = dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"cannot read {file}: {error}") from None

    def refuse(key: str, value: Any, hint: str = "") -> ConfigError:
        return ConfigError(f"{file}: {key}={value!r} is not supported{hint and '; ' + hint}")

    if raw.get("model_type") not in list(_FAMILIES):
        raise refuse("model_type", raw.get("model_type"), f"use {', '.join(_FAMILIES)}")
    architecture = _FAMILIES[raw["model_type"]][0]
    if raw.get("architectures") not in (None, [architecture]):
        raise refuse("architectures", raw["architectures"], f"use {architecture}")
    parts = [part for part in (raw, raw.get("text_config")) if isinstance(part, dict)]
    for part, (key, values) in product(parts, _IMPLEMENTED.items()):
        if part.get(key) is not None and part[key] not in values:
            raise refuse(key, part[key])
    if (given := raw.get("quantization_config")) is not None:
        stated = {"fmt": "e4m3", "activation_scheme": "dynamic"} | (
            given if isinstance(given, dict) else {}
        )
        if any(stated.get(key) != value for key, value in BLOCK_FP8.items()):
            raise refuse("quantization_config", given, "only FP8 in blocks of 128 x 128 is")
    try:
        whole = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise ConfigError(f"transformers refuses {file}: {error}") from None

    config = _decoder_of(whole)
    if config.model_type != _DECODERS.get(whole.model_type, whole.model_type):
        raise refuse("text_config.model_type", config.model_type)
    rope = config.rope_parameters
    if rope.get("rope_type") not in _ROPE_TYPES:
        raise refuse("rope_type", rope.get("rope_type"), f"use {', '.join(_ROPE_TYPES)}")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise refuse("partial_rotary_factor", rope["partial_rotary_factor"])
    windowed = (
        "sliding_attention" if getattr(config, "use_sliding_window", False) else "full_attention"
    )
    if set(getattr(config, "layer_types", None) or [windowed]) != {"full_attention"}:
        raise refuse("sliding_window", config.sliding_window)
    if config.num_attention_heads % config.num_key_value_heads:
        raise refuse("num_key_value_heads", config.num_key_value_heads, "it must divide the heads")
    if _head_dim(config) % 2 or _head_dim(config) > 256:
        raise refuse("head_dim", _head_dim(config), "it must be even and at most 256")
    return whole


def _decoder_of(config: Any) -> Any:
    return config.text_config if config.model_type in _DECODERS else config


def _head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _rope(config: Any) -> tuple[torch.Tensor, float]:
    rope, dim = config.rope_parameters, _head_dim(config)
    if rope["rope_type"] != "default":
        return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return (
        rope["rope_theta"] ** (-torch.arange(0, dim, 2, dtype=torch.float64) / dim)
    ).float(), 1.0
