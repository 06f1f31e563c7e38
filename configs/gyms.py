"""Tasks from other packages, which are optional extras: reasoning-gym and TextArena."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import rlmesh

_MODEL = "Qwen/Qwen2.5-1.5B-Instruct"
_PUZZLES = ("chain_sum", "leg_counting", "spell_backward", "word_sorting")
_GAME = "GuessTheNumber-v0-raw"  # without the wrappers that repeat the whole history in each turn
_HELD_OUT = 32  # games, and puzzles of each kind


def _extra(name: str) -> ModuleType:
    module = name.replace("-", "_")
    if find_spec(module) is None:
        raise rlmesh.ConfigError(f"this config needs {name}: pip install 'rlmesh[{name}]'")
    return import_module(module)


class _PuzzleScore:
    """Scores the text in the last <answer> tags with the puzzle's own verifier."""

    __name__ = "solved"

    def __init__(self, puzzles: Any) -> None:
        self._puzzles = puzzles

    def __call__(self, completion: str, entry: dict[str, Any]) -> float:
        from reasoning_gym.utils import extract_answer

        return self._puzzles.score_answer(extract_answer(completion), entry)


def puzzle_task(name: str, count: int = 1024, **settings: Any) -> rlmesh.Task:
    """Return a task of any of reasoning-gym's generators, with that generator's own settings."""
    puzzles = _extra("reasoning-gym").create_dataset(
        name, size=_HELD_OUT + count, seed=0, **settings
    )
    rows = [{"prompt": entry["question"], "entry": entry} for entry in puzzles]
    held_out = rows[:_HELD_OUT]
    held_out_prompts = {row["prompt"] for row in held_out}  # a generator may repeat itself
    return rlmesh.Task(
        [row for row in rows if row["prompt"] not in held_out_prompts],
        reward=_PuzzleScore(puzzles),
        eval_data=held_out,
        system="Think briefly, and then give only the result between <answer> and </answer>.",
        name=name,
    )


@rlmesh.register
def reasoning_gym_mix() -> rlmesh.Config:
    """Qwen2.5-1.5B on four kinds of reasoning-gym's puzzles. Needs `rlmesh[reasoning-gym]`."""
    config = rlmesh.Config(model=_MODEL, task=[puzzle_task(name) for name in _PUZZLES], steps=100)
    config.rollout.prompts = 16
    config.rollout.max_tokens = 384
    config.rollout.max_context = 1024
    return config


class Game:
    """Any TextArena game for one player. It is played here, and never on TextArena's servers."""

    def __init__(self, game: str, seed: int) -> None:
        self._game = _extra("textarena").make(game)
        self._game.reset(num_players=1, seed=seed)
        self.rules = self._news()
        self.outcome = 0.0

    def __call__(self, move: str) -> str | None:
        """Make a move, and return what the game says, or None if it is over."""
        is_over, _ = self._game.step(move)
        if not is_over:
            return self._news()
        rewards, _ = self._game.close()
        self.outcome = rewards[0]
        return None

    def _news(self) -> str:
        player, observations = self._game.get_observation()
        return "\n".join(text for sender, text, _ in observations if sender != player)


async def play_to_the_end(chat: "rlmesh.Conversation", environment: Any) -> None:
    """Pass the model's moves and the game's answers back and forth."""
    news = await environment(await chat.send())
    while news is not None:
        news = await environment(await chat.send(news))


def outcome(environment: Game) -> float:
    """Give the game's own reward, or 0 if a limit of the run has ended it first."""
    return environment.outcome


def _games(seeds: range) -> list[dict[str, Any]]:
    return [{"prompt": Game(_GAME, seed).rules, "game": _GAME, "seed": seed} for seed in seeds]


@rlmesh.register
def textarena_guessing() -> rlmesh.Config:
    """Qwen2.5-1.5B plays TextArena's Guess The Number. Needs `rlmesh[textarena]`."""
    task = rlmesh.Task(
        _games(range(_HELD_OUT, _HELD_OUT + 1024)),
        reward=outcome,
        eval_data=_games(range(_HELD_OUT)),
        environment=Game,
        episode=play_to_the_end,
    )
    config = rlmesh.Config(model=_MODEL, task=task, steps=100)
    config.rollout.prompts = 16
    config.rollout.max_tokens = 48
    config.rollout.max_turns = 22  # the game allows eleven guesses, and a second try at each
    config.rollout.max_context = 2560
    return config
