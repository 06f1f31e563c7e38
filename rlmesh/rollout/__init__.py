"""Rollouts: draw prompts, sample episodes for them with tools and judges, and score those."""
