"""Read what OpenAI-compatible servers send back: verdicts, and the many forms of an error."""

import re
from typing import Any

from pydantic import BaseModel, Field

_REASONING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))


class _Chunk(BaseModel):
    type: str = "text"  # Mistral's reasoning is a chunk of the type "thinking"
    text: str = ""
    refusal: str | None = None


class _Message(BaseModel):
    content: str | list[_Chunk] | None = None
    refusal: str | None = None


class _Choice(BaseModel):
    message: _Message | None = None
    finish_reason: str | None = None


class _Usage(BaseModel):
    completion_tokens: int | None = None


class Reply(BaseModel):
    """The parts of a chat completion that matter here. The client does not check what it gets."""

    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None

    @property
    def finish_reason(self) -> str | None:
        return self.choices[0].finish_reason

    @property
    def verdict(self) -> str:
        """The text without reasoning, of which reasoning that was cut off leaves nothing."""
        content = (self.choices[0].message or _Message()).content or ""
        if isinstance(content, list):
            content = "".join(chunk.text for chunk in content if chunk.type == "text")
        for opening, closing in _REASONING_TAGS:
            if closing in content:
                content = content.rpartition(closing)[2].lstrip()
            content = content.partition(opening)[0]
        return content

    @property
    def is_in_reasoning(self) -> bool:
        """Whether the text ends in reasoning that was never closed."""
        content = (self.choices[0].message or _Message()).content
        return isinstance(content, str) and any(
            content.rfind(opening) > content.rfind(closing) for opening, closing in _REASONING_TAGS
        )

    @property
    def refusal(self) -> str | None:
        """Why the model or a filter declined to answer, if one did."""
        if self.finish_reason == "content_filter":
            return "a content filter stopped it"
        message = self.choices[0].message or _Message()
        chunks = message.content if isinstance(message.content, list) else []
        return message.refusal or next((chunk.refusal for chunk in chunks if chunk.refusal), None)

    def is_cut_off(self, max_tokens: int) -> bool:
        """Some servers say "stop" at the limit, so a reply without a verdict is counted too."""
        if self.finish_reason in ("length", "model_length") or self.is_in_reasoning:
            return True
        used = (self.usage.completion_tokens or 0) if self.usage else 0
        return used >= max_tokens and not self.verdict.strip()


class ServerError(Exception):
    """An error with its HTTP status, or with the one that it claims inside a reply of 200."""

    def __init__(self, status: int, text: str, kind: str) -> None:
        super().__init__(f"{kind} ({status}): {text}")
        self.status = status
        self.text = text

    @classmethod
    def in_body(cls, body: Any) -> "ServerError | None":
        """Return the error that a reply of 200 holds, as a gateway sends its provider's."""
        if not isinstance(body, dict):
            return None
        error = body if body.get("object") == "error" else body.get("error")
        if not error:
            return None
        code = str(error.get("code")) if isinstance(error, dict) else ""
        status = int(code) if re.fullmatch(r"[45]\d\d", code) else 500
        return cls(status, str(error), "an error in a reply of 200")

    @property
    def is_passing(self) -> bool:
        """Whether the same request may succeed later."""
        is_busy_or_broken = self.status in (408, 409, 429) or self.status >= 500
        return is_busy_or_broken and not (self.is_about_access or self.is_about_question)

    @property
    def is_about_access(self) -> bool:
        """Whether the key, the balance, the address or the model's name is at fault."""
        if self.status == 403 and self._says("flagged|moderation"):
            return False
        return self.status in (401, 402, 403, 404) or self._says(
            "insufficient_quota|billing_hard_limit|invalid_api_key|invalid_model|model_not_found"
        )

    @property
    def is_about_question(self) -> bool:
        """Whether this question is too long, or was stopped by a filter."""
        return self.status == 413 or self._says(
            r"context[ _](?:length|size|window)|too long|maximum (?:model|allowed) length"
            r"|content[ _](?:filter|policy|management)|invalid_prompt|flagged|moderation"
        )

    @property
    def is_cut_off(self) -> bool:
        """Whether it is OpenAI's error for a reply that has run out of tokens."""
        return self._says("could not finish the message")

    def refuses(self, field: str) -> bool:
        """Return whether the server will not take this field of the request."""
        return (
            self.status in (400, 422)
            and field in self.text
            and self._says(
                "unsupported|not support|unknown|unrecognized|unexpected|extra_forbidden"
                "|not permitted|not allowed|deprecated|only .*(?:supported|allowed)|instead"
            )
        )

    def _says(self, pattern: str) -> bool:
        return re.search(pattern, self.text, re.IGNORECASE) is not None
