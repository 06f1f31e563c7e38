"""Advantage estimators: how much better each sample of a group did than the others."""

import statistics

from rlmesh.types import Group

_STD_EPS = 1e-4  # keeps a nearly tied group from being blown up to full size


def centered(group: Group) -> list[float]:
    """Subtract the group's mean from each reward (Dr. GRPO; Liu et al., 2025)."""
    baseline = statistics.mean(group.rewards)  # in fractions, so equal rewards leave exactly 0.0
    return [reward - baseline for reward in group.rewards]


def standardized(group: Group) -> list[float]:
    """Divide centred rewards by the group's sample standard deviation (GRPO; Shao et al., 2024)."""
    std = statistics.stdev(group.rewards) if len(group.rewards) > 1 else 0.0
    return [value / (std + _STD_EPS) for value in centered(group)]


def leave_one_out(group: Group) -> list[float]:
    """Subtract from each reward the mean of the others (RLOO; Ahmadian et al., 2024)."""
    group_size = len(group.rewards)
    return [value * group_size / max(group_size - 1, 1) for value in centered(group)]
