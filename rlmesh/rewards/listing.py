"""A task's `reward`, in any of its forms, as a list of named and weighted rewards."""

import math
from collections.abc import Mapping
from typing import Any

from rlmesh.config.judge import Judge
from rlmesh.config.task import Reward
from rlmesh.errors import ConfigError
from rlmesh.rewards.function import RewardFunction, name_of
from rlmesh.rewards.judge import JudgeReward


def reward_functions(reward: Reward, field: str) -> list[RewardFunction]:
    """`field` is the task's that holds `reward`."""
    named: list[tuple[Any, Any]]
    if isinstance(reward, Mapping):
        named = list(reward.items())
    elif isinstance(reward, list | tuple) and not _is_weighted(reward):
        named = [(None, item) for item in reward]
    else:
        named = [(None, reward)]
    functions: dict[str, RewardFunction] = {}
    for given, item in named:
        function, weight = item if _is_weighted(item) else (item, 1.0)
        is_judge = isinstance(function, Judge)
        if not (is_judge or callable(function)) or not math.isfinite(weight):
            raise ConfigError(
                f"{field} takes functions, judges and pairs of one and a finite weight, "
                f"not {item!r:.80}"
            )
        if (
            name := str(given or (function.name or "judge" if is_judge else name_of(function)))
        ) in functions:
            raise ConfigError(f"{field} has two rewards named {name!r}; name them in a dict")
        functions[name] = (JudgeReward if is_judge else RewardFunction)(function, name, weight)
    if not functions:
        raise ConfigError(f"{field} is empty")
    return list(functions.values())


def _is_weighted(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], int | float)
