"""Training and evaluation, each written as its algorithm."""
