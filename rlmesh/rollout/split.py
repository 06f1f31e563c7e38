"""Open and check a task's training or held-out rows, with the functions that they are used by."""

import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from rlmesh.config.task import Reward, Task
from rlmesh.data.libraries import is_named_sets
from rlmesh.data.table import Table, copy_row, open_table
from rlmesh.errors import ConfigError, describe_user_error, name_of
from rlmesh.rewards.function import (
    BUILT_IN,
    UNLESS_COLUMNS,
    GroupContext,
    RewardFunction,
    Signature,
)
from rlmesh.rewards.listing import reward_functions
from rlmesh.rollout.digests import digest
from rlmesh.rollout.shared_state import warn_of_bound_methods, warn_of_class_attributes
from rlmesh.rollout.tools import Tools
from rlmesh.types import Columns, Message

logger = logging.getLogger(__name__)

_RANDOMNESS_TRIALS = 64


class EpisodeFunction(NamedTuple):
    """A task's `episode`, and the columns that it asks for."""

    function: Callable[..., Any]
    signature: Signature


@dataclass(frozen=True)
class Split:
    """The training rows or the held-out rows of one task, with its rewards and tools."""

    task: Task
    table: Table
    rewards: list[RewardFunction]
    tools: Tools
    episode_function: EpisodeFunction | None
    name: str | None = None  # of one of several named sets of held-out rows

    @staticmethod
    def open(
        task: Task, field: str, held_out: bool, with_answers: bool = False, label: str | None = None
    ) -> "Split":
        """Open `task.data`, or `task.eval_data` if `held_out`, and check the task against it.

        `field` is the task's name in errors, such as "task" or "task[1]". SFT's rows come
        `with_answers`, and its training rows are neither sampled nor scored. `label` names the
        rows in errors, if they are not that field itself.
        """
        _check_types(task, field)
        if with_answers and not held_out:
            task = replace(task, reward=None, episode=None)
        rewards = []
        if held_out and task.eval_reward is not None:
            rewards = reward_functions(task.eval_reward, f"{field}.eval_reward")
        elif task.reward is not None:
            rewards = reward_functions(task.reward, f"{field}.reward")
        episode_function = None
        if task.episode is not None:
            episode_function = _episode_function(task.episode, field)
        tools = Tools(task.tools, task.environment)
        if not held_out or task.data is None:
            warn_of_bound_methods(task.tools, field)
            if tools.environment is not None:
                warn_of_class_attributes(tools.environment_class)
        # SFT's training rows need the environment's schemas, and none of its columns.
        is_played = held_out or not with_answers
        environment = tools.environment.signature if tools.environment and is_played else None
        signatures = _signatures(rewards, episode_function, environment)

        columns = [column for signature in signatures for column in signature.columns]
        prompt_column = task.prompt if isinstance(task.prompt, str) else None
        if prompt_column is not None:
            columns.append(prompt_column)
        if with_answers:
            columns += [name for name in (task.completion, "messages") if isinstance(name, str)]
        data: Any = task.eval_data if held_out else task.data
        table = open_table(
            data,
            label or (f"{field}.eval_data" if held_out else f"{field}.data"),
            columns,
            "test" if held_out else "train",
            prompt=prompt_column,
            encoding=task.encoding,
        )
        _bind(table, rewards, episode_function, environment)
        return Split(task, table, rewards, tools, episode_function)

    @property
    def signatures(self) -> list[Signature]:
        """The signatures of the rewards, and of any episode function and environment."""
        return _signatures(self.rewards, self.episode_function, self._environment)

    @property
    def may_hold_processes(self) -> bool:
        """Whether an episode may keep a process of its own: an agent, a server or an instance's."""
        return bool(self.episode_function or self.tools.instance_specs)

    @property
    def _environment(self) -> Signature | None:
        return self.tools.environment.signature if self.tools.environment else None

    def value_of(self, field: Literal["prompt", "completion"], row: int, values: Columns) -> Any:
        """Return what that field of the task, a column or a function, gives for a row's values."""
        source = self.task.prompt if field == "prompt" else self.task.completion
        if isinstance(source, str):
            if source not in values:
                raise self.table.missing_column(row, source, f"task.{field}")
            return values[source]
        try:
            return source(copy_row(values))
        except Exception as error:
            cause = describe_user_error(error)
            raise ConfigError(f"on {self.table.place(row)}, task.{field} raised {cause}") from error

    @cached_property
    def has_random_prompts(self) -> bool:
        """Whether the prompt function is seen to give one row two different prompts."""
        make_prompt = self.task.prompt
        if isinstance(make_prompt, str):
            return False
        for trial in range(_RANDOMNESS_TRIALS):
            row = self.table[trial * len(self.table.rows) // _RANDOMNESS_TRIALS]
            try:
                if digest(make_prompt(copy_row(row))) != digest(make_prompt(copy_row(row))):
                    return True
            except Exception:  # it did not raise on this row when the prompts were checked
                return True
        return False

    def context(self, row: int, messages: list[Message], is_text: bool) -> GroupContext:
        """Return what the rewards may know of a row. `is_text` is the form of its own prompt."""
        has_turns = bool(self.tools.schemas or self.task.episode)
        stays_text = is_text and len(messages) == 1 and not has_turns
        return GroupContext(
            row=self.table[row],
            place=self.table.place(row),
            prompt=messages[0]["content"] if stays_text else messages,
            has_turns=has_turns,
        )

    def trust_functions(self) -> None:
        """Make a whole batch of errors from a user's function a warning, and not the run's end.

        This is for a resumed run, in which the functions have worked before.
        """
        for signature in (
            *self.signatures,
            *(spec.signature for spec in self.tools.instance_specs),
        ):
            signature.has_returned = True

    def with_reward(self, reward: Reward) -> "Split":
        """Return a copy that is scored by `reward`, whose columns the rows must have."""
        rewards = reward_functions(reward, "reward")
        _bind(self.table, rewards, None, self._environment)
        return replace(self, task=replace(self.task, reward=reward), rewards=rewards)


def open_held_out(task: Task, field: str, with_answers: bool, label: str) -> list[Split]:
    """Open `task.eval_data`, or each of its named sets. `label` names it in errors."""
    data: Any = task.eval_data
    if not is_named_sets(data):
        splits = [Split.open(task, field, True, with_answers, label)]
        if type(data) is dict and len(data) > 1:
            logger.warning(
                f"{label} is taken for a data set's splits, so only 'test' is evaluated; to "
                "evaluate each of them, give that one another name"
            )
        return splits
    splits = []
    for name, rows in data.items():
        if not isinstance(name, str) or not name.strip():
            raise ConfigError(f"each set of {label} needs a text as its name, not {name!r:.60}")
        one_set = replace(task, eval_data=rows)
        split = Split.open(one_set, field, True, with_answers, f"{label}[{name!r}]")
        splits.append(replace(split, name=name))
    return splits


def _check_types(task: Task, field: str) -> None:
    if not isinstance(task.system, str | None):
        raise ConfigError(f"{field}.system must be a text, not {type(task.system).__name__}")
    for name, source in (("prompt", task.prompt), ("completion", task.completion)):
        if not isinstance(source, str) and not callable(source):
            raise ConfigError(f"{field}.{name} must be a column's name or a function of the row")
    if not isinstance(task.images, str | None):
        raise ConfigError(f"{field}.images must be a column's name")
    if not isinstance(task.encoding, str | None):
        raise ConfigError(f'{field}.encoding must be the name of one, such as "cp1251"')


def _episode_function(function: Any, field: str) -> EpisodeFunction:
    if not callable(function) or not inspect.signature(function).parameters:
        raise ConfigError(f"{field}.episode must be a function `play(chat, <columns>)`")
    label = f"episode function {name_of(function)}"
    return EpisodeFunction(function, Signature(function, label, ["row"], skip=1))


def _signatures(
    rewards: list[RewardFunction],
    episode_function: EpisodeFunction | None,
    environment: Signature | None,
) -> list[Signature]:
    signatures = [function.signature for function in rewards]
    if episode_function is not None:
        signatures.append(episode_function.signature)
    if environment is not None:
        signatures.append(environment)
    return signatures


def _bind(
    table: Table,
    rewards: list[RewardFunction],
    episode_function: EpisodeFunction | None,
    environment: Signature | None,
) -> None:
    """Tell the rewards their rows. Raise ConfigError if one lacks a column that is needed."""
    for reward in rewards:
        reward.bind(table)
        if environment is not None:
            reward.offer_environment(table)
    if environment is not None and episode_function is not None:
        episode_function.signature.offer_environment("environment", table)
    signatures = _signatures(rewards, episode_function, environment)
    readers = {column: signature.label for signature in signatures for column in signature.columns}
    for column, label in readers.items():
        for _ in table.column(column, label, BUILT_IN + UNLESS_COLUMNS):
            pass  # reading a column checks each of its rows
