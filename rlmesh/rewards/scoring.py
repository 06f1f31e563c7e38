"""Call a task's rewards on a group's episodes, and give each episode their weighted sum."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from rlmesh.errors import RunError
from rlmesh.rewards.failures import Failures
from rlmesh.rewards.function import GroupContext, RewardFunction
from rlmesh.rewards.judge import Ask, CutOffVerdict, JudgeReward, NoVerdictError
from rlmesh.samples import raw_completion_of
from rlmesh.types import Episode
from rlmesh.workers.instances import Instance
from rlmesh.workers.outcomes import Outcome
from rlmesh.workers.pool import Pool

_Episode = TypeVar("_Episode", bound=Episode)


class _Result(NamedTuple):
    """What one reward has made of one episode."""

    outcome: Outcome
    verdict: str | None = None


_Results = dict[RewardFunction, _Result]


@dataclass(frozen=True)
class Scorer:
    """Scores the episodes of one prompt. Failures are noted in `failures`."""

    pool: Pool
    functions: Sequence[RewardFunction]
    context: GroupContext
    failures: Failures
    ask: Ask | None = None  # needed only for judges
    pace: Callable[[], Awaitable[None]] = lambda: asyncio.sleep(0)  # before each piece of work
    environments: Sequence[Instance | None] = ()  # by the episode's index in its group

    async def score(self, episodes: Sequence[_Episode]) -> list[_Episode]:
        """Score episodes that have already ended."""
        ended = [asyncio.Future[_Episode]() for _ in episodes]
        for future, episode in zip(ended, episodes, strict=True):
            future.set_result(episode)
        return await self.score_as_they_end(ended)

    async def score_as_they_end(self, ending: Sequence[asyncio.Future[_Episode]]) -> list[_Episode]:
        """Return the episodes with their rewards. One that failed or sampled nothing gets none.

        A reward of one episode waits for that one alone, and a reward of the group for them all.

        Raises:
            RunError: A function has returned something that is no reward.
        """
        alone = [asyncio.create_task(self._score_alone(future)) for future in ending]
        together = asyncio.create_task(self._score_together(ending))
        try:
            await asyncio.gather(together, *alone)
        finally:
            for task in (together, *alone):
                task.cancel()
        await self.pace()
        return [
            self._with_rewards(future.result(), own.result() | shared)
            for future, own, shared in zip(ending, alone, together.result(), strict=True)
        ]

    async def _score_alone(self, ending: asyncio.Future[_Episode]) -> _Results:
        episode = await ending
        if not _can_be_scored(episode):
            return {}
        await self.pace()
        functions = [function for function in self.functions if not function.takes_group]
        results = await asyncio.gather(*(self._call_alone(f, episode) for f in functions))
        return dict(zip(functions, results, strict=True))

    async def _score_together(self, ending: Sequence[asyncio.Future[_Episode]]) -> list[_Results]:
        results: list[_Results] = [{} for _ in ending]
        episodes = [await future for future in ending]
        indices = [index for index, episode in enumerate(episodes) if _can_be_scored(episode)]
        group = [episodes[index] for index in indices]
        functions = [function for function in self.functions if function.takes_group and group]
        lists = await asyncio.gather(*(self._call_sparing_others(f, group) for f in functions))
        for function, outcomes in zip(functions, lists, strict=True):
            for index, outcome in zip(indices, outcomes, strict=True):
                results[index][function] = _Result(outcome)
        return results

    async def _call_alone(self, function: RewardFunction, episode: Episode) -> _Result:
        if not isinstance(function, JudgeReward):
            return _Result(await self._call(function, [episode]))
        assert self.ask is not None
        question = function.question(
            self.context.row, episode.completion, raw_completion_of(episode)
        )
        try:
            verdict = await self.ask(function.judge, question)
        except NoVerdictError as error:
            return _Result(("lost", str(error)))
        return _Result(await _parse_verdict(self.pool, function, verdict), str(verdict))

    async def _call_sparing_others(
        self, function: RewardFunction, group: Sequence[Episode]
    ) -> list[Outcome]:
        """Call a reward of the group. If that fails, find the episodes at fault where it allows.

        Each is then tried alone, and those that pass are scored together once more.
        """
        outcomes = await self._call_on_group(function, group)
        if outcomes[0][0] == "returned" or len(group) == 1 or not function.accepts_any_episodes:
            return outcomes
        tried = await asyncio.gather(*(self._call_on_group(function, [e]) for e in group))
        alone = [outcome for [outcome] in tried]
        sound = [index for index, (kind, _) in enumerate(alone) if kind == "returned"]
        if len(sound) == len(group):
            return outcomes
        if len(sound) > 1:
            again = await self._call_on_group(function, [group[index] for index in sound])
            for index, outcome in zip(sound, again, strict=True):
                alone[index] = outcome
        return alone

    async def _call_on_group(
        self, function: RewardFunction, group: Sequence[Episode]
    ) -> list[Outcome]:
        await self.pace()
        kind, value = await self._call(function, group)
        if kind != "returned":
            return [(kind, value)] * len(group)
        if len(value) != len(group):
            raise RunError(
                f"reward {function.name} returned {len(value)} rewards for the {len(group)} "
                f"episodes of {self.context.place}"
            )
        return [(kind, item) for item in value]

    async def _call(self, function: RewardFunction, episodes: Sequence[Episode]) -> Outcome:
        arguments = function.arguments(self.context, episodes)
        if function.signature.takes_environment:
            kind, value = await self._call_with_environments(function, arguments, episodes)
        else:
            kind, value = await self.pool.call(function, arguments)
        if kind == "invalid":
            expected = "a finite number, None, or a dict with one of those as its 'score'"
            if function.takes_group:
                expected = f"a list that has for each episode {expected}"
            elif value.startswith("["):
                expected += ". A function of TRL's needs rlmesh.rewards.from_trl"
            raise RunError(
                f"reward {function.name} returned {value} for {self.context.place}; "
                f"it must return {expected}"
            )
        return kind, value

    async def _call_with_environments(
        self, function: RewardFunction, arguments: dict[str, Any], episodes: Sequence[Episode]
    ) -> Outcome:
        """Call a reward where its episode's environment lives, or one of a group on copies."""
        instances = [instance for e in episodes if (instance := self.environments[e.episode])]
        if not function.takes_group:
            [instance] = instances
            arguments["environment"] = instance.reference
            return await asyncio.wrap_future(self.pool.call_on(instance, function, arguments))
        copies = await asyncio.gather(*(self.pool.evaluate(one, _itself) for one in instances))
        for kind, value in copies:
            if kind != "returned":
                return kind, f"it gets copies of the environments, and one failed:\n{value}"
        return await self.pool.call(function, arguments | {"environments": [v for _, v in copies]})

    def _with_rewards(self, episode: _Episode, results: _Results) -> _Episode:
        """Return the episode with its results. Its sum stays None if a reward has failed."""
        if not results:
            return episode
        rewards: dict[str, Any] = {}
        extras: dict[str, float | str] = {}
        verdicts = {}
        errors = {}
        for function in self.functions:
            (kind, value), verdict = results[function]
            self.failures.note(function.signature, kind, self.context.place, value)
            if verdict is not None:
                verdicts[function.name] = verdict
            if kind != "returned":
                errors[function.name] = value.rpartition("\n")[2]
                value = None
            elif isinstance(value, dict):
                extras |= {f"{function.name}/{k}": v for k, v in value.items() if k != "score"}
                value = value["score"]
            rewards[function.name] = value
        counted = [function for function in self.functions if rewards[function.name] is not None]
        is_left_out = any(f.none_leaves_out for f in self.functions if f not in counted)
        total = None
        if counted and not errors and not is_left_out:
            total = math.fsum(function.weight * rewards[function.name] for function in counted)
        return replace(
            episode,
            rewards=rewards,
            extras=extras,
            verdicts=dict(sorted(verdicts.items())),
            errors=errors,
            reward=total,
        )


def _itself(environment: Any) -> Any:
    return environment


def _can_be_scored(episode: Episode) -> bool:
    return episode.finish != "error" and episode.version is not None


async def _parse_verdict(pool: Pool, function: JudgeReward, verdict: str) -> Outcome:
    """Run a judge's `parse`. Anything but a score is its episode's failure, and stops no run."""
    is_cut_off = isinstance(verdict, CutOffVerdict)
    cut_off = f"was cut off at Judge.max_tokens={function.judge.max_tokens}"
    if is_cut_off and not verdict.strip():
        return "lost", f"it {cut_off} before any verdict; its reasoning needs more"
    kind, value = await pool.call(function, {"verdict": str(verdict)})
    if isinstance(value, dict) and value["score"] is None:
        value = None
    if kind == "returned" and value is not None:
        return kind, value
    problem = f"its verdict {verdict!r:.200} could not be parsed"
    if value is not None:
        problem += f" ({str(value).splitlines()[-1]})"
    if is_cut_off:
        problem += f"; it {cut_off}"
    return "lost", problem
