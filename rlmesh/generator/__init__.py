"""Sampling: vLLM's engine decides what runs when, and rlmesh's decoder computes it."""
