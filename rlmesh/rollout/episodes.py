"""Sample a group of episodes for each prompt, and score each episode as soon as it ends."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from rlmesh.chat.format import ChatFormat
from rlmesh.config.schema import RolloutConfig
from rlmesh.rewards.failures import Failures
from rlmesh.rewards.judge import Ask
from rlmesh.rewards.scoring import Scorer
from rlmesh.rollout.conversation import EpisodeEnded, Transcript
from rlmesh.rollout.episode_function import run_episode_function
from rlmesh.rollout.pacing import Pacer
from rlmesh.rollout.prompts import Prompt
from rlmesh.rollout.split import Split
from rlmesh.rollout.tools import EpisodeTools, close_all
from rlmesh.samples import ArrayEpisode, Sample, version_starts
from rlmesh.timing import Stopwatch
from rlmesh.types import Image, Request, RequestOutput, Sampling
from rlmesh.workers.pool import Pool


class RngStream(IntEnum):
    """The part of a noise key that says what a sample is for.

    Each use of the sampler has random numbers of its own, so that none can disturb another. An
    evaluation, for example, changes no training sample.
    """

    TRAIN = 0
    EVAL = 1
    SAMPLE = 2  # Experiment.sample
    RESAMPLE = 3  # the groups that replace those with tied rewards
    JUDGE = 4
    SESSION = 5  # Session.sample without a seed
    SEEDED = 6  # Session.sample with a seed


class GeneratorGroup(Protocol):
    """The access of one group of episodes, or of one episode, to a generator."""

    async def sample(self, request: Request) -> RequestOutput:
        """Sample one turn."""

    def end_episode(self) -> None:
        """Release the place of an episode that will make no more requests."""


class StartedGroup(NamedTuple):
    """The work that is under way for one prompt."""

    generating: list[asyncio.Task[ArrayEpisode]]
    scoring: asyncio.Task[list[ArrayEpisode]]
    tools: list[EpisodeTools]


def sampling_of(config: RolloutConfig, temperature: float) -> Sampling:
    """Return the config's sampling at `temperature`. Greedy decoding ignores top-k and top-p."""
    return Sampling(temperature, config.top_k, config.top_p) if temperature else Sampling(0.0)


@dataclass(frozen=True)
class Rollout:
    """Samples and scores episodes with one version of the weights and one temperature."""

    open_group: Callable[[int], GeneratorGroup]  # takes the number of episodes in the group
    splits: Mapping[int, Split]  # by the task's index
    chat: ChatFormat
    pool: Pool  # the processes that run rewards and tools
    config: RolloutConfig
    seed: int
    rng_stream: RngStream
    temperature: float
    ask_judge: Ask | None = None  # needed only if a reward is a judge
    max_steps: int = 0  # of the run, which TRL's reward functions may ask for
    pacer: Pacer = field(default_factory=Pacer)

    async def run(
        self,
        prompts: Sequence[Prompt],
        group_size: int,
        first_group: int = 0,
        stopwatch: Stopwatch | None = None,
        on_generated: Callable[[list[ArrayEpisode]], Awaitable[None]] | None = None,
        max_open_groups: int | None = None,
    ) -> list[ArrayEpisode]:
        """Return `group_size` scored episodes for each prompt, group after group.

        Each episode is a task of its own, which waits for the generator, for its tools and then
        for its rewards. Only a reward of the whole group waits for other episodes. The first error
        cancels all the others. Groups are numbered from `first_group`. `on_generated` is called
        with each group's episodes as soon as they have ended, while others may still be running.
        With `max_open_groups`, a group starts only once fewer than that are still to be scored.
        """
        failures = Failures(self.config.reward_on_failure)
        stopwatch = stopwatch or Stopwatch()
        generating: list[asyncio.Task[ArrayEpisode]] = []
        scoring: list[asyncio.Task[list[ArrayEpisode]]] = []  # for each group
        phases: list[asyncio.Task[None]] = []
        groups: list[StartedGroup] = []
        unscored: set[asyncio.Task[list[ArrayEpisode]]] = set()

        async def wait_for_generation() -> None:
            await stopwatch.measure("generate", asyncio.gather(*generating))

        async def hand_over(group: StartedGroup) -> None:
            if on_generated is not None:
                episodes = await asyncio.gather(*group.generating)
                await self.pacer.wait()
                await on_generated(episodes)

        async def wait_for_rewards() -> None:
            await asyncio.wait(generating, return_when=asyncio.FIRST_COMPLETED)
            await stopwatch.measure("reward", asyncio.gather(*scoring))

        try:
            with stopwatch.phase("generate"):
                for group_index, prompt in enumerate(prompts, first_group):
                    if len(unscored) == max_open_groups:
                        unscored = await _without_the_next_to_end(unscored)
                    await self.pacer.wait()
                    # A group's episodes share a generator and its cache.
                    places = [self.open_group(group_size)] * group_size
                    groups.append(self.start_group(prompt, group_index, places, failures))
                    generating += groups[-1].generating
                    scoring.append(groups[-1].scoring)
                    unscored.add(groups[-1].scoring)
                    phases.append(asyncio.create_task(hand_over(groups[-1])))
            phases.append(asyncio.create_task(wait_for_generation()))
            phases.append(asyncio.create_task(wait_for_rewards()))
            await asyncio.gather(*phases)
        finally:
            await stop_groups(groups, phases)
        episodes = [
            failures.with_set_reward(episode, self.splits[prompt.task].rewards)
            for prompt, task in zip(prompts, scoring, strict=True)
            for episode in task.result()
        ]
        failures.review()
        return episodes

    def _tools_for(self, prompt: Prompt, episode_index: int) -> EpisodeTools:
        split = self.splits[prompt.task]
        row = None
        if split.tools.instance_specs and prompt.row is not None:
            row = split.table[prompt.row]
        key = (self.seed, int(self.rng_stream), prompt.draw_index, episode_index)
        return EpisodeTools(split.tools, self.pool, row, key)

    def start_group(
        self, prompt: Prompt, group_index: int, places: Sequence[GeneratorGroup], failures: Failures
    ) -> StartedGroup:
        """Start an episode of the prompt on each of the places, and their scoring."""
        tools = [self._tools_for(prompt, index) for index in range(len(places))]
        prompt_tokens = np.array(prompt.tokens, np.int32)
        tasks = []
        for episode_index, (place, own_tools) in enumerate(zip(places, tools, strict=True)):
            task = asyncio.create_task(
                self._generate(
                    prompt, prompt_tokens, group_index, episode_index, place, own_tools, failures
                )
            )
            task.add_done_callback(partial(_end_episode, place))
            tasks.append(task)
        scoring = asyncio.create_task(self._score(prompt, tasks, tools, failures))
        return StartedGroup(tasks, scoring, tools)

    async def _generate(
        self,
        prompt: Prompt,
        prompt_tokens: np.ndarray,
        group_index: int,
        episode_index: int,
        group: GeneratorGroup,
        tools: EpisodeTools,
        failures: Failures,
    ) -> ArrayEpisode:
        """Sample all the turns of one episode, and return it without scores.

        A prompt that comes from no row is answered without the task's episode function.
        """
        split = self.splits[prompt.task]
        sampling = sampling_of(self.config, self.temperature)
        num_drafted = 0
        num_accepted = 0

        async def sample_turn(
            tokens: np.ndarray,
            max_tokens: int,
            turn: int,
            stop: tuple[str, ...],
            images: tuple[Image, ...],
            earlier_tokens: int,
        ) -> RequestOutput:
            nonlocal num_drafted, num_accepted
            request = Request(
                prompt=tokens,
                max_tokens=max_tokens,
                sampling=sampling,
                noise_key=(self.seed, int(self.rng_stream), prompt.draw_index, episode_index, turn),
                end_tokens=self.chat.end_tokens,
                stop_texts=stop,
                images=images,
                earlier_tokens=earlier_tokens,
            )
            output = await group.sample(request)
            num_drafted += output.num_drafted
            num_accepted += output.num_accepted
            await self.pacer.wait()
            return output

        await self.pacer.wait()
        transcript = Transcript(
            prompt=prompt,
            prompt_tokens=prompt_tokens,
            chat=self.chat,
            tools=tools,
            config=self.config,
            sampling=sampling,
            sample_turn=sample_turn,
        )
        result = None
        await tools.open()
        with suppress(EpisodeEnded):
            transcript.check_tools()
            if split.episode_function is None or prompt.row is None:
                await transcript.answer()
            else:
                result = await run_episode_function(
                    transcript, split, prompt.row, failures, self.pacer
                )
        if tools.has_failed:
            transcript.finish = "error"
        tools.note(failures, "a prompt" if prompt.row is None else split.table.place(prompt.row))

        num_sampled = [int(np.count_nonzero(sample.mask)) for sample in transcript.samples]
        label = _label(prompt.row, group_index, episode_index)
        samples = [
            _as_part_of_episode(sample, label, other_tokens=sum(num_sampled) - count)
            for sample, count in zip(transcript.samples, num_sampled, strict=True)
        ]
        starts = [
            (n, *start) for n, sample in enumerate(samples) for start in version_starts(sample)
        ]
        first_version = min((version for *_, version in starts), default=None)
        return ArrayEpisode(
            task=split.task.name,
            row=prompt.row,
            group=group_index,
            episode=episode_index,
            version=first_version,
            cuts=tuple(start for start in starts if start[-1] != first_version),
            messages=transcript.messages,
            prompt_messages=transcript.num_prompt_messages,
            samples=samples or [Sample(prompt_tokens, np.full(len(prompt_tokens), np.nan))],
            num_sampled=sum(num_sampled),
            num_drafted=num_drafted,
            num_accepted=num_accepted,
            completion=transcript.messages[-1]["content"] if samples else "",
            decode_last_turn=transcript.last_turn_decoder() if samples else str,
            finish=transcript.finish,
            images=prompt.images,
            result=result,
        )

    async def _score(
        self,
        prompt: Prompt,
        generating: list[asyncio.Task[ArrayEpisode]],
        tools: list[EpisodeTools],
        failures: Failures,
    ) -> list[ArrayEpisode]:
        """Return a group's episodes with their rewards, once their environments are closed."""
        episodes = await self._with_rewards(prompt, generating, tools, failures)
        await close_all(tools)
        return episodes

    async def _with_rewards(
        self,
        prompt: Prompt,
        generating: list[asyncio.Task[ArrayEpisode]],
        tools: list[EpisodeTools],
        failures: Failures,
    ) -> list[ArrayEpisode]:
        """Return a group's episodes with their rewards, unless its prompt comes from no row."""
        split = self.splits[prompt.task]
        if prompt.row is None or not split.rewards:
            return await asyncio.gather(*generating)
        await self.pacer.wait()
        context = replace(
            split.context(prompt.row, prompt.messages, prompt.is_text),
            tokenizer=self.chat.tokenizer,
            num_prompt_tokens=len(prompt.tokens) - prompt.num_prefix_tokens,
            max_steps=self.max_steps,
        )
        scorer = Scorer(
            self.pool,
            split.rewards,
            context,
            failures,
            self.ask_judge,
            self.pacer.wait,
            [own_tools.environment for own_tools in tools],
        )
        return await scorer.score_as_they_end(generating)


def in_group(episode: ArrayEpisode, group: int) -> ArrayEpisode:
    """Return the episode with another number for its group, by which errors name it too."""
    label = _label(episode.row, group, episode.episode)
    samples = [
        replace(sample, origin=sample.origin and replace(sample.origin, label=label))
        for sample in episode.samples
    ]
    return replace(episode, group=group, samples=samples)


async def stop_groups(groups: list[StartedGroup], waiters: Sequence[asyncio.Future[Any]]) -> None:
    """Cancel what is left of the groups and of their waiters, and close their environments."""
    generating = [task for group in groups for task in group.generating]
    try:
        await _cancel_all([*waiters, *generating, *(group.scoring for group in groups)])
    finally:
        for group in groups:
            for own_tools in group.tools:
                own_tools.close()


async def _without_the_next_to_end(tasks: set[asyncio.Task[Any]]) -> set[asyncio.Task[Any]]:
    """Wait until a task has ended, raise any error of it, and return those that still run."""
    ended, running = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in ended:
        task.result()
    return running


async def _cancel_all(tasks: Sequence[asyncio.Future[Any]]) -> None:
    """Cancel the tasks that are still running, and wait until they have ended."""
    if unfinished := [task for task in tasks if task.cancel()]:
        await asyncio.wait(unfinished)
    for task in tasks:
        if not task.cancelled():
            task.exception()  # only the first is raised, and asyncio would log the others


def _end_episode(place: GeneratorGroup, task: asyncio.Task[ArrayEpisode]) -> None:
    place.end_episode()


def _label(row: int | None, group: int, episode: int) -> str:
    return f"row {row}, group {group}, episode {episode}"


def _as_part_of_episode(sample: Sample, label: str, other_tokens: int) -> Sample:
    """Return the sample with its episode's label, and the tokens of that episode's others."""
    assert sample.origin is not None
    return replace(sample, origin=replace(sample.origin, label=label, other_tokens=other_tokens))
