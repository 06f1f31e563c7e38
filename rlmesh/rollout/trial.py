"""Score texts that no model has sampled, for `Task.score` and the dry run."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NoReturn

from rlmesh.chat import image_marks
from rlmesh.chat.messages import as_messages
from rlmesh.chat.prefix import split_prefix
from rlmesh.chat.tool_text import HERMES
from rlmesh.config.judge import Judge
from rlmesh.errors import ConfigError
from rlmesh.interrupts import interruptible_result
from rlmesh.rewards.failures import Failures
from rlmesh.rewards.function import GroupContext, RewardFunction
from rlmesh.rewards.scoring import Scorer
from rlmesh.rollout.answered_rows import read_row
from rlmesh.rollout.split import Split
from rlmesh.rollout.tools import EpisodeTools, close_all
from rlmesh.types import Episode, Finish, Message, TokenSequence
from rlmesh.workers.pool import Pool

if TYPE_CHECKING:
    from rlmesh.chat.format import ChatFormat


@dataclass(frozen=True)
class Trial:
    """A row's prompt, to which any text can be the answer. Only with `chat` has it tokens."""

    split: Split
    row: int
    messages: list[Message]
    is_text: bool  # the row gives its prompt as a text
    chat: "ChatFormat | None" = None
    prompt_tokens: Sequence[int] = ()
    max_steps: int = 1

    @staticmethod
    def of_row(split: Split, row: int, chat: "ChatFormat | None") -> "Trial":
        """Return the trial of a row. Its images are not loaded, so their marks stay text."""
        task = split.task
        where = split.table.place(row)
        values = split.table[row]
        if task.prompt == "prompt" and "prompt" not in values and "messages" in values:  # SFT's
            answered = read_row(split, row, values)
            prompt = [*as_messages(answered.prompt, None, where), *answered.follow_up]
        else:
            prompt = split.value_of("prompt", row, values)
        # A text to score is a whole completion, and so begins with any prefix itself.
        messages, _ = split_prefix(as_messages(prompt, task.system, where), where)
        for message in messages:
            message["content"], _ = image_marks.flatten(message["content"], where)
        try:
            tokens = [] if chat is None else chat.render(messages, split.tools.schemas)
        except Exception as error:  # a template can raise anything
            raise ConfigError(f"{where} cannot be rendered: {error}") from None
        return Trial(split, row, messages, isinstance(prompt, str), chat, tokens)

    @property
    def context(self) -> GroupContext:
        return replace(
            self.split.context(self.row, self.messages, self.is_text),
            tokenizer=self.chat and self.chat.tokenizer,
            num_prompt_tokens=len(self.prompt_tokens),
            max_steps=self.max_steps,
        )

    def score(
        self, pool: Pool, functions: Sequence[RewardFunction], texts: Sequence[str]
    ) -> tuple[list[Episode], list[str]]:
        """Return the texts as one group's scored episodes, and each failed function's error."""
        failures = Failures()
        # On a thread, as a notebook's own has an event loop already.
        thread = ThreadPoolExecutor(1)
        scoring = thread.submit(asyncio.run, self._score(pool, functions, texts, failures))
        thread.shutdown(wait=False)
        return interruptible_result(scoring), list(failures.descriptions())

    async def _score(
        self,
        pool: Pool,
        functions: Sequence[RewardFunction],
        texts: Sequence[str],
        failures: Failures,
    ) -> list[Episode]:
        split = self.split
        row = split.table[self.row]
        tools = [EpisodeTools(split.tools, pool, row, (index,)) for index in range(len(texts))]
        environments = [own_tools.environment for own_tools in tools]
        scorer = Scorer(
            pool, functions, self.context, failures, _ask_endpoint, environments=environments
        )
        try:
            episodes = []
            for index, (text, own_tools) in enumerate(zip(texts, tools, strict=True)):
                episode = self.episode(text, index)
                if own_tools.environment is not None:
                    episode = await self._in_environment(episode, own_tools)
                    own_tools.note(failures, split.table.place(self.row))
                episodes.append(episode)
            return await scorer.score(episodes)
        finally:
            await close_all(tools)

    async def _in_environment(self, episode: Episode, tools: EpisodeTools) -> Episode:
        """Make the episode's environment, run the text's calls, and add their results."""
        await tools.open()
        if self.chat is None:
            _, calls = HERMES.split(episode.completion, tools.schemas)
        else:
            sampled = episode.tokens[len(self.prompt_tokens) :]
            _, calls = self.chat.parse(list(self.prompt_tokens), sampled, (), tools.schemas)
        results = [
            {"role": "tool", "name": str(call.name or ""), "content": await tools.run(call)}
            for call in calls
        ]
        finish: Finish = "error" if tools.has_failed else "stop"
        return replace(episode, messages=episode.messages + results, finish=finish)

    def episode(self, text: str, index: int = 0) -> Episode:
        """Return the episode in which the model has written `text`, and then ended its turn."""
        chat = self.chat
        sequences = []
        if chat is None:
            message = _split_reasoning(text)
        else:
            prompt = list(self.prompt_tokens)
            sampled = chat.tokenizer.encode(text, add_special_tokens=False)
            if not sampled or sampled[-1] not in chat.end_tokens:
                own_end = chat.tokenizer.eos_token_id
                sampled.append(chat.end_tokens[0] if own_end is None else own_end)
            message, _ = chat.parse(prompt, sampled, (), self.split.tools.schemas)
            text = chat.text_of(sampled, ())
            logprobs = [*[None] * len(prompt), *[0.0] * len(sampled)]
            sequences.append(TokenSequence(prompt + sampled, logprobs))
        return (_EpisodeWithoutTokens if chat is None else Episode)(
            task=self.split.task.name,
            row=self.row,
            group=0,
            episode=index,
            version=0,
            messages=[*self.messages, message],
            prompt_messages=len(self.messages),
            sequences=sequences,
            completion=message["content"],
            raw_completion=text,
            finish="stop",
        )


def describe_scores(episode: Episode) -> list[str]:
    """Return a line for each reward that has returned, and for each of its other values."""
    scores = {name: v for name, v in episode.rewards.items() if name not in episode.errors}
    return [f"{name} = {value!r:.200}" for name, value in (scores | episode.extras).items()]


class _EpisodeWithoutTokens(Episode):
    """Refuses to give tokens, since a length of 0 would pass for a result."""

    def _refuse(self) -> NoReturn:
        raise ConfigError("a reward reads tokens, so task.score needs model=, for its tokenizer")

    tokens = logprobs = sampled_tokens = property(_refuse)


def _split_reasoning(text: str) -> Message:
    """Read a turn of no particular model, whose reasoning is taken to be in <think> tags."""
    if not text.lstrip().startswith("<think>"):
        return {"role": "assistant", "content": text}
    reasoning, _, content = text.lstrip().removeprefix("<think>").partition("</think>")
    return {"role": "assistant", "reasoning_content": reasoning, "content": content.lstrip()}


async def _ask_endpoint(judge: Judge, question: str) -> str:
    if judge.endpoint is None:
        raise ConfigError(
            f"judge {judge.name} is a model that only a run starts; task.score takes functions, "
            "and judges that have an endpoint"
        )
    from rlmesh.rewards.endpoint import Endpoint  # importing its client takes a second

    endpoint = Endpoint(judge)
    try:
        return await endpoint.ask(question)
    finally:
        await endpoint.close()
