"""A judge behind an OpenAI-compatible server, through the official client."""

import asyncio
import os
import re
from typing import Any

import openai

from rlmesh.config.judge import Judge
from rlmesh.errors import ConfigError, RunError
from rlmesh.rewards.judge import NoVerdictError

# The server's tokenizer is not known, so these are the control tokens of common chat formats.
_CONTROL = re.compile(
    r"<(?=[|\uff5c]|/?s>|/?think>|/?tool_(call|response)>|(start|end)_of_turn>|[be]os>|</?SYS>>)"
    r"|\[(?=/?(INST|SYSTEM_PROMPT|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS)\])"
)
_ZERO_WIDTH_SPACE = "\u200b"
_LONGEST_BACKOFF_S = 60
_REFUSALS = (openai.AuthenticationError, openai.PermissionDeniedError, openai.NotFoundError)


def read_key(judge: Judge) -> str | None:
    if judge.api_key_env is None:
        return None
    key = os.environ.get(judge.api_key_env, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise ConfigError(
            f"judge {judge.name} needs its key in ${judge.api_key_env}, on one line; "
            "for a server without keys, set api_key_env=None"
        )
    return key


class Endpoint:
    def __init__(self, judge: Judge) -> None:
        self._judge, self._key = judge, read_key(judge)
        self._slots, self._has_answered = asyncio.Semaphore(judge.concurrency), False
        self._client = openai.AsyncOpenAI(
            base_url=judge.endpoint,
            api_key=self._key or "none",  # or the client would send $OPENAI_API_KEY
            timeout=judge.timeout_s,
            max_retries=judge.retries,
        )

    async def ask(self, question: str) -> str:
        """A wrong key, address or model stops the run. Any other failure costs this verdict."""
        judge = self._judge
        async with self._slots:
            for _ in range(1 + judge.retries):  # the client retries all but an empty answer
                try:
                    if verdict := await self._complete(question):
                        self._has_answered = True
                        return self._without_key(_without_reasoning(verdict))
                except (openai.OpenAIError, TimeoutError, ValueError) as error:
                    cause = self._without_key(f"{type(error).__name__}: {error}")[:300]
                    if type(error) is openai.APIConnectionError and not self._has_answered:
                        raise RunError(
                            f"judge {judge.name} cannot reach {judge.endpoint}"
                        ) from None
                    if isinstance(error, _REFUSALS):
                        raise RunError(
                            f"{judge.endpoint} refuses judge {judge.name}: {cause}"
                        ) from None
                    raise NoVerdictError(f"{judge.endpoint} failed with {cause}") from None
        raise NoVerdictError(f"{judge.endpoint} gave {1 + judge.retries} empty answers")

    async def close(self) -> None:
        await self._client.close()

    async def _complete(self, question: str) -> str | None:
        judge, plain = self._judge, _CONTROL.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", question)
        messages: list[Any] = [{"role": "system", "content": judge.system}] if judge.system else []
        # The client's time-out is for each read, which a server that trickles never reaches.
        async with asyncio.timeout((1 + judge.retries) * (judge.timeout_s + _LONGEST_BACKOFF_S)):
            answer = await self._client.chat.completions.create(
                model=str(judge.model),
                messages=[*messages, {"role": "user", "content": plain}],
                max_completion_tokens=judge.max_tokens,
                temperature=judge.temperature,
            )
        try:
            content = answer.choices[0].message.content
        except (AttributeError, IndexError, TypeError):  # the client does not check what it gets
            return None
        return content if isinstance(content, str) else None

    def _without_key(self, text: str) -> str:
        """A server may repeat it. A short one is a dummy, which any verdict might hold."""
        return text.replace(self._key, "[key]") if self._key and len(self._key) >= 8 else text


def _without_reasoning(text: str) -> str:
    """Reasoning that was cut off leaves nothing."""
    answer = text.rpartition("</think>")[2].lstrip() if "</think>" in text else text
    return answer.partition("<think>")[0]
