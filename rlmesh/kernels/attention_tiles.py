"""How the attention kernels find, load and store a tile of queries and a block of keys."""

import triton
import triton.language as tl

from rlmesh.kernels.sizes import next_power_of_2

# The tiles for heads wider than 128 fill this much shared memory. With less, the smallest are used.
HOPPER_SHARED_BYTES = 227 << 10


def padded_width(num_columns: int) -> int:
    """Round a head's width up to one that `tl.dot` takes."""
    return max(next_power_of_2(num_columns), 16)


@triton.jit
def head_offsets(rows, H: tl.constexpr, KV: tl.constexpr):
    """Return where these tile rows of the program's KV head lie in a flat [T, H] array."""
    G: tl.constexpr = H // KV
    return (rows // G).to(tl.int64) * H + tl.program_id(0) * G + rows % G


@triton.jit
def load_columns(
    ptr, offsets, valid, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK_D: tl.constexpr
):
    """Load the first WIDTH columns of the rows at `offsets`, padded with zeros to BLOCK_D."""
    columns = tl.arange(0, BLOCK_D)[None, :]
    mask = valid[:, None] & (columns < WIDTH)
    return tl.load(ptr + offsets[:, None] * STRIDE + columns, mask, 0.0)


@triton.jit
def load_heads(ptr, offsets, valid, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    """Load the head vectors at `offsets` as [len(offsets), BLOCK_D], padded with zeros."""
    return load_columns(ptr, offsets, valid, HEAD_DIM, HEAD_DIM, BLOCK_D)


@triton.jit
def store_heads(ptr, offsets, values, valid, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    """Store `values` [len(offsets), BLOCK_D] as the head vectors at `offsets`."""
    columns = tl.arange(0, BLOCK_D)[None, :]
    mask = valid[:, None] & (columns < HEAD_DIM)
    tl.store(ptr + offsets[:, None] * HEAD_DIM + columns, values, mask)


@triton.jit
def load_tile(
    tiles_ptr, positions_ptr, H: tl.constexpr, KV: tl.constexpr, BLOCK_M: tl.constexpr,
    SHARED: tl.constexpr = False,
):  # fmt: skip
    """Look up this program's query tile, or its part of a `SharedPrefix`'s tile.

    Returns its rows' head offsets, which rows are valid, their positions, the position after the
    tile's last key, and the start of its page list.
    """
    # Later tiles have more keys: starting with them evens out the last wave of programs.
    tile_ptr = tiles_ptr + 3 * (tl.num_programs(1) - 1 - tl.program_id(1))
    first_row = tl.load(tile_ptr)
    num_rows = tl.load(tile_ptr + 1)
    page_start = tl.load(tile_ptr + 2)
    if SHARED:
        first_row = first_row * (H // KV) + tl.program_id(2) * BLOCK_M
        num_rows = num_rows * (H // KV) - tl.program_id(2) * BLOCK_M
    rows = first_row + tl.arange(0, BLOCK_M)
    valid = tl.arange(0, BLOCK_M) < num_rows
    positions = tl.load(positions_ptr + rows // (H // KV), valid, 0)
    return head_offsets(rows, H, KV), valid, positions, tl.max(positions) + 1, page_start


@triton.jit
def window_start(positions, valid, keys_end, WINDOW: tl.constexpr):
    """Return the position of the first key that any valid row of a tile sees."""
    first_key = 0
    if WINDOW:
        first_key = tl.maximum(tl.min(tl.where(valid, positions, keys_end)) - WINDOW + 1, 0)
    return first_key


@triton.jit
def find_keys(
    pages_ptr, keys, first_key, keys_end,
    KV: tl.constexpr, PAGE_SIZE: tl.constexpr, WINDOW: tl.constexpr,
):  # fmt: skip
    """Return where the keys at these positions lie in a flat [slots, KV] array, and which to read.

    Slots before `first_key` may have been freed, and those from `keys_end` on are not yet written.
    """
    is_read = keys < keys_end
    if WINDOW:
        is_read &= keys >= first_key
    pages = tl.load(pages_ptr + keys // PAGE_SIZE, is_read, 0)
    return (pages.to(tl.int64) * PAGE_SIZE + keys % PAGE_SIZE) * KV + tl.program_id(0), is_read


@triton.jit
def is_visible(keys, positions, WINDOW: tl.constexpr):
    """Tell which keys each query sees, as [len(positions), len(keys)]."""
    visible = keys[None, :] <= positions[:, None]
    if WINDOW:
        visible &= keys[None, :] > positions[:, None] - WINDOW
    return visible
