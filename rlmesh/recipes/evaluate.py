"""Evaluation: answer the held-out rows, score the answers, and take a recipe's own measure."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

import numpy as np

from rlmesh.rollout.demonstrations import Demonstration
from rlmesh.rollout.episodes import RngStream
from rlmesh.rollout.manager import RolloutManager
from rlmesh.rollout.prompts import Prompt, PromptDataset
from rlmesh.rollout.split import Split
from rlmesh.samples import ArrayEpisode, with_lists
from rlmesh.steps import EvaluatedSet, RewardInfo, RowTotal
from rlmesh.types import Episode

_ANSWER_COLUMNS = ("answer", "solution", "ground_truth", "reward_model")
_MAX_ANSWER_CHARACTERS = 10_000  # a column may hold a whole suite of tests


@dataclass(frozen=True)
class Measure:
    """A held-out figure of a recipe, which is a mean over tokens and is best when it is low.

    `per_token(prompts, episodes)` is called for each set. It returns an array of values for each
    prompt, or with `needs_samples` for each episode. NaN marks a token that does not count.
    Only episodes that have sampled tokens are passed.
    """

    name: Literal["loss", "kl"]
    needs_samples: bool
    per_token: Callable[[list[Prompt], list[ArrayEpisode]], Awaitable[Sequence[np.ndarray]]]


async def evaluate(
    rollout_manager: RolloutManager,
    datasets: Sequence[PromptDataset],
    version: int,
    max_rows: int | None = None,
    measure: Measure | None = None,
) -> list[EvaluatedSet]:
    """Return what one version of the weights makes of each set, or of `max_rows` rows of each.

    A set without rewards is not sampled if there is a measure that needs no samples. Greedy
    answers are no samples, so for a measure that needs some, the rows are then answered once more.
    """
    prompts = await asyncio.to_thread(_prompts_of, datasets, max_rows)
    needs_samples = measure is None or measure.needs_samples
    to_sample = [
        set_prompts if needs_samples or dataset.split.rewards else []
        for dataset, set_prompts in zip(datasets, prompts, strict=True)
    ]
    config = rollout_manager.config
    splits = [dataset.split for dataset in datasets]
    episodes = await _sample(rollout_manager, splits, to_sample, config.eval.temperature, version)
    measured = episodes
    if measure is not None and measure.needs_samples and not config.eval.temperature:
        splits = [replace(split, rewards=[]) for split in splits]
        temperature = config.rollout.temperature
        measured = await _sample(rollout_manager, splits, prompts, temperature, version)

    results = []
    by_set = zip(datasets, prompts, episodes, measured, strict=True)
    for dataset, set_prompts, set_episodes, set_measured in by_set:
        num_skipped = len(_chosen_rows(dataset, max_rows)) - len(set_prompts)
        dataset.report_skipped(num_skipped)
        measures: dict[str, list[RowTotal]] = {}
        if measure is not None:
            measures[measure.name] = await _row_totals(measure, set_prompts, set_measured)
        listed = await asyncio.to_thread(list[Episode], map(with_lists, set_episodes))
        answers = await asyncio.to_thread(_answers, dataset, set_prompts) if listed else {}
        results.append(
            EvaluatedSet(
                task=dataset.task_name,
                name=dataset.split.name,
                weight=dataset.weight,
                rewards=[RewardInfo(r.name, r.weight, r.built_in) for r in dataset.split.rewards],
                episodes=listed,
                answers=answers,
                skipped_prompts=num_skipped,
                measures=measures,
            )
        )
    return results


def _chosen_rows(dataset: PromptDataset, max_rows: int | None) -> list[int]:
    """Return a subset that depends on nothing but the sizes, so that runs can be compared."""
    return sorted(np.random.default_rng(0).permutation(dataset.num_rows)[:max_rows].tolist())


def _prompts_of(datasets: Sequence[PromptDataset], max_rows: int | None) -> list[list[Prompt]]:
    """Return the usable prompts of each set.

    A row's random numbers depend neither on `max_rows` nor on the other sets of its task.
    """
    task_rows: dict[int, int] = {}
    prompts = []
    for dataset in datasets:
        task = dataset.task_index
        task_rows[task] = max(task_rows.get(task, 0), dataset.num_rows)
        first_draw = sum(count for other, count in task_rows.items() if other != task)
        found = (dataset.prompt(row, first_draw + row) for row in _chosen_rows(dataset, max_rows))
        prompts.append([prompt for prompt in found if prompt is not None])
    return prompts


async def _sample(
    rollout_manager: RolloutManager,
    splits: Sequence[Split],
    prompts: list[list[Prompt]],
    temperature: float,
    version: int,
) -> list[list[ArrayEpisode]]:
    """Return the scored episodes of each set's prompts. All sets are sampled at the same time."""
    if not any(prompts):
        return [[] for _ in prompts]
    config = rollout_manager.config.eval
    rollout = rollout_manager.rollout([], RngStream.EVAL, temperature, version)
    # A task may have several sets, so here a prompt's task is the index of its set.
    rollout = replace(
        rollout,
        splits=dict(enumerate(splits)),
        config=replace(rollout.config, max_tokens=config.max_tokens or rollout.config.max_tokens),
    )
    numbered = [replace(one, task=index) for index, some in enumerate(prompts) for one in some]
    max_open_groups = None
    if any(split.may_hold_processes for split in splits):  # no more of them than in a step
        step_size = rollout.config.prompts * rollout.config.group_size
        max_open_groups = max(step_size // config.samples, 1)
    episodes = iter(await rollout.run(numbered, config.samples, max_open_groups=max_open_groups))
    return [list(islice(episodes, len(some) * config.samples)) for some in prompts]


def _answers(dataset: PromptDataset, prompts: list[Prompt]) -> dict[int, dict[str, str]]:
    """Return the texts of the columns that the functions ask for by name, for each prompt's row.

    Failing those, they are the columns with a usual name of an answer, or SFT's last given turn.
    """
    split = dataset.split
    asked = [name for s in split.signatures for name in (*s.columns, *s.optional_columns)]
    answers = {}
    for prompt in prompts:
        assert prompt.row is not None
        values = split.table[prompt.row]
        names = [name for name in asked if name in values and name != split.task.prompt]
        names = names or [name for name in _ANSWER_COLUMNS if name in values]
        found = {name: values[name] for name in names}
        if not found and isinstance(prompt, Demonstration):
            found = {"completion": prompt.turns[-1]["content"]}
        answers[prompt.row] = {name: str(found[name])[:_MAX_ANSWER_CHARACTERS] for name in found}
    return answers


async def _row_totals(
    measure: Measure, prompts: list[Prompt], episodes: list[ArrayEpisode]
) -> list[RowTotal]:
    """Return the sum of a measure over each row's tokens, and their number."""
    episodes = [episode for episode in episodes if episode.sampled_tokens]
    rows = [one.row for one in (episodes if measure.needs_samples else prompts)]
    arrays = await measure.per_token(prompts, episodes) if rows else []
    totals: dict[int | None, RowTotal] = {}
    for row, values in zip(rows, arrays, strict=True):
        counted = values[~np.isnan(values)]
        total, size = totals.get(row, (0.0, 0))
        totals[row] = RowTotal(total + float(counted.sum(dtype=np.float64)), size + counted.size)
    return list(totals.values())
