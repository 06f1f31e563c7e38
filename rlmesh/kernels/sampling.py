"""From a row's block sums to a token: normalise them, draw a block, and draw a token in it.

Each step is one kernel, as in a small batch every launch costs a microsecond or two of the pass.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from rlmesh.kernels.fixed_point import (
    INTERPRETED,
    KERNEL_UNIT_MASS,
    UNIT_MASS,
    exact_exp,
    integer_mass,
    relative_mass,
    to_integer_mass,
)
from rlmesh.kernels.sizes import next_power_of_2
from rlmesh.kernels.softmax import VOCAB_BLOCK
from rlmesh.kernels.truncation import NO_CUTOFF, Cutoff, apply_cutoff, apply_cutoff_torch


@triton.jit
def _normalize_kernel(
    block_max_ptr, sums_ptr, masses_ptr, row_max_ptr, log_sum_ptr, num_blocks, BLOCKS: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    blocks = tl.arange(0, BLOCKS)
    offsets = row * num_blocks + blocks
    block_max = tl.load(block_max_ptr + offsets, blocks < num_blocks, -float("inf"))
    sums = tl.load(sums_ptr + offsets, blocks < num_blocks, 0.0)
    row_max = tl.max(block_max)
    masses = to_integer_mass(sums * exact_exp(block_max - row_max))
    total = tl.sum(masses).to(tl.float32) * (1 / KERNEL_UNIT_MASS)
    log_sum = tl.log(total) if INTERPRETED else libdevice.log(total)
    is_nan = tl.max(((sums != sums) | (block_max != block_max)).to(tl.int32)) > 0
    tl.store(masses_ptr + offsets, masses, blocks < num_blocks)
    tl.store(row_max_ptr + row, row_max)
    tl.store(log_sum_ptr + row, tl.where(is_nan, float("nan"), log_sum))


@triton.jit
def _draw(masses, logits, uniform, greedy, size):
    """Return the first index of the largest logit if `greedy`, or else `_inverse_cdf`'s."""
    indices = tl.arange(0, masses.shape[0])
    total = tl.sum(masses)
    target = tl.minimum((total.to(uniform.dtype) * uniform).to(tl.int64), total - 1)
    sampled = tl.sum(((tl.cumsum(masses, 0) <= target) & (indices < size - 1)).to(tl.int32))
    largest = tl.min(tl.where(logits == tl.max(logits), indices, size - 1))
    return tl.where(greedy, largest, sampled)


@triton.jit
def _draw_block_kernel(
    logits_ptr, cutoff_ptr, last_column_ptr, keep_column_ptr, block_max_ptr, masses_ptr,
    uniforms_ptr, greedy_ptr, blocks_ptr, out_ptr, num_blocks, first_block, num_own_blocks,
    BLOCKS: tl.constexpr, VOCAB_BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    blocks = tl.arange(0, BLOCKS)
    offsets = row * num_blocks + blocks
    block_max = tl.load(block_max_ptr + offsets, blocks < num_blocks, -float("inf"))
    masses = tl.load(masses_ptr + offsets, blocks < num_blocks, 0)
    uniform = tl.load(uniforms_ptr + 2 * row)
    block = _draw(masses, block_max, uniform, tl.load(greedy_ptr + row), num_blocks)
    tl.store(blocks_ptr + row, block)

    is_own = (block >= first_block) & (block < first_block + num_own_blocks)
    in_block = tl.arange(0, VOCAB_BLOCK)
    columns = tl.where(is_own, block - first_block, 0) * VOCAB_BLOCK + in_block
    logits = tl.load(logits_ptr + row * num_own_blocks * VOCAB_BLOCK + columns).to(tl.float32)
    logits = apply_cutoff(logits, row, columns, cutoff_ptr, last_column_ptr, keep_column_ptr)
    tl.store(out_ptr + row * VOCAB_BLOCK + in_block, tl.where(is_own, logits, 0.0))


@triton.jit
def _draw_token_kernel(
    logits_ptr, blocks_ptr, scales_ptr, uniforms_ptr, greedy_ptr, tokens_ptr, scaled_ptr,
    VOCAB_BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    row_ptr = logits_ptr + row * VOCAB_BLOCK
    scale = tl.load(scales_ptr + row)
    scaled = tl.load(row_ptr + tl.arange(0, VOCAB_BLOCK)) * scale
    masses = to_integer_mass(exact_exp(scaled - tl.max(scaled)))
    uniform = tl.load(uniforms_ptr + 2 * row + 1)
    offset = _draw(masses, scaled, uniform, tl.load(greedy_ptr + row), VOCAB_BLOCK)
    tl.store(tokens_ptr + row, tl.load(blocks_ptr + row) * VOCAB_BLOCK + offset)
    tl.store(scaled_ptr + row, tl.load(row_ptr + offset) * scale)


def normalize(block_max: Tensor, sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Combine the first two results of `block_sums`, for all of a row's blocks.

    Returns the blocks' integer masses, each row's maximum, and log(sum(exp(logit - maximum))).
    """
    R, num_blocks = block_max.shape
    masses = block_max.new_empty(R, num_blocks, dtype=torch.int64)
    row_max = block_max.new_empty(R)
    log_sum = block_max.new_empty(R)
    _normalize_kernel[(R,)](
        block_max.contiguous(), sums.contiguous(), masses, row_max, log_sum, num_blocks,
        next_power_of_2(num_blocks), num_warps=1, enable_fp_fusion=False,
    )  # fmt: skip
    return masses, row_max, log_sum


def normalize_torch(
    block_max: Tensor, sums: Tensor, compute_dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute `normalize` in torch."""
    row_max = block_max.amax(1)
    masses = integer_mass(sums * relative_mass(block_max, row_max[:, None], compute_dtype))
    log_sum = torch.log(masses.sum(1).to(compute_dtype) * (1 / UNIT_MASS)).float()
    return masses, row_max, log_sum


def draw_block(
    logits: Tensor, cutoff: Cutoff | None, first_block: int, block_max: Tensor, masses: Tensor,
    uniforms: Tensor, greedy: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Draw a block for each row, by the first of its `uniforms` [R, 2], or the likeliest token's.

    `logits` are this rank's blocks, from `first_block` on. Returns the blocks [R], and their logits
    [R, VOCAB_BLOCK] in fp32 after the cutoff. Those of another rank's block are 0.
    """
    R, num_blocks = masses.shape
    blocks = masses.new_empty(R)
    out = block_max.new_empty(R, VOCAB_BLOCK)
    _draw_block_kernel[(R,)](
        logits.contiguous(), *(cutoff or NO_CUTOFF), block_max.contiguous(), masses,
        uniforms.contiguous(), greedy, blocks, out, num_blocks, first_block,
        logits.shape[1] // VOCAB_BLOCK, next_power_of_2(num_blocks), VOCAB_BLOCK, num_warps=2,
    )  # fmt: skip
    return blocks, out


def draw_block_torch(
    logits: Tensor, cutoff: Cutoff | None, first_block: int, block_max: Tensor, masses: Tensor,
    uniforms: Tensor, greedy: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Compute `draw_block` in torch."""
    blocks = torch.where(greedy, block_max.argmax(1), _inverse_cdf(masses, uniforms[:, 0]))
    own_blocks = (blocks - first_block).clamp(0, logits.shape[1] // VOCAB_BLOCK - 1)
    columns = own_blocks[:, None] * VOCAB_BLOCK + torch.arange(VOCAB_BLOCK, device=logits.device)
    out = apply_cutoff_torch(logits.gather(1, columns), cutoff, columns).float()
    return blocks, out.masked_fill((own_blocks != blocks - first_block)[:, None], 0)


def draw_token(
    block_logits: Tensor, blocks: Tensor, scales: Tensor, uniforms: Tensor, greedy: Tensor
) -> tuple[Tensor, Tensor]:
    """Draw a token in each row's block by its second uniform. Return it and its scaled logit."""
    tokens = torch.empty_like(blocks)
    scaled = torch.empty_like(scales)
    _draw_token_kernel[(len(blocks),)](
        block_logits, blocks, scales, uniforms.contiguous(), greedy, tokens, scaled, VOCAB_BLOCK,
        enable_fp_fusion=False,
    )  # fmt: skip
    return tokens, scaled


def draw_token_torch(
    block_logits: Tensor, blocks: Tensor, scales: Tensor, uniforms: Tensor, greedy: Tensor,
    compute_dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Compute `draw_token` in torch."""
    scaled = block_logits * scales[:, None]
    largest, greedy_offsets = scaled.max(1)
    masses = integer_mass(relative_mass(scaled, largest[:, None], compute_dtype))
    offsets = torch.where(greedy, greedy_offsets, _inverse_cdf(masses, uniforms[:, 1]))
    return blocks * VOCAB_BLOCK + offsets, scaled.gather(1, offsets[:, None])[:, 0]


def _inverse_cdf(masses: Tensor, uniforms: Tensor) -> Tensor:
    """Return the column at which each row's cumulative mass exceeds `uniform * total mass`."""
    cumulative = masses.cumsum(1)
    total = cumulative[:, -1]
    target = torch.minimum((total * uniforms).long(), total - 1)
    # The last column is not compared, so that even masses made from NaN give a valid index.
    return (cumulative[:, :-1] <= target[:, None]).sum(1)
