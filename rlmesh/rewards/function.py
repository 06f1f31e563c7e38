"""Users' functions: their names, and the arguments that they ask for by name."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from rlmesh.errors import ConfigError
from rlmesh.types import Columns
from rlmesh.workers.remote import Remote

BUILT_IN = ("completion", "row", "episode")


def name_of(function: Any) -> str:
    """Return the name of a function, of a partial's function, or of a callable object's class."""
    named = getattr(function, "func", function)  # through functools.partial
    return getattr(named, "__name__", type(named).__name__).strip("<>")


class Signature:
    """What a user's function asks for: columns of the row, and the `built_in` arguments."""

    def __init__(self, function: Any, label: str, built_in: Sequence[str], skip: int = 0) -> None:
        """`label` names the function in errors. Its first `skip` arguments go by position."""
        try:
            parameters = list(inspect.signature(function).parameters.values())[skip:]
        except ValueError as error:
            raise ConfigError(f"{label} must take its arguments by name: {error}") from None
        if any(p.kind is p.POSITIONAL_ONLY for p in parameters):
            raise ConfigError(f"{label} must take its arguments by name")
        self.label = label
        self.has_returned = False  # until then, raising on a whole batch stops the run
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        by_name = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self._names = [p.name for p in by_name]
        self.columns = [p.name for p in by_name if p.default is p.empty and p.name not in built_in]
        self.optional_columns = [
            p.name for p in by_name if p.default is not p.empty and p.name not in built_in
        ]
        self.sees_whole_row = self._takes_all or "row" in self._names

    def arguments(self, row: Columns, /, **built_in: Any) -> dict[str, Any]:
        """Return the keyword arguments for one call. A built-in name wins over a column."""
        named = {name: row[name] for name in self._names if name in row}
        if self._takes_all:
            return {**row, **named, **built_in}
        return named | {name: value for name, value in built_in.items() if name in self._names}


class RewardFunction(Remote):
    """One of a task's rewards, with its name and weight, ready to be sent to a worker."""

    def __init__(self, function: Callable[..., Any], name: str, weight: float) -> None:
        self.signature = Signature(function, f"reward {name}", BUILT_IN)
        self.weight = weight
        is_ours = str(getattr(function, "__module__", "")).startswith("rlmesh.rewards.")
        self.built_in = name_of(function) if is_ours else None  # its name in `rlmesh.rewards`
        super().__init__(function, "reward", name)
