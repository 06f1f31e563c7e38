"""A judge behind an OpenAI-compatible server, through the official client."""

import asyncio
import logging
import os
import re
from typing import Any

import openai
from pydantic import ValidationError

from rlmesh.chat.escaping import without_surrogates
from rlmesh.config.judge import Judge
from rlmesh.errors import ConfigError, RunError, describe_error
from rlmesh.rewards.judge import CutOffVerdict, NoVerdictError
from rlmesh.rewards.replies import Reply, ServerError

logger = logging.getLogger(__name__)


# The server's tokenizer is not known, so these are the control tokens of common chat formats.
_CONTROL = re.compile(
    r"<(?=[|\uff5c]|/?s>|/?think>|/?tool_(call|response)>|(start|end)_of_turn>|[be]os>|</?SYS>>)"
    r"|\[(?=/?(INST|SYSTEM_PROMPT|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS)\])"
)
_ZERO_WIDTH_SPACE = "\u200b"
_FIRST_BACKOFF_S = 0.5
_LONGEST_BACKOFF_S = 60
_TRIVIAL_QUESTION = "Reply with OK."


def read_key(judge: Judge) -> str | None:
    """Return the judge's API key from the environment, or None if its server needs none."""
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
    """One judge's connection to its server, which learns the fields that the server takes."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._key = read_key(judge)
        self._slots = asyncio.Semaphore(judge.concurrency)
        self._client = openai.AsyncOpenAI(
            base_url=judge.endpoint,
            api_key=self._key or "none",  # or the client would send $OPENAI_API_KEY
            timeout=judge.timeout_s,
            max_retries=judge.retries,
        )
        # A server that does not take max_tokens says so, while several that do not know
        # max_completion_tokens ignore it, and then generate without a limit.
        self._fields: dict[str, Any] = {
            "max_tokens": judge.max_tokens,
            "temperature": judge.temperature,
        }
        if judge.chat_args:
            self._fields["chat_template_kwargs"] = judge.chat_args
        self._was_reached = False
        self._has_accepted = False  # any request, which shows that the settings are right
        self._probing = asyncio.Lock()

    async def ask(self, question: str) -> str:
        """Return the verdict on a question.

        Raises:
            RunError: Every question would fail in the same way.
            NoVerdictError: This question alone has failed.
        """
        judge = self._judge
        async with self._slots:
            try:
                return await self._verdict(_CONTROL.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", question))
            except ServerError as error:
                if error.is_cut_off:
                    return CutOffVerdict()
                if error.is_about_access or await self._fails_every_question(error):
                    raise RunError(
                        f"{judge.endpoint} refuses judge {judge.name}: {self._cause(error)}"
                    ) from None
                raise NoVerdictError(f"{judge.endpoint} failed with {self._cause(error)}") from None
            except (openai.OpenAIError, TimeoutError) as error:
                if type(error) is openai.APIConnectionError and not self._was_reached:
                    raise RunError(f"judge {judge.name} cannot reach {judge.endpoint}") from None
                raise NoVerdictError(f"{judge.endpoint} failed with {self._cause(error)}") from None

    async def close(self) -> None:
        await self._client.close()

    async def _verdict(self, question: str) -> str:
        """Ask again after a reply of 200 that holds no verdict. The client retries the rest."""
        judge = self._judge
        problem = ""
        for attempt in range(1 + judge.retries):
            body = await self._post(question)
            if error := ServerError.in_body(body):
                if not error.is_passing or attempt == judge.retries:
                    raise error
                await asyncio.sleep(min(_FIRST_BACKOFF_S * 2**attempt, _LONGEST_BACKOFF_S))
                continue
            try:
                reply = Reply.model_validate(body)
            except ValidationError:
                problem = f"was no chat completion: {self._printable(repr(body))[:200]}"
                continue
            self._has_accepted = True
            if reply.refusal:
                why = self._printable(reply.refusal)[:200]
                raise NoVerdictError(f"{judge.endpoint} declined to answer: {why}")
            verdict = self._printable(reply.verdict)
            if reply.finish_reason in ("error", "abort"):
                problem = f"ended with finish_reason={reply.finish_reason!r}"
            elif reply.is_cut_off(judge.max_tokens):
                return CutOffVerdict(verdict)
            elif verdict.strip():
                return verdict
            else:
                problem = "was empty, or reasoning alone"
        raise NoVerdictError(
            f"{judge.endpoint} gave no verdict in {1 + judge.retries} replies; the last {problem}"
        )

    async def _post(self, question: str) -> Any:
        """Return the body of the server's reply, having left out the fields that it refuses."""
        judge = self._judge
        messages: list[Any] = []
        if judge.system:
            messages.append({"role": "system", "content": without_surrogates(judge.system)})
        messages.append({"role": "user", "content": without_surrogates(question)})
        # The client's time-out is for each read, which a server that trickles never reaches.
        limit_s = (1 + judge.retries) * (judge.timeout_s + _LONGEST_BACKOFF_S)
        while True:
            sent = dict(self._fields)
            try:
                async with asyncio.timeout(limit_s):
                    response = await self._client.chat.completions.with_raw_response.create(
                        model=str(judge.model), messages=messages, extra_body=sent
                    )
            except openai.APIStatusError as failure:
                self._was_reached = True
                error = ServerError(
                    failure.status_code, failure.response.text, type(failure).__name__
                )
                self._adapt(sent, error)
                if self._fields == sent:
                    raise error from None
                continue
            self._was_reached = True
            try:
                return response.http_response.json()
            except ValueError:
                return response.text

    def _adapt(self, sent: dict[str, Any], error: ServerError) -> None:
        """Replace or drop a field that the server refuses, as OpenAI's reasoning models do two."""
        if self._has_accepted or sent != self._fields or error.is_about_question:
            return
        if "max_tokens" in sent and error.refuses("max_tokens"):
            self._fields["max_completion_tokens"] = self._fields.pop("max_tokens")
        elif "temperature" in sent and error.refuses("temperature"):
            logger.warning(
                f"{self._judge.endpoint} refuses Judge.temperature={sent['temperature']}, so "
                f"judge {self._judge.name} samples at the server's own, and its verdicts may vary"
            )
            del self._fields["temperature"]

    async def _fails_every_question(self, error: ServerError) -> bool:
        """Find out by asking a trivial one, unless the error or an earlier reply has settled it."""
        if error.is_passing or error.is_about_question:
            return False
        async with self._probing:
            if self._has_accepted:
                return False
            try:
                probed = ServerError.in_body(await self._post(_TRIVIAL_QUESTION))
            except ServerError as failure:
                probed = failure
            except (openai.OpenAIError, TimeoutError):
                return False
            if probed is None or probed.is_cut_off:
                self._has_accepted = True
                return False
            return not probed.is_passing

    def _cause(self, error: Exception) -> str:
        is_own = isinstance(error, ServerError)
        text = str(error) if is_own else describe_error(error)
        return " ".join(self._printable(text).split())[:400]

    def _printable(self, text: str) -> str:
        """Hide the key, which a server may repeat. A short one is a dummy, and may be a word."""
        text = without_surrogates(text)
        return text.replace(self._key, "[key]") if self._key and len(self._key) >= 8 else text
