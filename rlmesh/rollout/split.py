"""A task's training or held-out rows, opened and checked, with all that their episodes need."""

import inspect
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from rlmesh.config.task import Reward, Task
from rlmesh.data.table import Table, open_table
from rlmesh.errors import ConfigError
from rlmesh.rewards.function import BUILT_IN, RewardFunction, Signature, name_of
from rlmesh.rewards.listing import reward_functions
from rlmesh.rollout.tools import Tools
from rlmesh.workers.remote import is_async


@dataclass(frozen=True)
class Split:
    task: Task
    table: Table
    rewards: list[RewardFunction]
    tools: Tools
    play: tuple[Callable[..., Awaitable[Any]], Signature] | None

    @staticmethod
    def open(task: Task, field: str, held_out: bool) -> "Split":
        """`field` is the config's that holds the task."""
        if not isinstance(task.system, str | None):
            raise ConfigError(f"{field}.system must be a text, not {type(task.system).__name__}")
        if not isinstance(task.prompt, str) and not callable(task.prompt):
            raise ConfigError(f"{field}.prompt must be a column's name or a function of the row")
        if not isinstance(task.images, str | None):
            raise ConfigError(f"{field}.images must be a column's name")
        if not isinstance(task.encoding, str | None):
            raise ConfigError(f'{field}.encoding must be the name of one, such as "cp1251"')
        own = held_out and task.eval_reward is not None
        reward: Any = task.eval_reward if own else task.reward
        rewards = reward_functions(reward, f"{field}.{'eval_reward' if own else 'reward'}")
        signatures, play = [function.signature for function in rewards], None
        if task.episode is not None:
            play = task.episode, _play_signature(task.episode, field)
            signatures.append(play[1])

        wanted = [column for signature in signatures for column in signature.columns]
        prompt = task.prompt if isinstance(task.prompt, str) else None
        wanted += [] if prompt is None else [prompt]
        name, part = ("eval_data", "test") if held_out else ("data", "train")
        table = open_table(
            getattr(task, name),
            f"{field}.{name}",
            wanted,
            part,
            prompt=prompt,
            encoding=task.encoding,
        )
        _require_columns(table, signatures)
        return Split(task, table, rewards, Tools(task.tools), play)

    def trust_functions(self) -> None:
        """In a resumed run they have worked before, so a batch of errors only gets a warning."""
        for signature in [f.signature for f in self.rewards] + (
            [self.play[1]] if self.play else []
        ):
            signature.has_returned = True

    def with_reward(self, reward: Reward) -> "Split":
        rewards = reward_functions(reward, "reward")
        _require_columns(self.table, [function.signature for function in rewards])
        return replace(self, rewards=rewards)


def _play_signature(play: Any, field: str) -> Signature:
    if not is_async(play) or not inspect.signature(play).parameters:
        raise ConfigError(f"{field}.episode must be an `async def play(chat, <columns>)`")
    return Signature(play, f"episode function {name_of(play)}", ["row"], skip=1)


def _require_columns(table: Table, signatures: list[Signature]) -> None:
    for column, label in {c: s.label for s in signatures for c in s.columns}.items():
        deque(table.column(column, label, BUILT_IN), maxlen=0)
