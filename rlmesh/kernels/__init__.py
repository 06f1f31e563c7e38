"""Exact operations: a token's result depends on its own context alone, never on its batch.

Each file holds one operation in two forms, Triton and portable torch. `sets` bundles them.
"""
