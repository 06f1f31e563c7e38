"""Ready-made rewards. The modules beside this one, which run rewards, are internal."""

from rlmesh.rewards.graders import exact_match, length_penalty, matches, math_answer

__all__ = ["exact_match", "length_penalty", "matches", "math_answer"]
