"""What to train on and how to score it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from os import PathLike
from typing import Any, Protocol

from rlmesh.config.judge import Judge
from rlmesh.config.ranges import SampleCount, Switch, TaskWeight
from rlmesh.types import Message, Row


class _Table(Protocol):
    """A `datasets.Dataset`, a DataFrame or a `pyarrow.Table`."""

    def __getitem__(self, key: Any, /) -> Any: ...


class _Toolset(Protocol):
    """A `PythonTool` or `MCPTools`."""

    def _tools(self) -> Any: ...


Data = str | PathLike[str] | Sequence[str | PathLike[str]] | Sequence[Mapping[str, Any]] | _Table
EvalData = Data | dict[str, Data]
_Grader = Callable[..., Any] | Judge
_Weighted = _Grader | tuple[_Grader, float]
Reward = _Weighted | Sequence[_Weighted] | Mapping[str, _Weighted]


@dataclass(slots=True)
class Task:
    """Rows to prompt with, and the functions that score an episode.

    Args:
        data: A JSON Lines, JSON, CSV, TSV, Excel, Parquet or Arrow file; a folder, pattern or list
            of them; a hub data set's name; a `datasets.Dataset`; a DataFrame; or a list of dicts.
            A task that is only evaluated needs none.
        reward: Returns a number, a dict with a `score`, or None to leave the episode out. It asks
            by argument name for any column, and for `completion`, `raw_completion`, `row` and
            `episode`. One that asks for `group` returns a list. For several, give a list, or a
            dict by name, of functions, `Judge`s and (function, weight) pairs. SFT and distillation
            need none.
        eval_data: Held-out rows, in any of the forms of `data`, or a dict of such sets by name.
        eval_reward: Scores the held-out rows, where that should differ from `reward`.
        encoding: The encoding of the text files in `data` and `eval_data`, such as "cp1251".
            UTF-8, UTF-16, UTF-32 and Windows-1252 are recognised without it.
        prompt: The column that holds text or chat messages, or a function of the row.
        completion: For SFT, the same for the answer. A row without one is read from `messages`.
        images: The column that holds a row's images, for a vision model. By default it is
            `images` or `image`.
        system: A system message, for prompts that bring none.
        tools: Functions that the model may call, a `PythonTool`, and `MCPTools`.
        environment: A class, of which each episode gets an instance. Its constructor asks for
            columns by argument name, and its public methods are tools. A reward or an episode
            function can ask for `environment`. Its `close`, if it has one, is called at the end.
        episode: A function `play(chat, <columns>)`, plain or async, which talks to the policy
            through a `Conversation`. What it returns becomes `episode.result`.
        name: In a mix of tasks, for the metrics.
        weight: In a mix of tasks, its share of the prompts relative to the others.
        shuffle: Draw the rows in a new order in each epoch. With False, they come as they are.
        retire_after: Stop drawing a row once every episode of it has passed, in this many of its
            draws in a row.
    """

    data: Data | None
    reward: Reward | None = None
    _: KW_ONLY
    eval_data: EvalData | None = None
    eval_reward: Reward | None = None
    prompt: str | Callable[[Row], str | list[Message]] = "prompt"
    completion: str | Callable[[Row], str | list[Message]] = "completion"
    images: str | None = None
    system: str | None = None
    tools: Sequence[Callable[..., Any] | _Toolset] = ()
    episode: Callable[..., Any] | None = None
    name: str | None = None
    weight: TaskWeight = 1.0
    encoding: str | None = None
    shuffle: Switch = True
    retire_after: SampleCount | None = None
    environment: Callable[..., Any] | None = None


def is_list_of_files(data: Any) -> bool:
    """Tell whether a task's data is a list of names, and not one of rows."""
    is_list = isinstance(data, list | tuple) and len(data) > 0
    return is_list and all(isinstance(item, str | PathLike) for item in data)
