"""Cut tool results that are too long for the model to read and then answer."""

from collections.abc import Callable

from rlmesh.config.schema import RolloutConfig
from rlmesh.types import Message

_CHARACTERS_A_TOKEN = 8  # generous, and only there to bound the text that is tokenised
_NEVER_CUT = 200  # characters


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
    room = config.max_context - used_tokens
    longest_prompt = config.max_context - min(config.max_tokens, room // 2)
    limit = max(_CHARACTERS_A_TOKEN * room, _NEVER_CUT)
    limit = min(limit, config.max_tool_chars or limit)
    while True:
        shown = [result | {"content": _cut(result["content"], limit)} for result in results]
        prompt = next_prompt(shown)
        limit = min(limit, max(len(result["content"]) for result in results))
        if len(prompt) <= longest_prompt or limit <= _NEVER_CUT:
            return shown, prompt
        limit = max(limit // 2, _NEVER_CUT)


def _cut(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    note = f"[Truncated: the result was cut to the first {limit} of its {len(text)} characters.]"
    return f"{text[:limit]}\n{note}"
