"""Play a group of episodes for each prompt, and score each as soon as it ends."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Protocol

from rlmesh.chat.format import ChatFormat
from rlmesh.config.schema import RolloutConfig
from rlmesh.rewards.judge import Ask
from rlmesh.rewards.scoring import Failures, score
from rlmesh.rollout.conversation import Ended, Transcript
from rlmesh.rollout.episode_function import run_episode_function
from rlmesh.rollout.prompts import Prompt
from rlmesh.rollout.split import Split
from rlmesh.timing import Stopwatch
from rlmesh.types import Episode, Request, RequestOutput, Sampling, TokenSequence
from rlmesh.workers.pool import Pool


class Stream(IntEnum):
    """Each use of the sampler has noise of its own, so that none can disturb another."""

    TRAIN = 0
    EVAL = 1
    SAMPLE = 2
    SPARE = 3
    JUDGE = 4


class RequestGroup(Protocol):
    """A group's access to a generator, at one version of the weights."""

    async def sample(self, request: Request) -> RequestOutput: ...

    def end_episode(self) -> None: ...


def sampling_of(config: RolloutConfig, temperature: float) -> Sampling:
    return Sampling(temperature, config.top_k, config.top_p) if temperature else Sampling(0.0)


@dataclass(frozen=True)
class Rollout:
    request_group: Callable[[int], RequestGroup]  # for a group of so many episodes
    splits: Mapping[int, Split]  # by the task's number
    chat: ChatFormat
    pool: Pool
    config: RolloutConfig
    seed: int
    stream: Stream
    temperature: float
    ask: Ask | None = None  # where there are judges

    async def episodes(
        self, prompts: Sequence[Prompt], group_size: int, first_group: int = 0,
        timed: Stopwatch | None = None,
        when_played: Callable[[list[Episode]], Awaitable[None]] | None = None,
    ) -> list[Episode]:  # fmt: skip
        """Scored, group after group. `when_played` gets them all while rewards may still be out."""
        failures, timed, played, scored = Failures(), timed or Stopwatch(), [], []
        for group, prompt in enumerate(prompts, first_group):
            request_group = self.request_group(group_size)
            for index in range(group_size):
                played.append(
                    asyncio.create_task(self._play(prompt, group, index, request_group, failures))
                )
                played[-1].add_done_callback(partial(_end_episode, request_group))
                scored.append(asyncio.create_task(self._score(prompt, played[-1], failures)))

        async def generate() -> None:
            with timed("generate"):
                episodes = await asyncio.gather(*played)
            if when_played is not None:
                await when_played(episodes)

        async def reward() -> None:
            await asyncio.wait(played, return_when=asyncio.FIRST_COMPLETED)
            await timed.of("reward", asyncio.gather(*scored))

        phases = [asyncio.create_task(generate()), asyncio.create_task(reward())]
        try:
            await asyncio.gather(*phases)
        finally:
            for task in (tasks := [*phases, *played, *scored]):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        failures.review()
        return [task.result() for task in scored]

    async def _play(
        self,
        prompt: Prompt,
        group: int,
        index: int,
        request_group: RequestGroup,
        failures: Failures,
    ) -> Episode:
        """A prompt that is no row gets an answer, without the task's episode function."""
        split, sampling = self.splits[prompt.task], sampling_of(self.config, self.temperature)

        def sample(tokens: list[int], max_tokens: int, turn: int) -> Awaitable[RequestOutput]:
            key = (self.seed, int(self.stream), prompt.draw, index, turn)
            ends = self.chat.end_tokens, self.config.stop
            return request_group.sample(
                Request(tokens, max_tokens, sampling, key, *ends, prompt.images)
            )

        transcript = Transcript(prompt, self.chat, split.tools, self.pool, self.config, sample)
        result = None
        with suppress(Ended):
            if split.play is None or prompt.row is None:
                await transcript.answer()
            else:
                result = await run_episode_function(transcript, split, prompt.row, failures)
        unsampled = TokenSequence(prompt.tokens, [None] * len(prompt.tokens))
        return Episode(
            task=split.task.name,
            row=prompt.row,
            group=group,
            episode=index,
            version=transcript.turns[0].version if transcript.turns else None,
            messages=transcript.messages,
            prompt_messages=len(prompt.messages),
            sequences=transcript.sequences or [unsampled],
            completion=transcript.messages[-1]["content"] if transcript.turns else "",
            finish=transcript.finish,
            images=prompt.images,
            result=result,
        )

    async def _score(
        self, prompt: Prompt, played: Awaitable[Episode], failures: Failures
    ) -> Episode:
        episode, split = await played, self.splits[prompt.task]
        if episode.finish == "error" or not episode.sampled_tokens or prompt.row is None:
            return episode
        row, place = split.table[prompt.row], split.table.place(prompt.row)
        return await score(self.pool, split.rewards, episode, row, place, failures, self.ask)


def _end_episode(request_group: RequestGroup, _: object) -> None:
    request_group.end_episode()
