"""A model's shape, as plain numbers that can travel to any process."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    """How a model takes images. Its tower and projector are as the folder's config.json says."""

    tower: str  # how the names of its tensors begin
    projector: tuple[str, ...]  # likewise, and these win
    mrope_axes: tuple[int, ...] = field(default=(), repr=False)  # by frequency: time, row, column
    trains: str = "frozen"  # as `trainer.vision`
    processor_args: dict[str, Any] = field(default_factory=dict, hash=False)

    def is_frozen(self, name: str) -> bool:
        if name.startswith(self.projector):
            return self.trains == "frozen"
        return name.startswith(self.tower) and self.trains != "all"


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    folder: Path
    hub_name: str | None = None
    fingerprint: str | None = None  # of the folder's weights as the run began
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
    tied_head: bool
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
    moe_layers: tuple[int, ...] = ()  # those with experts in place of the MLP
    num_experts: int = 0
    experts_per_token: int = 0
    moe_intermediate_size: int = 0
    normalize_routing: bool = True  # the chosen experts' weights add up to 1
    stacked_experts: bool = False  # the folder has one tensor for all experts, as Granite's does
    prefix: str = "model"  # of the decoder's tensors in the folder
    vision: VisionSpec | None = None
    fp8: bool = False  # attention, MLP and experts multiply quantised numbers
    lora_rank: int = (
        0  # of the adapters on attention and dense MLPs, which are then all that learns
    )
    lora_scale: float = 1.0
    lora_seed: int = 0
