"""A model's architecture and sizes, as plain values that can be sent to any process."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    """The vision part of a model. The folder's config.json defines its tower and projector."""

    tower: str  # the prefix of the tower's tensor names
    projector: tuple[str, ...]  # the projector's prefixes, which take precedence over the tower's
    # The M-RoPE axis of each frequency: 0 is time, 1 is height, and 2 is width.
    mrope_axes: tuple[int, ...] = field(default=(), repr=False)
    trains: str = "frozen"  # which part is trained, as in `trainer.vision`
    processor_args: dict[str, Any] = field(default_factory=dict, hash=False)

    def is_frozen(self, name: str) -> bool:
        """Tell whether the tensor of this name is a vision weight that is not trained."""
        if name.startswith(self.projector):
            return self.trains == "frozen"
        return name.startswith(self.tower) and self.trains != "all"


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """All that is needed to build a `Decoder`. `families.read_spec` reads it from a folder."""

    folder: Path
    hub_name: str | None = None
    fingerprint: str | None = None  # a hash of the folder's weights when the run began
    num_layers: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int  # rows of the embedding table in the folder
    num_token_ids: int  # ids that the tokenizer knows: no others are ever sampled
    max_positions: int
    norm_eps: float
    tied_head: bool  # the LM head is the input embedding
    qk_norm: bool = False  # queries and keys are RMS-normalised
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    rope_frequencies: tuple[float, ...] = field(repr=False)
    rope_scale: float  # multiplies cos and sin
    attention_scale: float
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies each block's output
    logit_scale: float = 1.0
    moe_layers: tuple[int, ...] = ()  # the layers that have experts in place of the MLP
    num_experts: int = 0
    experts_per_token: int = 0
    moe_intermediate_size: int = 0
    normalize_routing: bool = True  # the chosen experts' weights add up to 1
    stacked_experts: bool = False  # the folder has one tensor for all experts, as Granite's does
    prefix: str = "model"  # of the names of the decoder's tensors in the folder
    vision: VisionSpec | None = None
    fp8: bool = False  # attention, MLP and experts multiply quantised numbers
    # If this is not 0, attention and dense MLPs get adapters, and nothing else is trained.
    lora_rank: int = 0
    lora_scale: float = 1.0
    lora_seed: int = 0
