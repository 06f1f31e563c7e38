"""Find the decoding sequences that start with the same pages, as the samples of a group do."""

import numpy as np

from rlmesh.kernels.attention import KEY_BLOCK, SHARED_TILE_ROWS


def max_tiles(size: int) -> int:
    """Spare tiles take time too, so there are only enough for groups of four."""
    return size // 4


def shared_keys(
    pages: np.ndarray, size: int, page_size: int, group: int
) -> tuple[np.ndarray, np.ndarray]:
    """The arrays of `SharedPrefix`, for a page table of `size` rows of which `pages` are in use."""
    # Each sequence writes to a page of its own, so any two rows differ somewhere.
    with_next = ((pages[1:] != pages[:-1]).argmax(1) * page_size // KEY_BLOCK).tolist()
    tiles, num_blocks = np.zeros((max_tiles(size), 3), np.int32), np.zeros(size, np.int32)
    first = num_tiles = 0
    while first < len(with_next) and num_tiles < len(tiles):
        # A tile takes neighbours for as long as that saves more reading. So groups with only a
        # system prompt in common are kept apart.
        count, blocks = 1, 0
        for common in with_next[first : first + max(SHARED_TILE_ROWS // group - 1, 0)]:
            fewer = min(common, blocks or common)
            if count * fewer <= (count - 1) * blocks:
                break
            count, blocks = count + 1, fewer
        if blocks:
            num_tiles += 1  # from the end, where the kernel starts
            tiles[-num_tiles] = first * group, count * group, first * pages.shape[1]
            num_blocks[first : first + count] = blocks
        first += count
    return tiles, num_blocks
