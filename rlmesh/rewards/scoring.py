"""Give episodes their rewards, and decide what each kind of failure means."""

import asyncio
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from rlmesh.errors import RunError
from rlmesh.rewards.function import RewardFunction, Signature
from rlmesh.rewards.judge import Ask, CutOffVerdict, JudgeReward, NoVerdictError
from rlmesh.types import Columns, Episode
from rlmesh.workers.outcomes import Outcome
from rlmesh.workers.pool import Pool

logger = logging.getLogger(__name__)
_Episode = TypeVar("_Episode", bound=Episode)


class Failures:
    """Collects the failures of users' functions in one batch. Each leaves its episode out."""

    def __init__(self) -> None:
        self._failed: dict[Signature, list[tuple[str, str]]] = {}

    def note(self, function: Signature, kind: str, place: str, detail: object) -> None:
        """Record the outcome of one call on the row at `place`."""
        if kind == "returned":
            function.has_returned = True
        else:
            self._failed.setdefault(function, []).append((f"on {place}: {detail}", kind))

    def review(self) -> None:
        """Warn once for each function that failed. Raise RunError if one has only ever raised."""
        for function, failed in self._failed.items():
            example = min(failed)[0]
            if not function.has_returned and all(kind == "raised" for _, kind in failed):
                raise RunError(f"{function.label} raised on every episode, as {example}")
            logger.warning(
                f"{function.label} failed, leaving out {len(failed)} episodes, as {example}"
            )


async def score(
    pool: Pool,
    functions: Sequence[RewardFunction],
    episode: _Episode,
    row: Columns,
    place: str,
    failures: Failures,
    ask: Ask | None = None,
) -> _Episode:
    """Return the episode with its rewards, its judges' verdicts and the rewards' weighted sum.

    The sum stays None if any reward is None or fails. Failures are noted in `failures`, under
    `place`, which names the row. `ask` is needed only for judges.

    Raises:
        RunError: A function has returned something that is neither a finite number nor None.
    """
    verdicts: dict[str, str] = {}

    async def call(function: RewardFunction) -> Outcome:
        if not isinstance(function, JudgeReward):
            arguments = function.signature.arguments(
                row, completion=episode.completion, row=row, episode=episode
            )
            return await pool.call(function, arguments)
        assert ask is not None
        try:
            verdict = await ask(function.judge, function.question(row, episode.completion))
        except NoVerdictError as error:
            return "lost", str(error)
        verdicts[function.name] = str(verdict)
        return await _parse_verdict(pool, function, verdict)

    outcomes = await asyncio.gather(*map(call, functions))
    episode = replace(episode, verdicts=dict(sorted(verdicts.items())))
    rewards: dict[str, Any] = {}
    for function, (kind, detail) in zip(functions, outcomes, strict=True):
        if kind == "invalid":
            raise RunError(
                f"reward {function.name} returned {detail} for {place}; "
                "it must return a finite number or None"
            )
        failures.note(function.signature, kind, place, detail)
        rewards[function.name] = detail if kind == "returned" else None
    if None in rewards.values():
        return replace(episode, rewards=rewards)
    total = math.fsum(function.weight * rewards[function.name] for function in functions)
    return replace(episode, rewards=rewards, reward=total)


async def _parse_verdict(pool: Pool, function: JudgeReward, verdict: str) -> Outcome:
    """Run a judge's `parse`. Anything but a number leaves the episode out, and stops no run."""
    is_cut_off = isinstance(verdict, CutOffVerdict)
    cut_off = f"was cut off at Judge.max_tokens={function.judge.max_tokens}"
    if is_cut_off and not verdict.strip():
        return "lost", f"it {cut_off} before any verdict; its reasoning needs more"
    kind, value = await pool.call(function, {"verdict": str(verdict)})
    if kind == "returned" and value is not None:
        return kind, value
    problem = f"its verdict {verdict!r:.200} could not be parsed"
    if value is not None:
        problem += f" ({str(value).splitlines()[-1]})"
    if is_cut_off:
        problem += f"; it {cut_off}"
    return "lost", problem
