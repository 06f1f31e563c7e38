"""A task of two turns: sort some names, and then sort them again with one more."""

import random
import re
from difflib import SequenceMatcher
from statistics import fmean
from typing import Any

import rlmesh

from .fields import HELD_OUT_WORDS, NAMES


def _rows(count: int, names: list[str]) -> list[dict[str, Any]]:
    rng = random.Random(0)
    return [{"names": rng.sample(names, 3)} for _ in range(count)]


def _first_question(row: dict[str, Any]) -> str:
    return f"Sort these names alphabetically: {', '.join(row['names'][:2])}"


def _score(answer: str, names: list[str]) -> float:
    """Return the share of the names that are in order, less 0.03 for each other word."""
    words = re.findall(r"\w+", answer)
    matches = SequenceMatcher(None, words, sorted(names)).get_matching_blocks()
    in_order = sum(match.size for match in matches)
    return max(in_order / len(names) - 0.03 * (len(words) - in_order), 0.0)


async def play(chat: "rlmesh.Conversation", names: list[str]) -> list[float]:
    """Ask for two names in order, then add one name a turn. Return each answer's score."""
    scores = [_score(await chat.send(), names[:2])]
    for count in range(3, len(names) + 1):
        answer = await chat.send(f"Sort them again, with {names[count - 1]} added.")
        scores.append(_score(answer, names[:count]))
    return scores


def closeness(episode: rlmesh.Episode) -> float:
    """Give the mean of the turns' scores."""
    return fmean(episode.result or [0])


def turns_right(episode: rlmesh.Episode) -> float:
    """Give the share of the turns that were entirely right."""
    return fmean(score == 1 for score in episode.result or [0])


@rlmesh.register
def alphabet_sort() -> rlmesh.Config:
    """SmolLM2-135M keeps a list of names in order over two turns. Minutes on a CPU."""
    task = rlmesh.Task(
        _rows(512, NAMES[:-HELD_OUT_WORDS]),
        reward=[(closeness, 0.8), (turns_right, 0.2)],
        eval_data=_rows(48, NAMES[-HELD_OUT_WORDS:]),
        prompt=_first_question,
        system="Answer with all the names, separated by commas.",
        episode=play,
    )
    config = rlmesh.Config(model="HuggingFaceTB/SmolLM2-135M-Instruct", task=task, steps=20)
    config.rollout.prompts = 4
    config.rollout.max_tokens = 10
    config.rollout.max_context = 128
    config.trainer.lr = 3e-5
    return config
