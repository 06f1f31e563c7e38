"""Scoring sampled sequences and learning from them."""
