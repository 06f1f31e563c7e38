"""Play a group of episodes for each prompt, and score each as soon as it ends."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, Protocol

import numpy as np

from rlmesh.chat.format import ChatFormat
from rlmesh.config.schema import RolloutConfig
from rlmesh.rewards.judge import Ask
from rlmesh.rewards.scoring import Failures, score
from rlmesh.rollout.conversation import Ended, Transcript
from rlmesh.rollout.episode_function import run_episode_function
from rlmesh.rollout.pacing import Pacer
from rlmesh.rollout.prompts import Prompt
from rlmesh.rollout.split import Split
from rlmesh.samples import ArrayEpisode, Sample
from rlmesh.timing import Stopwatch
from rlmesh.types import Request, RequestOutput, Sampling
from rlmesh.workers.pool import Pool


class RngStream(IntEnum):
    """Each use of the sampler has noise of its own, so that none can disturb another."""

    TRAIN = 0
    EVAL = 1
    SAMPLE = 2
    RESAMPLE = 3
    JUDGE = 4
    SESSION = 5
    SEEDED = 6


class GeneratorGroup(Protocol):
    """A group's access to a generator, at one version of the weights."""

    async def sample(self, request: Request) -> RequestOutput: ...

    def end_episode(self) -> None: ...


def sampling_of(config: RolloutConfig, temperature: float) -> Sampling:
    return Sampling(temperature, config.top_k, config.top_p) if temperature else Sampling(0.0)


@dataclass(frozen=True)
class Rollout:
    open_group: Callable[[int], GeneratorGroup]  # for so many episodes
    splits: Mapping[int, Split]  # by the task's number
    chat: ChatFormat
    pool: Pool
    config: RolloutConfig
    seed: int
    stream: RngStream
    temperature: float
    ask: Ask | None = None  # where there are judges
    pacer: Pacer = field(default_factory=Pacer)

    async def run(
        self,
        prompts: Sequence[Prompt],
        group_size: int,
        first_group: int = 0,
        stopwatch: Stopwatch | None = None,
        when_played: Callable[[list[ArrayEpisode]], Awaitable[None]] | None = None,
    ) -> list[ArrayEpisode]:
        """Return the scored episodes, group after group.

        `when_played` gets them all as soon as they have ended, while rewards may still be out.
        """
        failures = Failures()
        stopwatch = stopwatch or Stopwatch()
        played: list[asyncio.Task[ArrayEpisode]] = []
        scored: list[asyncio.Task[ArrayEpisode]] = []
        phases: list[asyncio.Task[None]] = []

        async def generate() -> None:
            episodes = await stopwatch.measure("generate", asyncio.gather(*played))
            if when_played is not None:
                await when_played(episodes)

        async def reward() -> None:
            await asyncio.wait(played, return_when=asyncio.FIRST_COMPLETED)
            await stopwatch.measure("reward", asyncio.gather(*scored))

        try:
            with stopwatch.phase("generate"):
                for number, prompt in enumerate(prompts, first_group):
                    await self.pacer.wait()
                    for task in self._start_group(prompt, number, group_size, failures):
                        played.append(task)
                        scored.append(asyncio.create_task(self._score(prompt, task, failures)))
            phases += [asyncio.create_task(generate()), asyncio.create_task(reward())]
            await asyncio.gather(*phases)
        finally:
            tasks: list[asyncio.Task[Any]] = [*phases, *played, *scored]
            if unfinished := [task for task in tasks if task.cancel()]:
                await asyncio.wait(unfinished)
            for ended in tasks:
                if not ended.cancelled():
                    ended.exception()  # only the first is raised, and asyncio would log the others
        failures.review()
        return [task.result() for task in scored]

    def _start_group(
        self, prompt: Prompt, number: int, size: int, failures: Failures
    ) -> list[asyncio.Task[ArrayEpisode]]:
        group = self.open_group(size)
        tokens = np.array(prompt.tokens, np.int32)
        tasks = []
        for index in range(size):
            playing = self._play(prompt, tokens, number, index, group, failures)
            tasks.append(asyncio.create_task(playing))
            tasks[-1].add_done_callback(lambda _: group.end_episode())
        return tasks

    async def _play(
        self,
        prompt: Prompt,
        tokens: np.ndarray,
        number: int,
        index: int,
        group: GeneratorGroup,
        failures: Failures,
    ) -> ArrayEpisode:
        """Play one episode. A prompt that is no row is answered without the episode function."""
        split = self.splits[prompt.task]
        sampling = sampling_of(self.config, self.temperature)

        async def sample(tokens: np.ndarray, max_tokens: int, turn: int) -> RequestOutput:
            key = (self.seed, int(self.stream), prompt.draw_index, index, turn)
            ends = (self.chat.end_tokens, self.config.stop)
            output = await group.sample(
                Request(tokens, max_tokens, sampling, key, *ends, prompt.images)
            )
            await self.pacer.wait()
            return output

        await self.pacer.wait()
        transcript = Transcript(
            prompt, tokens, self.chat, split.tools, self.pool, self.config, sampling, sample
        )
        result = None
        with suppress(Ended):
            if split.play is None or prompt.row is None:
                await transcript.answer()
            else:
                result = await run_episode_function(transcript, split, prompt.row, failures)
        counts = [int(np.count_nonzero(sample.mask)) for sample in transcript.samples]
        label = f"row {prompt.row}, group {number}, episode {index}"
        samples = [
            _in_episode(sample, label, sum(counts) - count)
            for sample, count in zip(transcript.samples, counts, strict=True)
        ]
        return ArrayEpisode(
            task=split.task.name,
            row=prompt.row,
            group=number,
            episode=index,
            version=samples[0].version if samples else None,
            messages=transcript.messages,
            prompt_messages=len(prompt.messages),
            samples=samples or [Sample(tokens, np.full(len(tokens), np.nan))],
            num_sampled=sum(counts),
            completion=transcript.messages[-1]["content"] if samples else "",
            finish=transcript.finish,
            images=prompt.images,
            result=result,
        )

    async def _score(
        self, prompt: Prompt, played: Awaitable[ArrayEpisode], failures: Failures
    ) -> ArrayEpisode:
        episode = await played
        if episode.finish == "error" or not episode.sampled_tokens or prompt.row is None:
            return episode
        await self.pacer.wait()
        split = self.splits[prompt.task]
        row = split.table[prompt.row]
        place = split.table.place(prompt.row)
        return await score(self.pool, split.rewards, episode, row, place, failures, self.ask)


def _in_episode(sample: Sample, label: str, other_tokens: int) -> Sample:
    assert sample.origin is not None
    return replace(sample, origin=replace(sample.origin, label=label, other_tokens=other_tokens))
