"""Triton's helpers for the sizes of a launch. Its own cost the host microseconds for each call."""


def cdiv(size: int, block: int) -> int:
    """Return the number of blocks that cover `size`."""
    return -(-size // block)


def next_power_of_2(size: int) -> int:
    """Return the smallest power of two that is at least `size`."""
    return 1 << (size - 1).bit_length() if size else 0
