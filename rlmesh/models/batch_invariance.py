"""Check that each operation gives a token the same bits alone and in a batch, on this device."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rlmesh.errors import ConfigError, describe_error
from rlmesh.kernels.attention import SMALL_TILE_ROWS
from rlmesh.kernels.matmul import cancelling_operands
from rlmesh.kernels.metadata import AttentionMetadata, Span
from rlmesh.kernels.registry import Kernels, is_batch_invariant
from rlmesh.kernels.rope import QKNorm, Rotation
from rlmesh.kernels.softmax import VOCAB_BLOCK
from rlmesh.models.distribution import Softmax, find_cutoff
from rlmesh.models.layers.block import AttentionShape
from rlmesh.models.layers.trial import NUM_TOKENS, SUB_BATCHES, KernelCheck, Trial, rows_agree
from rlmesh.parallel.collectives import RankGroup

logger = logging.getLogger(__name__)

_WINDOW = 100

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


@torch.no_grad()
def check_batch_invariance(
    kernels: Kernels,
    weight_shapes: Collection[tuple[int, int]],
    device: torch.device,
    attention_shapes: Collection[AttentionShape] = (AttentionShape(128),),
    block_checks: Mapping[str, KernelCheck] | None = None,
) -> dict[str, str | None]:
    """Run each operation on `device`. Return what is wrong with each, or None, by its name.

    `block_checks` are tried after the operations that most models have.
    """
    checks = _Checks(kernels, weight_shapes, attention_shapes, device)
    operations: dict[str, Callable[[], bool]] = {
        "matmul": checks.matmul,
        "experts' matmul": checks.grouped_matmul,
        "attention": checks.attention,
        "norm": checks.norm,
        "rope": checks.rope,
        "activation": checks.activation,
        "log-softmax": checks.log_softmax,
    }
    for name, check in (block_checks or {}).items():
        operations[name] = partial(check, checks)
    problems: dict[str, str | None] = {}
    for name, is_invariant in operations.items():
        try:
            problems[name] = None if is_invariant() else "its bits depend on the batch"
        except Exception as error:  # such as an operation that the device lacks
            problems[name] = f"it fails with {describe_error(error)}".splitlines()[0]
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


class _Checks(Trial):
    """Each public method of its own tells whether one operation is batch-invariant."""

    def __init__(
        self,
        kernels: Kernels,
        weight_shapes: Collection[tuple[int, int]],
        attention_shapes: Collection[AttentionShape],
        device: torch.device,
    ) -> None:
        super().__init__(kernels, device)
        self.weight_shapes = weight_shapes
        self.attention_shapes = attention_shapes
        self.norm_weight = self.randn(1000)
        self.qk_norm = QKNorm(self.randn(2, 128), 1e-6)

    def matmul(self) -> bool:
        return all(
            is_batch_invariant(self.kernels, shape, self.device) for shape in self.weight_shapes
        )

    def grouped_matmul(self) -> bool:
        """Three experts with the same weight must give the bits of one plain matmul."""
        x, weight = cancelling_operands(NUM_TOKENS, 256, 1024, self.kernels.dtype, self.device)
        expert_ends = torch.tensor([1, 18, NUM_TOKENS], dtype=torch.int32, device=self.device)
        grouped = self.kernels.grouped_matmul(x, weight.repeat(3, 1, 1), expert_ends)
        return torch.equal(grouped, self.kernels.matmul(x, weight, None))

    def attention(self) -> bool:
        return all(self._attention(shape) for shape in self.attention_shapes)

    def norm(self) -> bool:
        def norm(hidden: Tensor, residual: Tensor) -> Sequence[Tensor]:
            return self.kernels.add_rms_norm(hidden, residual, self.norm_weight, 1e-6)

        hidden = self.randn(NUM_TOKENS, 1000)
        residual = self.randn(NUM_TOKENS, 1000, dtype=torch.float32)
        return rows_agree(norm, hidden, residual)

    def rope(self) -> bool:
        def rope(qkv: Tensor, cos: Tensor, sin: Tensor) -> Sequence[Tensor]:
            return self.kernels.rope(qkv, 4, Rotation(cos, sin), self.qk_norm, None)

        qkv = self.randn(NUM_TOKENS, 8, 128)
        cos = self.randn(NUM_TOKENS, 64, dtype=torch.float32)
        sin = self.randn(NUM_TOKENS, 64, dtype=torch.float32)
        return rows_agree(rope, qkv, cos, sin)

    def activation(self) -> bool:
        gate_up = self.randn(NUM_TOKENS, 2002) * 3
        return rows_agree(lambda x: [self.kernels.swiglu(x)], gate_up)

    def log_softmax(self) -> bool:
        logits = self.randn(NUM_TOKENS, 5 * VOCAB_BLOCK) * 3
        return rows_agree(self._top_logprobs, logits)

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
        sinks = self.randn(8)
        q = self.randn(NUM_TOKENS, 8, head_dim)
        k, v = self.randn(2, NUM_TOKENS, 4, head_dim)

        def attend(rows: slice, num_kv_heads: int) -> Tensor:
            span = Span(rows.start, rows.stop - rows.start, np.arange(NUM_TOKENS))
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

        whole = attend(slice(0, NUM_TOKENS), num_kv_heads=4)
        return all(
            torch.equal(attend(rows, num_kv_heads), whole[rows, : 2 * num_kv_heads])
            for rows in SUB_BATCHES
            for num_kv_heads in (4, 2, 1)
        )
