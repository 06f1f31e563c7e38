"""Questions for a judge as token ids, in which no text can act as a control token."""

import zlib

import numpy as np

from rlmesh.config.judge import Judge
from rlmesh.contracts import Request, Sample, Sampling
from rlmesh.errors import ConfigError
from rlmesh.rewards.judge import NoVerdictError
from rlmesh.tasks.chat import Chat
from rlmesh.tasks.rollout import Stream

_MARK = "ThePlaceOfTheQuestion"


class Questions:
    """For one judge's model."""

    def __init__(self, chat: Chat, max_context: int, seed: int) -> None:
        self.chat, self.max_context, self.seed = chat, max_context, seed
        added = chat.tokenizer.added_tokens_decoder.items()
        self._control = {id_ for id_, token in added if token.content.strip()}
        self._frames: dict[str | None, list[list[int]]] = {}

    def request(self, judge: Judge, question: str) -> Request:
        """Its noise depends on the question alone, and so does the verdict."""
        before, after = self.frame(judge.system)
        prompt = before + self._plain(question) + after
        if len(prompt) + judge.max_tokens > self.max_context:
            raise NoVerdictError(
                f"the question's {len(prompt)} tokens leave less than Judge.max_tokens="
                f"{judge.max_tokens} of Judge.max_context={self.max_context}"
            )
        key = self.seed, int(Stream.JUDGE), zlib.crc32(np.array(prompt, "<i4").tobytes()), 0, 0
        sampling = Sampling(judge.temperature)
        return Request(prompt, judge.max_tokens, sampling, key, self.chat.end_tokens)

    def verdict(self, request: Request, sample: Sample) -> str:
        return self.chat.parse(request.prompt, sample.tokens, ())[0]["content"]

    def frame(self, system: str | None) -> list[list[int]]:
        """What the chat format writes before a question, and after it."""
        if system not in self._frames:
            first = [] if system is None else [{"role": "system", "content": system}]
            try:
                ids = self.chat.render([*first, {"role": "user", "content": _MARK}])
                before, after = self.chat.tokenizer.decode(ids).split(_MARK)
            except Exception as error:
                raise ConfigError(
                    f"a judge's chat template cannot hold its question: {error}"
                ) from None
            self._frames[system] = [self._encode(before), self._encode(after)]
        return self._frames[system]

    def _plain(self, text: str) -> list[int]:
        """A text that spells a control token is halved, until that has been cut in two."""
        if self._control.isdisjoint(ids := self._encode(text)):
            return ids
        middle = len(text) // 2
        return self._plain(text[:middle]) + self._plain(text[middle:]) if middle else []

    def _encode(self, text: str) -> list[int]:
        return self.chat.tokenizer.encode(text, add_special_tokens=False)
