"""Changing the number of a pool's replicas, by hand or by its load."""
