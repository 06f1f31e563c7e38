"""Monarch: where each role runs, its actor, and the driver's handle on them all."""
