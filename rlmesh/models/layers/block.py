"""What a block is: a token mixer or an MLP, which answers all questions about itself.

The planner, the generator, the weights' transfer and the export ask the blocks, and know nothing
of any family. T is packed tokens, and D the hidden size.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from rlmesh.kernels.quantize import Quantized
from rlmesh.kernels.registry import Kernels
from rlmesh.kernels.rope import Rotation
from rlmesh.kernels.state_metadata import StateMetadata
from rlmesh.kernels.state_tree import StateTree
from rlmesh.models.layers.linear import Linear
from rlmesh.models.layers.locations import Location
from rlmesh.models.layers.trial import KernelCheck
from rlmesh.parallel.sharding import Ranks


class RopeSpec(NamedTuple):
    frequencies: tuple[float, ...]  # one for each pair of dimensions that is rotated
    scale: float = 1.0  # multiplies cos and sin


class AttentionKind(NamedTuple):
    """Layers of one kind share a batch's `AttentionMetadata`."""

    queries_per_kv: int  # on this rank
    window: int = 0  # a query sees this many keys, its own included; 0 is all


class AttentionShape(NamedTuple):
    """What decides the kernels' path through an attention layer."""

    head_dim: int
    latent_size: int = 0  # unless it is 0, the values are this many of the keys' columns
    has_window: bool = False
    has_sinks: bool = False


class TokenCache(NamedTuple):
    """What a generator's rank keeps of each token, in the kernels' dtype."""

    shapes: tuple[tuple[int, ...], ...]  # of each tensor, such as the keys and the values
    window: int = 0  # only the last so many tokens are read; 0 is all


class StateCache(NamedTuple):
    """What a generator's rank keeps of each sequence, whatever its length."""

    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[torch.dtype, ...]


@dataclass(frozen=True)
class ForwardContext:
    """What a block needs besides its hidden states."""

    attn_metadata: Mapping[AttentionKind, Any]  # as `Kernels.prepare_attention` returns it
    rotations: Mapping[RopeSpec, Rotation]
    static_shapes: bool
    state_metadata: StateMetadata | StateTree | None  # for a block with a `StateCache`
    # On the generator only: this layer's tensors [slots, ...], and each token's slot [T].
    cache: tuple[Tensor, ...] | None
    slot_mapping: Tensor | None


class Block(nn.Module, ABC):
    """One rank's shard of a block. Its input and its output [T, D] are whole on every TP rank."""

    takes_fp8_input = True  # in FP8, the norm before it should quantise its input too
    attention_kind: AttentionKind | None = None
    rope: RopeSpec | None = None
    cache: TokenCache | StateCache | None = None

    @abstractmethod
    def forward(self, x: Tensor, fp8_x: Quantized | None, context: ForwardContext) -> Tensor:
        """Return the block's output. `fp8_x` is x in FP8, if it has been quantised already."""

    @abstractmethod
    def locations(self) -> Iterator[Location]:
        """Yield the Hugging Face tensors that the block holds, with names relative to its own."""

    @abstractmethod
    def projections(self) -> list[Linear]:
        """Return the linear layers that multiply in FP8, and that LoRA adapts by default."""

    @abstractmethod
    def activation_bytes_per_token(self) -> int:
        """Return an upper estimate of what the Triton kernels save for the backward pass."""


@dataclass(frozen=True, kw_only=True)
class BlockSpec(ABC):
    """A block's sizes, as plain values that can be sent to any process."""

    # For the kernels that only this kind of block runs, by what the doctor calls them.
    kernel_checks: ClassVar[Mapping[str, KernelCheck]] = {}

    name: str  # of its module in a Hugging Face layer
    hidden_size: int

    @abstractmethod
    def build(self, kernels: Kernels, ranks: Ranks) -> Block: ...

    @abstractmethod
    def sharded_sizes(self) -> dict[str, int]:
        """Return the sizes that a TP size must divide, by what an error calls them."""

    @abstractmethod
    def num_parameters(self, active_only: bool) -> int:
        """Count the elements of its matrices, or of only those that one token is multiplied by."""

    def matching(self, stored_names: Set[str]) -> "BlockSpec":
        """Return the spec for a folder in which the block has tensors of these relative names."""
        return self

    def context_flops(self, positions: range) -> int:
        """Count the FLOPs that the tokens at these positions spend on their context."""
        return 0

    def kv_head_counts(self) -> set[int]:
        """Return the numbers of heads that are replicated where there are more TP ranks."""
        return set()

    def expert_count(self) -> int:
        """Return the number of experts, which an EP size must divide."""
        return 0

    def attention_shape(self) -> AttentionShape | None:
        """Return what it asks of the attention kernel, if it runs that."""
        return None

    def check_fp8_export(self) -> None:
        """Raise ConfigError, or warn, if transformers cannot read the block's tensors in FP8."""
        return None


def num_query_key_pairs(positions: range, window: int = 0) -> int:
    """Count the keys that the queries at these positions attend to."""

    def before(position: int) -> int:
        growing = min(position, window or position)
        return growing * (growing + 1) // 2 + (position - growing) * window

    return before(positions.stop) - before(positions.start)


def scaled(x: Tensor, factor: float) -> Tensor:
    """Return x * factor, without launching a kernel if the factor is 1."""
    return x if factor == 1 else x * factor
