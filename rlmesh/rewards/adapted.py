"""The arguments that TRL's `GRPOTrainer` and verl's reward managers give a reward function."""

from collections.abc import Mapping, Sequence
from copy import copy
from types import SimpleNamespace
from typing import Any

from rlmesh.data.table import Table
from rlmesh.errors import ConfigError
from rlmesh.rewards.adapters import TrlFunction, VerlFunction
from rlmesh.rewards.function import GroupContext, RewardFunction, Signature
from rlmesh.samples import raw_completion_of
from rlmesh.types import Columns, Episode, Message
from rlmesh.workers.remote import is_async

_TRL_ARGUMENTS = (
    *("prompts", "completions", "completion_ids"),
    *("trainer_state", "log_extra", "log_metric"),
)
_TRL_WITHHELD_COLUMNS = ("prompt", "completion", "completion_ids")
_VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
_VERL_COLUMNS = ("data_source", "reward_model", "ground_truth", "extra_info")


class TrlReward(RewardFunction):
    """A reward from `from_trl`. It scores a group at a time."""

    none_leaves_out = False
    accepts_any_episodes = True

    def __init__(self, adapter: TrlFunction, name: str, weight: float) -> None:
        super().__init__(adapter, name, weight)
        self.signature = Signature(adapter.function, f"reward {name}", _TRL_ARGUMENTS)
        self.kind = "group reward"
        self.is_async = is_async(adapter.function)
        self.built_in = None

    def bind(self, table: Table) -> None:
        """Every argument that is not TRL's own is a column, so there is nothing to decide."""

    def arguments(self, context: GroupContext, episodes: Sequence[Episode]) -> dict[str, Any]:
        signature = self.signature
        columns = {
            name: _repeated(value, len(episodes))
            for name, value in context.row.items()
            if name not in _TRL_WITHHELD_COLUMNS or name in signature.names
        }
        state = SimpleNamespace(global_step=episodes[0].version, max_steps=context.max_steps)
        built_in: dict[str, Any] = {
            "prompts": _repeated(context.prompt, len(episodes)),
            "completions": [_trl_completion(context, episode) for episode in episodes],
            "trainer_state": state,
            "log_extra": None,  # the worker puts in the two hooks
            "log_metric": None,
        }
        if context.tokenizer is not None or "completion_ids" in signature.required:
            built_in["completion_ids"] = [_completion_ids(context, e) for e in episodes]
        return signature.arguments(Columns(columns), **built_in)


class VerlReward(RewardFunction):
    """A reward from `from_verl`."""

    accepts_any_episodes = True

    def __init__(self, adapter: VerlFunction, name: str, weight: float) -> None:
        super().__init__(adapter, name, weight)
        self.is_async = is_async(adapter.function)
        self.built_in = None
        signature = Signature(adapter.function, f"reward {name}", ())
        # The batch manager passes a list of each argument, under its plural.
        self._suffix = "s" if "solution_strs" in signature.names else ""
        if self._suffix:
            self.kind = "group reward"
        given = [argument + self._suffix for argument in _VERL_ARGUMENTS]
        if unknown := [argument for argument in signature.required if argument not in given]:
            raise ConfigError(
                f"reward {name} asks for {unknown[0]!r}, and verl passes only {', '.join(given)}; "
                "set any other argument with functools.partial"
            )
        signature.columns = ["data_source"] if given[0] in signature.required else []
        signature.optional_columns = [c for c in _VERL_COLUMNS if c not in signature.columns]
        signature.sees_whole_row = False
        self.signature = signature

    def bind(self, table: Table) -> None:
        """Raise ConfigError for a row from which the arguments cannot be made."""
        signature = self.signature
        truth = f"ground_truth{self._suffix}"
        takes_truth = truth in signature.names or signature.takes_all
        for index, values in enumerate(table.rows):
            row = Columns(values)
            lacks_truth = takes_truth and "ground_truth" not in _verl_columns(row)
            if lacks_truth and isinstance(row.get("reward_model"), str):
                raise _not_a_dict(table, index, "reward_model")
            if lacks_truth and truth in signature.required:
                raise ConfigError(
                    f"{signature.label} asks for 'ground_truth', but {table.place(index)} has "
                    "it neither in a dict in the column 'reward_model' nor as a column"
                )
            if not isinstance(row.get("extra_info") or {}, Mapping):
                raise _not_a_dict(table, index, "extra_info")

    def arguments(self, context: GroupContext, episodes: Sequence[Episode]) -> dict[str, Any]:
        each = [_verl_arguments(context, episode) for episode in episodes]
        arguments = each[0]
        if self.takes_group:
            arguments = {f"{name}s": [one[name] for one in each] for name in arguments}
        return self.signature.arguments(Columns(), **arguments)


def _not_a_dict(table: Table, row: int, column: str) -> ConfigError:
    return ConfigError(
        f"{table.place(row)}: {column} must be a dict, not {table[row][column]!r:.80}; save the "
        "data as Parquet or JSON Lines"
    )


def _repeated(value: Any, count: int) -> list[Any]:
    """Return a value for each completion. A function may append to one list and not change all."""
    return [copy(value) if isinstance(value, list | dict) else value for _ in range(count)]


def _completion_ids(context: GroupContext, episode: Episode) -> list[int]:
    """Return every token after the prompt, the end token and any tools' results included."""
    return episode.tokens[context.num_prompt_tokens :]


def _decoded(context: GroupContext, episode: Episode) -> str:
    """Return the text that both frameworks score: with its reasoning, and no special token."""
    if context.tokenizer is None:
        return raw_completion_of(episode)
    return context.tokenizer.decode(_completion_ids(context, episode), skip_special_tokens=True)


def _trl_completion(context: GroupContext, episode: Episode) -> str | list[Message]:
    if context.has_turns:
        return episode.messages[episode.prompt_messages :]
    text = _decoded(context, episode)
    return text if isinstance(context.prompt, str) else [{"role": "assistant", "content": text}]


def _verl_columns(row: Columns) -> dict[str, Any]:
    """Return the row's `data_source` and `ground_truth`, as far as it has them."""
    found = {name: row[name] for name in ("data_source", "ground_truth") if name in row}
    reward_model = row.get("reward_model")
    if isinstance(reward_model, Mapping) and "ground_truth" in reward_model:
        found["ground_truth"] = reward_model["ground_truth"]
    return found


def _verl_arguments(context: GroupContext, episode: Episode) -> dict[str, Any]:
    turns = episode.messages[episode.prompt_messages :]
    # verl counts the prompt, each answer, and each round of tools' results between two answers.
    num_turns = 2 * sum(message["role"] == "assistant" for message in turns)
    added = {"num_turns": num_turns, "rollout_reward_scores": {}}
    return _verl_columns(context.row) | {
        "solution_str": _decoded(context, episode),
        "extra_info": {**(context.row.get("extra_info") or {}), **added},
    }
