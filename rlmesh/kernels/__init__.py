"""Batch-invariant kernels: a token's result depends on its own context, never on its batch.

Each file holds one operation in two forms: a Triton kernel with its launcher, and a portable torch
version whose name ends in `_torch`. `registry` bundles them into the sets that a model runs on.

In shapes, T is packed tokens, D the hidden size, H query heads, KV key-value heads, R rows of
logits and V the vocabulary. A matmul is [M, K] @ [N, K].T. `d_x` is the loss's gradient for `x`.
"""
