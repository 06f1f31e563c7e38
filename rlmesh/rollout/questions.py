"""Render questions for a judge as token ids, in which no text can act as a control token."""

import zlib

import numpy as np

from rlmesh.chat.format import ChatFormat
from rlmesh.config.judge import Judge
from rlmesh.errors import ConfigError
from rlmesh.rewards.judge import NoVerdictError
from rlmesh.rollout.episodes import RngStream
from rlmesh.types import Message, Request, RequestOutput, Sampling


class Questions:
    """Turns questions into requests for one judge's model, and its outputs into verdicts."""

    def __init__(self, chat: ChatFormat, max_context: int, seed: int) -> None:
        self.chat = chat
        self.max_context = max_context
        self.seed = seed

    def check(self, judge: Judge) -> None:
        """Raise ConfigError if the model's chat format would lose a part of the question."""
        try:
            self.chat.check(self._messages(judge, ""))
        except Exception as error:  # a template can raise anything
            raise ConfigError(
                f"a judge's chat template cannot hold its question: {error}"
            ) from None

    def request(self, judge: Judge, question: str) -> Request:
        """Return the request for a question, or raise NoVerdictError if it is too long.

        The noise key depends on the question alone, so the same question gets the same verdict.
        """
        messages = self._messages(judge, question)
        max_length = self.max_context - judge.max_tokens
        prompt = None
        if self.chat.may_fit(messages, max_length):
            prompt = self.chat.render(messages)
        if prompt is None or len(prompt) > max_length:
            size = f"{len(question)} characters" if prompt is None else f"{len(prompt)} tokens"
            raise NoVerdictError(
                f"the question's {size} leave less than Judge.max_tokens="
                f"{judge.max_tokens} of Judge.max_context={self.max_context}"
            )
        prompt_crc = zlib.crc32(np.array(prompt, "<i4").tobytes())
        noise_key = (self.seed, int(RngStream.JUDGE), prompt_crc, 0, 0)
        sampling = Sampling(judge.temperature)
        return Request(prompt, judge.max_tokens, sampling, noise_key, self.chat.end_tokens)

    def verdict(self, request: Request, output: RequestOutput) -> str:
        """Return the text of the judge's answer, without its reasoning."""
        message, _ = self.chat.parse(list(request.prompt), output.tokens.tolist(), ())
        return message["content"]

    def _messages(self, judge: Judge, question: str) -> list[Message]:
        system = [] if judge.system is None else [{"role": "system", "content": judge.system}]
        return [*system, {"role": "user", "content": self.chat.escaper.escape(question, tags=True)}]
