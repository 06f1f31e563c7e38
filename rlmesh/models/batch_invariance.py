"""Check that each operation gives a token the same bits alone and in a batch, on this device."""

import logging
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlmesh.errors import ConfigError
from rlmesh.kernels.attention import SMALL_TILE_ROWS
from rlmesh.kernels.delta_net.mixer import state_shapes
from rlmesh.kernels.delta_net.types import DeltaNetHeads, DeltaNetState, DeltaNetWeights
from rlmesh.kernels.latent import LatentNorm
from rlmesh.kernels.matmul import cancelling_operands
from rlmesh.kernels.metadata import AttentionMetadata, Span
from rlmesh.kernels.registry import Kernels, is_batch_invariant
from rlmesh.kernels.rope import QKNorm, Rotation
from rlmesh.kernels.softmax import VOCAB_BLOCK
from rlmesh.kernels.state_metadata import NO_SLOT, StateMetadata
from rlmesh.models.distribution import Softmax, find_cutoff
from rlmesh.models.layers.attention import AttentionSpec
from rlmesh.models.layers.gated_delta_net import GatedDeltaNetSpec
from rlmesh.models.layers.latent_attention import LatentAttentionSpec
from rlmesh.models.spec import ModelSpec
from rlmesh.parallel.collectives import RankGroup

logger = logging.getLogger(__name__)

_NUM_TOKENS = 300
_WINDOW = 100
# Each of these is run as a batch of its own, and compared with its rows of the whole batch.
_SUB_BATCHES = (slice(0, 1), slice(5, 22), slice(_NUM_TOKENS - 1, _NUM_TOKENS), slice(37, 237))


class AttentionShape(NamedTuple):
    """What decides the kernels' path through an attention layer."""

    head_dim: int
    latent_size: int = 0  # unless it is 0, the values are this many of the keys' columns
    has_window: bool = False
    has_sinks: bool = False


# One of each kind that the families have.
COMMON_ATTENTION_SHAPES = frozenset(
    {
        AttentionShape(32),
        AttentionShape(64, has_window=True, has_sinks=True),
        AttentionShape(128),
        AttentionShape(256, has_window=True),
        AttentionShape(512),
        AttentionShape(576, latent_size=512),
    }
)


def attention_shapes_of(spec: ModelSpec) -> frozenset[AttentionShape]:
    """Return the shapes of the model's attention layers."""
    shapes = set()
    for block in spec.blocks:
        if isinstance(block, AttentionSpec):
            shapes.add(AttentionShape(block.head_dim, 0, block.window > 0, block.sinks))
        elif isinstance(block, LatentAttentionSpec):
            shapes.add(AttentionShape(block.kv_lora_rank + block.rope_dim, block.kv_lora_rank))
    return frozenset(shapes)


def has_delta_net(spec: ModelSpec) -> bool:
    """Tell whether the model has Gated DeltaNet layers."""
    return any(isinstance(block, GatedDeltaNetSpec) for block in spec.blocks)


@torch.no_grad()
def check_batch_invariance(
    kernels: Kernels,
    weight_shapes: Collection[tuple[int, int]],
    device: torch.device,
    attention_shapes: Collection[AttentionShape] = (AttentionShape(128),),
    with_delta_net: bool = False,
) -> dict[str, str | None]:
    """Run each operation on `device`. Return what is wrong with each, or None, by its name."""
    checks = _Checks(kernels, weight_shapes, attention_shapes, device)
    operations = {
        "matmul": checks.matmul,
        "experts' matmul": checks.grouped_matmul,
        "attention": checks.attention,
        "norm": checks.norm,
        "rope": checks.rope,
        "activation": checks.activation,
        "log-softmax": checks.log_softmax,
    }
    if any(shape.latent_size for shape in attention_shapes):
        operations["latent's matmul"] = checks.absorb
    if with_delta_net:
        operations["delta rule"] = checks.delta_net
    problems: dict[str, str | None] = {}
    for name, is_invariant in operations.items():
        try:
            problems[name] = None if is_invariant() else "its bits depend on the batch"
        except Exception as error:  # such as an operation that the device lacks
            problems[name] = f"it fails with {type(error).__name__}: {error}".splitlines()[0]
    return problems


def require_exactness(problems: dict[str, str | None], device_name: str, exact: bool) -> None:
    """Raise ConfigError if `check_batch_invariance` found problems. Without `exact`, only warn."""
    causes = "; ".join(f"{name}: {problem}" for name, problem in problems.items() if problem)
    if not causes:
        return
    message = f"exact mode does not hold on the {device_name} ({causes})"
    if exact:
        raise ConfigError(f"{message}. Try other kernels, or go on with exact=False")
    logger.warning(message)


class _Checks:
    """Each public method tells whether one operation is batch-invariant, on seeded inputs."""

    def __init__(
        self,
        kernels: Kernels,
        weight_shapes: Collection[tuple[int, int]],
        attention_shapes: Collection[AttentionShape],
        device: torch.device,
    ) -> None:
        self.kernels = kernels
        self.weight_shapes = weight_shapes
        self.attention_shapes = attention_shapes
        self.device = device
        self.rng = torch.Generator().manual_seed(0)
        # The portable kernels take fp32 too, and then no rounding to bf16 hides a difference.
        self.dtype = kernels.dtype if kernels.fused else torch.float32
        self.norm_weight = self._randn(1000)
        self.qk_norm = QKNorm(self._randn(2, 128), 1e-6)

    def matmul(self) -> bool:
        return all(
            is_batch_invariant(self.kernels, shape, self.device) for shape in self.weight_shapes
        )

    def grouped_matmul(self) -> bool:
        """Three experts with the same weight must give the bits of one plain matmul."""
        x, weight = cancelling_operands(_NUM_TOKENS, 256, 1024, self.kernels.dtype, self.device)
        expert_ends = torch.tensor([1, 18, _NUM_TOKENS], dtype=torch.int32, device=self.device)
        grouped = self.kernels.grouped_matmul(x, weight.repeat(3, 1, 1), expert_ends)
        return torch.equal(grouped, self.kernels.matmul(x, weight, None))

    def attention(self) -> bool:
        return all(self._attention(shape) for shape in self.attention_shapes)

    def absorb(self) -> bool:
        """Check the steps before and after latent attention, with their matmuls for each head."""
        key_weights, value_weights = self._randn(2, 2, 128, 512, dtype=self.kernels.dtype)
        norm = LatentNorm(self._randn(512), 1e-6)

        def absorb(q: Tensor, compressed: Tensor, cos: Tensor, sin: Tensor) -> Sequence[Tensor]:
            rotation = Rotation(cos, sin)
            q, latents = self.kernels.absorb(q, compressed, key_weights, norm, rotation, True, None)
            return q, latents, self.kernels.head_matmul(q[..., :512], value_weights)

        q = self._randn(_NUM_TOKENS, 2, 192, dtype=self.kernels.dtype)
        compressed = self._randn(_NUM_TOKENS, 576)
        cos, sin = self._randn(2, _NUM_TOKENS, 32, dtype=torch.float32)
        return _rows_agree(absorb, q, compressed, cos, sin)

    def delta_net(self) -> bool:
        """Compare a batch of two sequences with the first alone, cut into pieces."""
        heads = DeltaNetHeads(num_key_heads=1, num_value_heads=3, key_dim=128, value_dim=128)
        shapes = [(heads.conv_size, 4), (3,), (3,), (heads.value_dim,)]
        weights = DeltaNetWeights(*(self._randn(*shape) for shape in shapes))
        qkvz = self._randn(_NUM_TOKENS, heads.conv_size + heads.value_size)
        ba = self._randn(_NUM_TOKENS, 2 * heads.num_value_heads)
        window, matrix, pending = (
            self._randn(1, *shape, dtype=torch.float32) for shape in state_shapes(heads, 4)
        )
        state = DeltaNetState(window.to(self.dtype), matrix, pending)

        def mix(rows: slice, metadata: StateMetadata) -> Tensor:
            return self.kernels.gated_delta_net(
                qkvz[rows].clone(), ba[rows].clone(), weights, 1e-6, heads, metadata, state
            )

        no_slots = [NO_SLOT, NO_SLOT]
        both = StateMetadata.of([100, _NUM_TOKENS - 100], no_slots, no_slots, self.device)
        whole = mix(slice(None), both)
        for start, stop in pairwise([0, 1, 2, 19, 99, 100]):
            piece = StateMetadata.of([stop - start], [0 if start else NO_SLOT], [0], self.device)
            if not torch.equal(mix(slice(start, stop), piece), whole[start:stop]):
                return False
        return True

    def norm(self) -> bool:
        def norm(hidden: Tensor, residual: Tensor) -> Sequence[Tensor]:
            return self.kernels.add_rms_norm(hidden, residual, self.norm_weight, 1e-6)

        hidden = self._randn(_NUM_TOKENS, 1000)
        residual = self._randn(_NUM_TOKENS, 1000, dtype=torch.float32)
        return _rows_agree(norm, hidden, residual)

    def rope(self) -> bool:
        def rope(qkv: Tensor, cos: Tensor, sin: Tensor) -> Sequence[Tensor]:
            return self.kernels.rope(qkv, 4, Rotation(cos, sin), self.qk_norm, None)

        qkv = self._randn(_NUM_TOKENS, 8, 128)
        cos = self._randn(_NUM_TOKENS, 64, dtype=torch.float32)
        sin = self._randn(_NUM_TOKENS, 64, dtype=torch.float32)
        return _rows_agree(rope, qkv, cos, sin)

    def activation(self) -> bool:
        gate_up = self._randn(_NUM_TOKENS, 2002) * 3
        return _rows_agree(lambda x: [self.kernels.swiglu(x)], gate_up)

    def log_softmax(self) -> bool:
        logits = self._randn(_NUM_TOKENS, 5 * VOCAB_BLOCK) * 3
        return _rows_agree(self._top_logprobs, logits)

    def _randn(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self.rng).to(self.device, dtype or self.dtype)

    def _top_logprobs(self, logits: Tensor) -> list[Tensor]:
        """Return the log-probs of the likeliest tokens, without and with top-k and top-p."""
        tp = RankGroup()
        ones = logits.new_ones(len(logits), dtype=torch.float32)
        tokens = logits.argmax(1)
        cutoff = find_cutoff(logits, ones, 50 * ones.long(), 0.9 * ones, self.kernels, tp)
        untruncated = Softmax.of(logits, ones, self.kernels, tp)
        truncated = Softmax.of(logits, ones, self.kernels, tp, cutoff)
        return [untruncated.logprobs(tokens), truncated.logprobs(tokens)]

    def _attention(self, shape: AttentionShape) -> bool:
        """Compare a whole sequence with chunks and single tokens of it, and shards of its heads."""
        head_dim, latent_size, has_window, has_sinks = shape
        sinks = self._randn(8)
        q = self._randn(_NUM_TOKENS, 8, head_dim)
        k, v = self._randn(2, _NUM_TOKENS, 4, head_dim)

        def attend(rows: slice, num_kv_heads: int) -> Tensor:
            span = Span(rows.start, rows.stop - rows.start, np.arange(_NUM_TOKENS))
            tile_rows = self.kernels.tile_rows if span.num_tokens > 1 else SMALL_TILE_ROWS
            metadata = AttentionMetadata.of([span], 1, 2, tile_rows, self.device)
            keys = k[:, :num_kv_heads].contiguous()
            return self.kernels.attention(
                q[rows, : 2 * num_kv_heads].contiguous(),
                keys,
                keys[..., :latent_size] if latent_size else v[:, :num_kv_heads].contiguous(),
                metadata,
                0.1,
                _WINDOW if has_window else 0,
                sinks[: 2 * num_kv_heads] if has_sinks else None,
            )

        whole = attend(slice(0, _NUM_TOKENS), num_kv_heads=4)
        return all(
            torch.equal(attend(rows, num_kv_heads), whole[rows, : 2 * num_kv_heads])
            for rows in _SUB_BATCHES
            for num_kv_heads in (4, 2, 1)
        )


def _rows_agree(operation: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> bool:
    """Tell whether each sub-batch of the inputs gets the outputs that it has in the whole batch."""
    batch_outputs = operation(*inputs)
    for rows in _SUB_BATCHES:
        outputs = operation(*(x[rows].clone() for x in inputs))
        for output, batch_output in zip(outputs, batch_outputs, strict=True):
            if not torch.equal(output, batch_output[rows]):
                return False
    return True
