"""Whether each operation gives a token the same bits alone and in a batch, on this device."""

import logging
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlmesh.errors import ConfigError
from rlmesh.kernels.attention import SMALL_TILE_ROWS
from rlmesh.kernels.matmul import cancelling_operands
from rlmesh.kernels.metadata import AttentionMetadata, Span
from rlmesh.kernels.registry import Kernels, is_batch_invariant
from rlmesh.kernels.rope import QKNorm, Rotation
from rlmesh.kernels.softmax import VOCAB_BLOCK
from rlmesh.models.distribution import Softmax, find_cutoff
from rlmesh.parallel.collectives import RankGroup

logger = logging.getLogger(__name__)


_TOKENS = 300
_PARTS = (slice(0, 1), slice(5, 22), slice(_TOKENS - 1, _TOKENS), slice(37, 237))


@torch.no_grad()
def check_batch_invariance(
    kernels: Kernels, weight_shapes: Collection[tuple[int, int]], device: torch.device
) -> dict[str, str | None]:
    """By operation: what is wrong with it, if anything."""
    rng = torch.Generator().manual_seed(0)

    # The portable kernels take fp32 too, and then no rounding to bf16 hides a difference.
    narrow = kernels.dtype if kernels.fused else torch.float32

    def noise(*shape: int, dtype: torch.dtype = narrow) -> Tensor:
        return torch.randn(shape, generator=rng).to(device, dtype)

    T, weight, qk_norm = _TOKENS, noise(1000), QKNorm(noise(2, 128), 1e-6)
    wide = partial(noise, dtype=torch.float32)
    checks: dict[str, Callable[[], bool]] = {
        "matmul": lambda: all(
            is_batch_invariant(kernels, shape, device) for shape in weight_shapes
        ),
        "experts' matmul": partial(_experts_agree, kernels, device),
        "attention": lambda: all(
            _attention_agrees(kernels, noise(T, 8, dim), *noise(2, T, 4, dim)) for dim in (32, 128)
        ),
        "norm": lambda: _rows_agree(
            lambda *x: kernels.add_rms_norm(*x, weight, 1e-6), noise(T, 1000), wide(T, 1000)
        ),
        "rope": lambda: _rows_agree(
            lambda x, *turns: kernels.rope(x, 4, Rotation(*turns), qk_norm, None),
            *(noise(T, 8, 128), wide(T, 64), wide(T, 64)),
        ),
        "activation": lambda: _rows_agree(lambda x: [kernels.swiglu(x)], noise(T, 2002) * 3),
        "log-softmax": lambda: _rows_agree(
            partial(_logprobs, kernels), noise(T, 5 * VOCAB_BLOCK) * 3
        ),
    }
    found: dict[str, str | None] = {}
    for name, holds in checks.items():
        try:
            found[name] = None if holds() else "its bits depend on the batch"
        except Exception as error:  # such as an operation that the device lacks
            found[name] = f"it fails with {type(error).__name__}: {error}".splitlines()[0]
    return found


def require_exactness(found: dict[str, str | None], device_name: str, exact: bool) -> None:
    """`found` are the `faults`. Without `exact` they only get a warning."""
    if causes := "; ".join(f"{name}: {fault}" for name, fault in found.items() if fault):
        message = f"exact mode does not hold on the {device_name} ({causes})"
        if exact:
            raise ConfigError(f"{message}. Try other kernels, or go on with exact=False")
        logger.warning(message)


def _rows_agree(operation: Callable[..., Any], *inputs: Tensor) -> bool:
    together = operation(*inputs)
    return all(
        torch.equal(alone, whole[rows])
        for rows in _PARTS
        for alone, whole in zip(
            operation(*(x[rows].clone() for x in inputs)), together, strict=True
        )
    )


def _logprobs(kernels: Kernels, logits: Tensor) -> list[Tensor]:
    """Of the likeliest token, with and without truncation."""
    ones, likeliest = logits.new_ones(len(logits), dtype=torch.float32), logits.argmax(1)
    cut = find_cutoff(logits, ones, 50 * ones.long(), 0.9 * ones, kernels, RankGroup())
    return [
        Softmax.of(logits, ones, kernels, RankGroup(), c).logprobs(likeliest) for c in (None, cut)
    ]


def _experts_agree(kernels: Kernels, device: torch.device) -> bool:
    x, weight = cancelling_operands(_TOKENS, 256, 1024, kernels.dtype, device)
    ends = torch.tensor([1, 18, _TOKENS], dtype=torch.int32, device=device)
    grouped = kernels.grouped_matmul(x, weight.repeat(3, 1, 1), ends)
    return torch.equal(grouped, kernels.matmul(x, weight, None))


def _attention_agrees(kernels: Kernels, q: Tensor, k: Tensor, v: Tensor) -> bool:
    """A whole sequence, against chunks and single tokens of it and shards of its heads."""

    def attend(rows: slice, num_kv_heads: int) -> Tensor:
        span = Span(rows.start, rows.stop - rows.start, np.arange(len(k)))
        tile_rows = kernels.tile_rows if span.num_tokens > 1 else SMALL_TILE_ROWS
        layout = AttentionMetadata.of([span], 1, 2, tile_rows, q.device)
        keys = (x[:, :num_kv_heads].contiguous() for x in (k, v))
        return kernels.attention(q[rows, : 2 * num_kv_heads].contiguous(), *keys, layout, 0.1)

    whole = attend(slice(0, len(q)), 4)
    return all(
        torch.equal(attend(rows, count), whole[rows, : 2 * count])
        for rows in _PARTS
        for count in (4, 2, 1)
    )
