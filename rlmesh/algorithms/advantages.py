"""How much better each sample of a group did than the others."""

import statistics

from rlmesh.types import Group

_SPREAD_FLOOR = 1e-4  # keeps a nearly tied group from being blown up to full size


def centered(group: Group) -> list[float]:
    """Each reward less the group's mean (Dr. GRPO; Liu et al., 2025)."""
    baseline = statistics.mean(group.rewards)  # in fractions, so equal rewards leave exactly 0.0
    return [reward - baseline for reward in group.rewards]


def standardized(group: Group) -> list[float]:
    """Centred rewards over the group's sample standard deviation (GRPO; Shao et al., 2024)."""
    spread = statistics.stdev(group.rewards) if len(group.rewards) > 1 else 0.0
    return [value / (spread + _SPREAD_FLOOR) for value in centered(group)]


def leave_one_out(group: Group) -> list[float]:
    """Each reward less the mean of the others (RLOO; Ahmadian et al., 2024)."""
    count = len(group.rewards)
    return [value * count / max(count - 1, 1) for value in centered(group)]
