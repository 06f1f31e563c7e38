"""Ready-made rewards, and adapters for TRL's and verl's. The modules beside this are internal."""

from rlmesh.rewards.adapters import from_trl, from_verl
from rlmesh.rewards.code_grading import unit_tests
from rlmesh.rewards.graders import exact_match, length_penalty, matches, math_answer

__all__ = [
    "exact_match",
    "from_trl",
    "from_verl",
    "length_penalty",
    "matches",
    "math_answer",
    "unit_tests",
]
