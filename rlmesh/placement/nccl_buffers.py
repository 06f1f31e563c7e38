"""Estimate the memory that NCCL takes on a GPU, outside of torch's allocator.

The sizes are the defaults in the source of NCCL 2.28.9, for a node of H100s. None was measured.
"""

from collections.abc import Collection

_MIB = 1 << 20
# Both directions of one channel to one peer: the three protocols' buffers (4, 4.7 and 0.5 MiB, in
# init.cc), and a header for each direction, rounded up to 2 MiB (transport/p2p.cc).
_CONNECTION_BYTES = 12 * _MIB
# NCCL derives the channels from the topology. These are assumed for NVLink at 370 GB/s.
_RING_CHANNELS = 24
_ALL_TO_ALL_CHANNELS = 32  # the next power of two (graph/paths.cc)
_NVLS_BYTES = 32 * _MIB  # for each GPU of the group: 16 channels of 2 MiB (transport/nvls.cc)
_NODE_GPUS = 8  # peers on other nodes share a few buffers


def nccl_bytes(collective_sizes: Collection[int], all_to_all_sizes: Collection[int]) -> int:
    """Return the buffers of one rank, which is in a process group of each of these sizes.

    NCCL connects on first use: to two neighbours for a ring or a tree, and to every peer for an
    all-to-all. A group that does both is in both collections.
    """
    total = 0
    for size in collective_sizes:
        total += min(size - 1, 2) * _RING_CHANNELS * _CONNECTION_BYTES
        if size > 1:
            total += min(size, _NODE_GPUS) * _NVLS_BYTES
    for size in all_to_all_sizes:
        total += (min(size, _NODE_GPUS) - 1) * _ALL_TO_ALL_CHANNELS * _CONNECTION_BYTES
    return total
