"""`--dry-run`: show what a run would do, without starting any model."""

import json
import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

import numpy as np

from rlmesh.config.record import as_json
from rlmesh.config.task import Task
from rlmesh.errors import RunError
from rlmesh.placement.sizing import check_fits
from rlmesh.rewards.answer_column import accepted_answers
from rlmesh.rewards.function import RewardFunction
from rlmesh.rewards.judge import JudgeReward
from rlmesh.rollout.demonstrations import Demonstration
from rlmesh.rollout.mix import draw_prompts
from rlmesh.rollout.prompts import Prompt, PromptDataset
from rlmesh.rollout.trial import Trial, describe_scores
from rlmesh.run.plan import Plan
from rlmesh.samples import Sample
from rlmesh.workers.pool import Pool

logger = logging.getLogger(__name__)

_STAND_IN = "This text stands in for the model's answer."


def show_plan(plan: Plan) -> None:
    """Show each task's first prompt and its rewards, the placement, and the settings.

    Raises RunError, after showing all that, if a reward does what would stop a run at once.
    """
    fatal = []
    with closing(Pool(plan.config.rollout.reward_timeout_s, num_workers=1)) as pool:
        for dataset in plan.train:
            [prompt] = draw_prompts([dataset], plan.config.seed, [0], 1).prompts
            _show_prompt(plan, dataset, prompt)
            fatal += _try_rewards(plan, dataset, prompt, pool)
        for dataset in plan.held_out:
            # Where they are the training rows' rewards, those have been tried.
            task = dataset.split.task
            is_sft = plan.config.algorithm.name == "sft"
            if task.eval_reward or is_sft or not plan.train:
                prompt = next(dataset.in_order())
                if not plan.train:
                    _show_prompt(plan, dataset, prompt)
                fatal += _try_rewards(plan, dataset, prompt, pool)
    logger.info(plan.placement.describe())
    for dataset in plan.train + plan.held_out:
        if dataset.image_loader is not None:
            logger.info(f"Images in {dataset.split.table.name}: {dataset.num_images}")
    logger.info("\nThe settings that differ from the defaults, or were chosen for you:")
    logger.info("\n".join(f"  {line}" for line in _changed_settings(plan.config)))
    check_fits(plan.placement)
    if fatal:
        raise fatal[0]


def _show_prompt(plan: Plan, dataset: PromptDataset, prompt: Prompt) -> None:
    task = f" of task {dataset.task_name}" if isinstance(plan.config.task, list) else ""
    task += f" in the set {dataset.split.name}" if dataset.split.name else ""
    if plan.train and isinstance(prompt, Demonstration):
        logger.info(f"Row {prompt.row}{task}, with the trained tokens between \u27e6 and \u27e7:")
        for sample in prompt.samples:
            logger.info(f"{_with_marks(plan, sample)}\n")
        return
    logger.info(f"The first prompt{task}, row {prompt.row}, in {len(prompt.tokens)} tokens:")
    logger.info(f"{plan.chat.tokenizer.decode(prompt.tokens)}\n")


def _with_marks(plan: Plan, sample: Sample) -> str:
    edges = np.flatnonzero(np.diff(sample.mask)) + 1
    texts = [plan.chat.tokenizer.decode(part.tolist()) for part in np.split(sample.tokens, edges)]
    # The first token is never trained on, so every second part is.
    return "".join(f"\u27e6{text}\u27e7" if n % 2 else text for n, text in enumerate(texts))


def _try_rewards(plan: Plan, dataset: PromptDataset, prompt: Prompt, pool: Pool) -> list[RunError]:
    """Show each reward of the row's own `answer`, or of a stand-in. Return the fatal errors."""
    split = dataset.split
    if not split.rewards:
        return []
    assert prompt.row is not None
    config = plan.config
    tokens = prompt.tokens[: len(prompt.tokens) - prompt.num_prefix_tokens]
    trial = Trial(
        split, prompt.row, prompt.messages, prompt.is_text, plan.chat, tokens, config.steps
    )
    text, *_ = accepted_answers(split.table[prompt.row].get("answer")) or [_STAND_IN]
    logger.info(f"The rewards of {text!r:.200}, as the answer to {split.table.place(prompt.row)}:")
    fatal = []
    for function in split.rewards:
        try:
            _try_reward(trial, function, text, config.rollout.group_size, pool)
        except RunError as error:
            logger.info(f"  {function.name} would stop the run")
            fatal.append(error)
    logger.info("")
    return fatal


def _try_reward(
    trial: Trial, function: RewardFunction, text: str, group_size: int, pool: Pool
) -> None:
    """A reward that raises only gets a warning, as it may not on what the model writes."""
    if isinstance(function, JudgeReward):
        episode = trial.episode(text)
        question = function.question(trial.context.row, episode.completion, episode.raw_completion)
        logger.info(f"  {function.name} is a judge, and would be asked {question!r:.1000}")
        return
    texts = [text] * (group_size if function.takes_group else 1)
    episodes, errors = trial.score(pool, [function], texts)
    for line in describe_scores(episodes[0]):
        logger.info(f"  {line}")
    for error in errors:
        logger.warning(error)


def _changed_settings(settings: Any, prefix: str = "") -> Iterator[str]:
    """Yield "name = value" for each field of a config, or of a part, that is not its default."""
    record = as_json(settings)
    for field in fields(settings):
        name = prefix + field.name
        value = getattr(settings, field.name)
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if is_dataclass(value) and not isinstance(settings, Task):
            yield from _changed_settings(value, f"{name}.")
        elif name == "task":  # a mix
            for index, task in enumerate(value):
                yield from _changed_settings(task, f"task[{index}].")
        elif default is MISSING or record[field.name] != as_json(default):
            yield f"{name} = {json.dumps(record[field.name], ensure_ascii=False):.500}"
