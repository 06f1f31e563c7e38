"""A model's architecture and sizes, as plain values that can be sent to any process."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from rlmesh.models.layers.block import AttentionShape, BlockSpec
from rlmesh.models.layers.decoder_layer import LayerSpec
from rlmesh.models.layers.embeddings import LayerEmbeddingsSpec
from rlmesh.models.layers.norm import NormSpec
from rlmesh.models.layers.trial import KernelCheck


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


@dataclass(frozen=True)
class LongContext:
    """The layers that a model has for sequences longer than `threshold`, as under LongRoPE."""

    threshold: int
    layers: tuple[LayerSpec, ...] = field(repr=False)


class StoredAdapter(NamedTuple):
    """One LoRA adapter in a PEFT folder."""

    site: str  # the name of its `AdapterSite`
    key: str  # what the names of its two tensors begin with
    rank: int
    scale: float


@dataclass(frozen=True, kw_only=True)
class AdapterFolder:
    """The PEFT adapters that a model starts with."""

    path: Path
    base_model: str  # a hub name or a path
    rank: int  # of those for which no pattern gives another
    adapters: tuple[StoredAdapter, ...] = field(repr=False)
    fingerprint: str
    chat_template: str | None = field(repr=False)  # replaces the base model's


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """All that is needed to build a `Decoder`. `families.read_spec` reads it from a folder."""

    folder: Path
    hub_name: str | None = None
    fingerprint: str | None = None  # a hash of the folder's weights when the run began
    # With `lora_rank` these are the first values of the adapters. Without, they are merged.
    adapter_folder: AdapterFolder | None = None
    layers: tuple[LayerSpec, ...] = field(repr=False)
    final_norm: NormSpec
    hidden_size: int
    vocab_size: int  # rows of the embedding table in the folder
    num_token_ids: int  # ids that the tokenizer knows: no others are ever sampled
    max_positions: int
    tied_head: bool  # the LM head is the input embedding
    embedding_scale: float = 1.0
    layer_embeddings: LayerEmbeddingsSpec | None = field(default=None, repr=False)
    logit_scale: float = 1.0
    logit_cap: float | None = None  # logits become cap * tanh(logits / cap)
    long_context: LongContext | None = None  # see `for_context`
    # Patterns for the starts of the names of tensors that are never trained, such as an MTP head.
    # The decoder need not hold them, and an export copies them from the folder.
    carried: tuple[str, ...] = ()
    prefix: str = "model"  # of the names of the decoder's tensors in the folder
    module_prefix: str | None = None  # of its modules in transformers, if that is not `prefix`
    lm_head_name: str = "lm_head.weight"
    vision: VisionSpec | None = None
    # What errors call the model, if it has a vision tower and only its text side is run.
    text_side_of: str | None = None
    fp8: bool = False  # attention, MLP and experts multiply quantised numbers
    # If this is not 0, the model has adapters, and nothing else is trained.
    lora_rank: int = 0
    # The name of each `AdapterSite` that has one, with its rank. None is the default sites.
    lora_targets: tuple[tuple[str, int], ...] | None = field(default=None, repr=False)
    lora_scale: float = 1.0
    lora_seed: int = 0

    @property
    def embedding_name(self) -> str:
        return f"{self.prefix}.embed_tokens.weight"

    @property
    def full_fingerprint(self) -> str | None:
        """The fingerprint, with that of any adapter folder. Run folders store it, as one word."""
        if self.adapter_folder is None:
            return self.fingerprint
        return f"{self.fingerprint}+adapters:{self.adapter_folder.fingerprint}"

    @property
    def given_folder(self) -> Path:
        """The folder that was given as the model: that of its adapters, if it has any."""
        return self.adapter_folder.path if self.adapter_folder else self.folder

    @cached_property
    def blocks(self) -> Counter[BlockSpec]:
        """The distinct blocks, and how often each occurs."""
        return Counter(block for layer in self.layers for block in layer.blocks)

    @property
    def kv_head_counts(self) -> set[int]:
        return {count for block in self.blocks for count in block.kv_head_counts()}

    @property
    def attention_shapes(self) -> frozenset[AttentionShape]:
        return frozenset(filter(None, (block.attention_shape() for block in self.blocks)))

    @property
    def kernel_checks(self) -> dict[str, KernelCheck]:
        return {name: check for block in self.blocks for name, check in block.kernel_checks.items()}

    @property
    def num_experts(self) -> int:
        """The experts of a layer that has any, or else 0."""
        return max(block.expert_count() for block in self.blocks)

    @property
    def is_long_context(self) -> bool:
        """Whether `for_context` has chosen the layers for long sequences."""
        return self.long_context is not None and self.layers == self.long_context.layers

    def for_context(self, max_context: int) -> "ModelSpec":
        """Return the model as it is for a sequence of this length.

        A run uses that one for all of its sequences: a cached key could not follow a switch.
        """
        if self.long_context is None or max_context <= self.long_context.threshold:
            return self
        return replace(self, layers=self.long_context.layers)

    def text_side(self, name: str) -> "ModelSpec":
        """Return the model without its vision part, which is then carried. Errors use `name`."""
        assert self.vision is not None
        prefixes = map(re.escape, (self.vision.tower, *self.vision.projector))
        return replace(self, vision=None, carried=(*self.carried, *prefixes), text_side_of=name)

    def is_read_from(self, folder: Path) -> bool:
        """Tell whether an export to this resolved path would replace the model or its adapters."""
        return folder == self.folder.resolve() or self.given_folder in (folder, folder / "adapter")

    def before_training(self) -> "ModelSpec":
        """Return the model that training starts from, without adapters that would all be 0."""
        return self if self.adapter_folder else replace(self, lora_rank=0)

    def module_name(self, name: str) -> str:
        """Return what a tensor of the decoder is called once transformers has loaded it."""
        return (self.module_prefix or self.prefix) + name.removeprefix(self.prefix)

    def is_carried(self, name: str) -> bool:
        return any(re.match(pattern, name) for pattern in self.carried)

    def num_layer_parameters(self, active_only: bool) -> int:
        """Count the elements of all layers' matrices, or of those that one token meets."""
        return sum(n * block.num_parameters(active_only) for block, n in self.blocks.items())

    def forward_flops(self, positions: range, num_outputs: int) -> int:
        """Count the FLOPs of a sequence's tokens at `positions`, of which some get logits."""
        projections = len(positions) * self.num_layer_parameters(active_only=True)
        lm_head = num_outputs * self.vocab_size * self.hidden_size
        context = sum(n * block.context_flops(positions) for block, n in self.blocks.items())
        return 2 * (projections + lm_head) + context
