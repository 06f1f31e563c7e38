"""`from_trl` and `from_verl`, and what they do around a function in its worker process."""

import inspect
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from statistics import fmean
from typing import Any

from rlmesh.errors import ConfigError, name_of


def from_trl(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a reward that calls one of TRL's reward functions as `GRPOTrainer` does.

    Each call has the completions of one group. As in TRL, a None drops only this function from the
    episode's sum, and an episode is left out if all of its rewards are None.
    """
    return TrlFunction(_checked(function, "from_trl"))


def from_verl(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a reward that calls one of verl's `compute_score` functions, on verl's columns.

    It gets those of `data_source`, `solution_str`, `ground_truth` and `extra_info` that it takes.
    One that takes `solution_strs`, as for verl's batch manager, gets the lists of one group.
    """
    return VerlFunction(_checked(function, "from_verl"))


def _checked(function: Any, adapter: str) -> Callable[..., Any]:
    if isinstance(function, list | tuple):
        raise ConfigError(f"{adapter} takes one function; write [{adapter}(f) for f in functions]")
    if not callable(function) or hasattr(function, "forward"):
        raise ConfigError(
            f"{adapter} takes a function, not {function!r:.60}. A reward model must be called by "
            "one, and a model that writes its verdict is an rlmesh.Judge"
        )
    return function


class _Adapter:
    """A function of another framework, under its own name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.__name__ = name_of(function)


class VerlFunction(_Adapter):
    """Marks a function as verl's. What it returns needs no translation."""

    def __call__(self, /, **arguments: Any) -> Any:
        return self.function(**arguments)


class TrlFunction(_Adapter):
    """Calls a function with TRL's logging hooks, and returns what it logs with its rewards."""

    def __call__(self, /, **arguments: Any) -> Any:
        log = _TrlLog()
        hooks = {"log_metric": log.add_metric, "log_extra": log.add_extra}
        result = self.function(**{name: hooks.get(name, v) for name, v in arguments.items()})
        return log.joined_later(result) if inspect.isawaitable(result) else log.joined(result)


class _TrlLog:
    """What one call has passed to `log_metric` and `log_extra`."""

    def __init__(self) -> None:
        self._metrics = defaultdict[str, list[float]](list)
        self._extras = defaultdict[str, list[Any]](list)

    def add_metric(self, name: str, value: float) -> None:
        self._metrics[name].append(value)

    def add_extra(self, column: str, values: Iterable[Any]) -> None:
        self._extras[column].extend(values)

    def joined(self, rewards: Any) -> Any:
        """Return a dict for each reward, with its `score` and what was logged of its episode."""
        if isinstance(rewards, str | Mapping) or not isinstance(rewards, Iterable):
            return rewards  # the caller reports it
        results = []
        for index, reward in enumerate(rewards):
            result = {name: fmean(values) for name, values in self._metrics.items()}
            result |= {name: v[index] for name, v in self._extras.items() if index < len(v)}
            is_nan = reward != reward  # which is how TRL itself holds a None
            own = reward if isinstance(reward, Mapping) else {"score": None if is_nan else reward}
            results.append({**result, **own})
        return results

    async def joined_later(self, rewards: Awaitable[Any]) -> Any:
        return self.joined(await rewards)
