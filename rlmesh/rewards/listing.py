"""A task's `reward`, in any of its forms, as a list of named and weighted rewards."""

import math
from collections.abc import Mapping
from typing import Any

from rlmesh.config.judge import Judge
from rlmesh.config.task import Reward
from rlmesh.errors import ConfigError, name_of
from rlmesh.rewards.adapted import TrlReward, VerlReward
from rlmesh.rewards.adapters import TrlFunction, VerlFunction
from rlmesh.rewards.code_grading import unit_tests
from rlmesh.rewards.function import RewardFunction
from rlmesh.rewards.judge import JudgeReward
from rlmesh.workers.sandbox import check_sandbox


def reward_functions(reward: Reward, field: str) -> list[RewardFunction]:
    """Check `reward`, and return its functions and judges. `field` names the setting in errors."""
    rewards: dict[str, RewardFunction] = {}
    for key, item in _keyed_items(reward):
        grader, weight = item if _is_weighted(item) else (item, 1.0)
        if not (isinstance(grader, Judge) or callable(grader)) or not math.isfinite(weight):
            raise ConfigError(
                f"{field} takes functions, judges and pairs of one and a finite weight, "
                f"not {item!r:.80}"
            )
        name = str(key or _default_name(grader))
        if name in rewards:
            raise ConfigError(f"{field} has two rewards named {name!r}; name them in a dict")
        if getattr(grader, "func", grader) is unit_tests:  # or a partial of it
            check_sandbox()
        if isinstance(grader, Judge):
            rewards[name] = JudgeReward(grader, name, weight)
        elif isinstance(grader, TrlFunction):
            rewards[name] = TrlReward(grader, name, weight)
        elif isinstance(grader, VerlFunction):
            rewards[name] = VerlReward(grader, name, weight)
        else:
            rewards[name] = RewardFunction(grader, name, weight)
    if not rewards:
        raise ConfigError(f"{field} is empty")
    return list(rewards.values())


def _keyed_items(reward: Reward) -> list[tuple[Any, Any]]:
    """Return each reward with its key, which is None unless they come in a dict."""
    if isinstance(reward, Mapping):
        return list(reward.items())
    if isinstance(reward, list | tuple) and not _is_weighted(reward):
        return [(None, item) for item in reward]
    return [(None, reward)]


def _default_name(grader: Any) -> str:
    if isinstance(grader, Judge):
        return grader.name or "judge"
    return name_of(grader)


def _is_weighted(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], int | float)
