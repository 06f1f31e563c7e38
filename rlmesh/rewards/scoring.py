"""Give episodes their rewards, and decide what each kind of failure means."""

import asyncio
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from rlmesh.contracts import Columns, Episode
from rlmesh.errors import RunError
from rlmesh.rewards.function import RewardFunction, Signature
from rlmesh.rewards.pool import Pool


class Failures:
    """Those of users' functions in one batch. Each leaves its episode out."""

    def __init__(self) -> None:
        self._failed: dict[Signature, list[tuple[str, str]]] = {}

    def note(self, function: Signature, kind: str, place: str, detail: object) -> None:
        """`kind` is that of a worker's outcome."""
        if kind == "returned":
            function.has_returned = True
        else:
            self._failed.setdefault(function, []).append((f"on {place}: {detail}", kind))

    def review(self, warn: Callable[[str], None]) -> None:
        for function, failed in self._failed.items():
            example = min(failed)[0]
            if not function.has_returned and all(kind == "raised" for _, kind in failed):
                raise RunError(f"{function.label} raised on every episode, as {example}")
            warn(f"{function.label} failed, leaving out {len(failed)} episodes, as {example}")


async def score(
    pool: Pool, functions: Sequence[RewardFunction], episode: Episode, row: Columns, place: str,
    failures: Failures,
) -> Episode:  # fmt: skip
    """A value that is no reward stops the run."""
    offered = {"completion": episode.completion, "row": row, "episode": episode}
    outcomes = await asyncio.gather(
        *(pool.call(f, f.signature.arguments(row, **offered)) for f in functions)
    )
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
