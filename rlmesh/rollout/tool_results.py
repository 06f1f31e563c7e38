"""Truncate tool results that are too long for the model to read and then answer."""

from collections.abc import Callable

from rlmesh.config.schema import RolloutConfig
from rlmesh.types import Message

_CHARACTERS_PER_TOKEN = 8  # generous, and only there to bound the text that is tokenised
_MIN_CHARACTERS = 200  # no result is truncated to fewer


def fit_results(
    results: list[Message],
    used_tokens: int,
    config: RolloutConfig,
    next_prompt: Callable[[list[Message]], list[int]],
) -> tuple[list[Message], list[int]]:
    """Return the results as the model will see them, and the prompt that ends with them.

    They are halved until that prompt leaves room for a whole turn, or else for half of what the
    context had left after `used_tokens`.
    """
    assert config.max_context is not None
    free_tokens = config.max_context - used_tokens
    max_prompt_tokens = config.max_context - min(config.max_tokens, free_tokens // 2)
    limit = max(_CHARACTERS_PER_TOKEN * free_tokens, _MIN_CHARACTERS)
    limit = min(limit, config.max_tool_chars or limit)
    while True:
        truncated = [
            result | {"content": _truncate(result["content"], limit)} for result in results
        ]
        prompt = next_prompt(truncated)
        limit = min(limit, max(len(result["content"]) for result in results))
        if len(prompt) <= max_prompt_tokens or limit <= _MIN_CHARACTERS:
            return truncated, prompt
        limit = max(limit // 2, _MIN_CHARACTERS)


def _truncate(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    note = f"[Truncated: the result was cut to the first {limit} of its {len(text)} characters.]"
    return f"{text[:limit]}\n{note}"
