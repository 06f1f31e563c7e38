"""Find the decoding sequences that share a prefix in the KV cache, as a group's samples do.

The attention kernel then reads such a prefix once for all of them, as in cascade attention.
"""

import numpy as np

from rlmesh.kernels.attention import KEY_BLOCK, max_shared_tokens
from rlmesh.models.layers.block import AttentionKind

# Below any of these, the pass over the prefixes costs an H100 more than the reads that it saves.
_MIN_SEQUENCES = 32
_MIN_BLOCKS = 320  # that the sequences share with their neighbours, all together
_MIN_BLOCKS_PER_SEQUENCE = 2


def is_worth_sharing(page_table: np.ndarray, page_size: int) -> bool:
    """Tell whether these sequences have enough keys in common to read them once."""
    if len(page_table) < _MIN_SEQUENCES:
        return False
    num_blocks = int((_keys_shared_with_next(page_table, page_size) // KEY_BLOCK).sum())
    return num_blocks >= max(_MIN_BLOCKS, _MIN_BLOCKS_PER_SEQUENCE * len(page_table))


def max_tiles(batch_size: int) -> int:
    """Return how many shared tiles a batch has: enough for groups of four, as spares cost time."""
    return batch_size // 4


def shared_keys(
    page_table: np.ndarray,
    positions: np.ndarray,
    batch_size: int,
    page_size: int,
    kind: AttentionKind,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `tiles` and `num_blocks` of a `SharedPrefix` for a padded decode batch.

    `page_table` and `positions` have only the real sequences, and `batch_size` counts the padding.
    """
    keys_shared_with_next = _keys_shared_with_next(page_table, page_size)
    if kind.window:
        # Entries before a window are null or out of date, so they can be equal by chance.
        earlier = np.minimum(positions[1:], positions[:-1])
        later = np.maximum(positions[1:], positions[:-1])
        keys_shared_with_next = np.minimum(keys_shared_with_next, earlier)
        keys_shared_with_next[keys_shared_with_next <= later - kind.window + 1] = 0
    blocks_shared_with_next = (keys_shared_with_next // KEY_BLOCK).tolist()
    max_neighbours = max_shared_tokens(kind.queries_per_kv) - 1

    tiles = np.zeros((max_tiles(batch_size), 3), np.int32)
    num_blocks = np.zeros(batch_size, np.int32)
    first = 0
    num_tiles = 0
    while first < len(blocks_shared_with_next) and num_tiles < len(tiles):
        num_sequences, blocks = _grow_tile(blocks_shared_with_next[first : first + max_neighbours])
        if blocks:
            num_tiles += 1
            # The tiles are filled from the end, where the kernel starts.
            tiles[-num_tiles] = (first, num_sequences, first * page_table.shape[1])
            num_blocks[first : first + num_sequences] = blocks
        first += num_sequences
    return tiles, num_blocks


def _keys_shared_with_next(page_table: np.ndarray, page_size: int) -> np.ndarray:
    # Each sequence writes to a page of its own, so any two rows differ somewhere.
    return (page_table[1:] != page_table[:-1]).argmax(1) * page_size


def _grow_tile(blocks_shared_with_next: list[int]) -> tuple[int, int]:
    """Return how many sequences one tile takes, and how many key blocks all of them share.

    A tile takes in the next sequence only if that saves more reads. So groups that have no more
    than a system prompt in common get separate tiles.
    """
    num_sequences = 1
    blocks = 0
    for shared in blocks_shared_with_next:
        blocks_with_next = min(shared, blocks) if blocks else shared
        reads_saved = (num_sequences - 1) * blocks
        reads_saved_with_next = num_sequences * blocks_with_next
        if reads_saved_with_next <= reads_saved:
            break
        num_sequences += 1
        blocks = blocks_with_next
    return num_sequences, blocks
