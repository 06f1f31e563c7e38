"""Faster forms of the portable kernels for a CPU, which compute in fp32.

They make fewer passes over memory and have their own backward passes. The forward passes are
batch-invariant. The backward passes are only deterministic, and so may use any of torch's kernels.
"""
