"""Users' functions, and the arguments that they ask for by name."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rlmesh.data.table import Table
from rlmesh.errors import ConfigError, name_of
from rlmesh.samples import raw_completion_of
from rlmesh.types import Columns, Episode, Group, Message
from rlmesh.workers.remote import Remote

BUILT_IN = ("completion", "row", "episode")
# Released programs may have columns of these names, or arguments with a default, which then win.
UNLESS_COLUMNS = ("raw_completion", "group")
_ADAPTERS = {
    "from_trl": ("completions", "completion_ids", "prompts"),
    "from_verl": ("solution_str", "solution_strs"),
}


@dataclass(frozen=True, kw_only=True)
class GroupContext:
    """What the episodes of one prompt have in common, as far as a reward may ask for it."""

    row: Columns
    place: str  # names the row in errors
    prompt: str | list[Message] = ""  # a text where the row has one and the task adds nothing
    has_turns: bool = False  # the task has tools or an episode function
    tokenizer: Any = None  # None where texts are scored without a model
    num_prompt_tokens: int = 0  # without any prefix, which is part of the completion
    max_steps: int = 0  # of the run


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
        self.takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        by_name = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self.names = [p.name for p in by_name]
        self.required = [p.name for p in by_name if p.default is p.empty]
        self.columns = [name for name in self.required if name not in built_in]
        self.optional_columns = [n for n in self.names if n not in (*self.required, *built_in)]
        self.sees_whole_row = self.takes_all or "row" in self.names
        self.takes_environment = False

    def offer_environment(self, name: str, table: Table) -> None:
        """Have the argument `name` get the task's environment, unless a column has that name."""
        if name in self.names and not any(name in Columns(row) for row in table.rows):
            self.takes_environment = True
            self.columns = [column for column in self.columns if column != name]
            self.optional_columns = [column for column in self.optional_columns if column != name]

    def arguments(self, row: Columns, /, **built_in: Any) -> dict[str, Any]:
        """Return the keyword arguments for one call. A built-in name wins over a column."""
        named = {name: row[name] for name in self.names if name in row}
        if self.takes_all:
            return {**row, **named, **built_in}
        return named | {name: value for name, value in built_in.items() if name in self.names}


class RewardFunction(Remote):
    """One of a task's rewards, with its name and weight, ready to be sent to a worker."""

    none_leaves_out = True  # or else a None only drops this reward from the episode's sum
    accepts_any_episodes = False  # so a group on which it has failed may be tried in parts

    def __init__(self, function: Callable[..., Any], name: str, weight: float) -> None:
        self.signature = Signature(function, f"reward {name}", BUILT_IN)
        self.weight = weight
        is_ours = str(getattr(function, "__module__", "")).startswith("rlmesh.rewards.")
        self.built_in = name_of(function) if is_ours else None  # its name in `rlmesh.rewards`
        self.takes_raw_completion = False
        super().__init__(function, "reward", name)

    @property
    def takes_group(self) -> bool:
        """Whether one call scores all of a prompt's episodes, and returns a list."""
        return self.kind == "group reward"

    def bind(self, table: Table) -> None:
        """Decide which arguments are columns of these rows. Raise ConfigError if none could be."""
        signature = self.signature
        for adapter, names in _ADAPTERS.items():
            if foreign := self._missing_columns(table, names):
                raise ConfigError(
                    f"{signature.label} asks for {foreign[0]!r}, which is no column of "
                    f"{table.name}. If it was written for TRL or verl, give it as "
                    f"rlmesh.rewards.{adapter}(function)"
                )
        built_in = self._missing_columns(table, UNLESS_COLUMNS)
        signature.columns = [name for name in signature.columns if name not in built_in]
        self.takes_raw_completion = "raw_completion" in built_in
        if "group" in built_in:
            self.kind = "group reward"
            if single := {"completion", "episode", *built_in} & {*signature.required} - {"group"}:
                raise ConfigError(
                    f"{signature.label} asks for 'group', which is no column of {table.name} and "
                    f"so is all of a prompt's episodes, and also for one episode's {min(single)!r}"
                    "; read that from each of group.episodes"
                )

    def offer_environment(self, table: Table) -> None:
        """Let the function ask for its episode's `environment`, or a group's `environments`."""
        signature = self.signature
        signature.offer_environment("environments" if self.takes_group else "environment", table)
        if self.takes_group and self._missing_columns(table, ["environment"]):
            raise ConfigError(
                f"{signature.label} scores a group, in which each episode has an environment of "
                "its own; ask for 'environments', which is a list of them"
            )

    def arguments(self, context: GroupContext, episodes: Sequence[Episode]) -> dict[str, Any]:
        """Return the arguments of a call on one episode, or on a group if it takes that."""
        row = context.row
        if self.takes_group:
            return self.signature.arguments(row, row=row, group=Group(episodes=list(episodes)))
        [episode] = episodes
        built_in = {"completion": episode.completion, "row": row, "episode": episode}
        if self.takes_raw_completion:
            built_in["raw_completion"] = raw_completion_of(episode)
        return self.signature.arguments(row, **built_in)

    def _missing_columns(self, table: Table, names: Sequence[str]) -> list[str]:
        """Return those of `names` that the function needs, and that no row has."""
        needed = [name for name in names if name in self.signature.columns]
        if not needed:
            return []
        columns = Columns(dict.fromkeys(name for row in table.rows for name in row))
        return [name for name in needed if name not in columns]
