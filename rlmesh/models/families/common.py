"""What families are written with: each function reads the keys that most configs share."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from rlmesh.errors import ConfigError
from rlmesh.models.layers.attention import AttentionSpec
from rlmesh.models.layers.block import BlockSpec, RopeSpec
from rlmesh.models.layers.decoder_layer import LayerSpec
from rlmesh.models.layers.mlp import MLPSpec
from rlmesh.models.layers.norm import NormSpec
from rlmesh.models.spec import ModelSpec

# The dynamic and longrope types change with the sequence's length, so no cached key would hold.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional")
_MAX_HEAD_DIM = 512


@dataclass(frozen=True)
class Source:
    """A model's folder, as a family reads it."""

    folder: Path
    full_config: Any
    config: Any  # of the text model, which may be a part of `full_config`
    num_token_ids: int

    def unsupported(self, key: str, value: Any, hint: str = "") -> ConfigError:
        return unsupported(self.folder, key, value, hint)


@dataclass(frozen=True)
class Family:
    architecture: str
    read: Callable[[Source], ModelSpec]
    text_model_type: str | None = None  # the model_type of `text_config`, if the family has one
    # Keys of config.json with the values that it implements, or None for any, where that differs
    # from most families.
    implemented: Mapping[str, tuple[Any, ...] | None] = field(default_factory=dict)
    reads_mxfp4: bool = False  # its experts may be stored so


def unsupported(folder: Path, key: str, value: Any, hint: str = "") -> ConfigError:
    message = f"{folder / 'config.json'}: {key}={value!r} is not supported"
    return ConfigError(f"{message}; {hint}" if hint else message)


def model_spec(source: Source, layers: Iterable[LayerSpec], **changes: Any) -> ModelSpec:
    config = source.config
    usual = {
        "folder": source.folder,
        "layers": tuple(layers),
        "final_norm": norm_spec(source, "norm"),
        "hidden_size": config.hidden_size,
        "vocab_size": config.vocab_size,
        "num_token_ids": min(source.num_token_ids, config.vocab_size),
        "max_positions": _max_positions(config),
        "tied_head": source.full_config.tie_word_embeddings,
    }
    return ModelSpec(**(usual | changes))


def layer_spec(source: Source, mixer: BlockSpec, mlp: BlockSpec, **norm_changes: Any) -> LayerSpec:
    """Return a pre-norm layer with Llama's names."""
    return LayerSpec(
        mixer_norm=norm_spec(source, "input_layernorm", **norm_changes),
        mixer=mixer,
        mlp_norm=norm_spec(source, "post_attention_layernorm", **norm_changes),
        mlp=mlp,
    )


def norm_spec(source: Source, name: str, **changes: Any) -> NormSpec:
    usual = {"name": name, "size": source.config.hidden_size, "eps": source.config.rms_norm_eps}
    return NormSpec(**(usual | changes))


def mlp_spec(source: Source, **changes: Any) -> MLPSpec:
    config = source.config
    usual = {"hidden_size": config.hidden_size, "intermediate_size": config.intermediate_size}
    return MLPSpec(**(usual | changes))


def attention_spec(source: Source, **changes: Any) -> AttentionSpec:
    """Return Llama's attention. A family that has windows gives each layer's `window`."""
    config = source.config
    if "window" not in changes and _has_sliding_window(config):
        raise source.unsupported("sliding_window", getattr(config, "sliding_window", None))
    has_bias = getattr(config, "attention_bias", False)
    usual = {
        "hidden_size": config.hidden_size,
        "num_heads": config.num_attention_heads,
        "num_kv_heads": config.num_key_value_heads,
        "head_dim": head_dim(config),
        "scale": head_dim(config) ** -0.5,
        "qkv_bias": has_bias,
        "out_bias": has_bias,
    }
    if "rope" not in changes:
        usual["rope"] = rope_spec(source)
    spec = AttentionSpec(**(usual | changes))
    if spec.num_heads % spec.num_kv_heads:
        hint = "it must divide the heads"
        raise source.unsupported("num_key_value_heads", spec.num_kv_heads, hint)
    if spec.head_dim % 2 or spec.head_dim > _MAX_HEAD_DIM:
        hint = f"it must be even and at most {_MAX_HEAD_DIM}"
        raise source.unsupported("head_dim", spec.head_dim, hint)
    return spec


def rope_spec(source: Source, layer_type: str | None = None, partial: bool = False) -> RopeSpec:
    """Return the model's RoPE, or that of a type of layer where the config has one for each.

    `partial` says that the family honours `partial_rotary_factor`.
    """
    config = source.config
    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    rope_type = rope.get("rope_type")
    if rope_type not in _ROPE_TYPES:
        raise source.unsupported("rope_type", rope_type, f"use {', '.join(_ROPE_TYPES)}")
    # The proportional type spans the whole head, and gives the pairs that stay a frequency of 0.
    fraction = 1 if rope_type == "proportional" else rope.get("partial_rotary_factor", 1)
    size = int(head_dim(config) * fraction)
    if fraction != 1 and not (partial and 0 < size < head_dim(config) and size % 2 == 0):
        raise source.unsupported("partial_rotary_factor", fraction)
    if rope_type != "default":
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope_type](config, layer_type=layer_type)
        return RopeSpec(tuple(frequencies.tolist()), scale)
    exponents = -torch.arange(0, size, 2, dtype=torch.float64) / size
    return RopeSpec(tuple((rope["rope_theta"] ** exponents).float().tolist()))


def layer_windows(source: Source) -> list[int]:
    """Return each layer's window, by its entry in `layer_types`. 0 is full attention."""
    windows = []
    for layer_type in source.config.layer_types:
        if layer_type == "full_attention":
            windows.append(0)
        elif layer_type != "sliding_attention":
            raise source.unsupported("layer_types", layer_type)
        elif source.config.sliding_window is None:
            raise source.unsupported("sliding_window", None, "layer_types has sliding_attention")
        else:
            windows.append(sliding_window(source))
    return windows


def sliding_window(source: Source) -> int:
    """Return the config's window, or 0 if it has none or no context can be longer."""
    window = source.config.sliding_window
    if window is None:
        return 0
    if window < 1:
        raise source.unsupported("sliding_window", window, "it must be positive or null")
    return window if window < _max_positions(source.config) else 0


def head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _has_sliding_window(config: Any) -> bool:
    layer_types = getattr(config, "layer_types", None)
    if layer_types:
        return set(layer_types) != {"full_attention"}
    return bool(getattr(config, "use_sliding_window", False))


def _max_positions(config: Any) -> int:
    """Return the longest context, which YaRN may extend past `max_position_embeddings`."""
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    if rope.get("rope_type") != "yarn":
        return config.max_position_embeddings
    extended = rope.get("original_max_position_embeddings", 0) * (rope.get("factor") or 1)
    return max(config.max_position_embeddings, int(extended))
