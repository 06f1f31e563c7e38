"""Tokenise a conversation so that only the chat format's own markup becomes control tokens."""

import re
from collections.abc import Iterable
from copy import deepcopy
from functools import cached_property
from itertools import groupby
from typing import Any

from tokenizers import AddedToken, normalizers

# A noncharacter, which Unicode reserves for uses such as this one. `escape` puts it inside the
# spelling of a control token, and the tokenizer removes it after it has looked for those.
_GAP = "\ufdd0"
_MARKUP = re.compile(r"<.+>|\[.+\]")
_BARS = ("|", "\uff5c")
# Prompts name these tags on purpose, as in "reason between <think> and </think>".
_TAG = re.compile(r"</?(think|tools|tool_call|tool_response)>")


def without_surrogates(text: str) -> str:
    """Replace each lone surrogate, which UTF-8 cannot encode, with U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class Escaper:
    """Keeps text that spells a control token from becoming that token.

    The control tokens are the tokenizer's special tokens, and those of its other added tokens
    that are markup of the chat format, such as the role markers of DeepSeek's models.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        template = str(tokenizer.chat_template)
        tags = []
        self.control_tokens: dict[int, str] = {}
        for id_, token in tokenizer.added_tokens_decoder.items():
            if not token.special and _TAG.fullmatch(token.content):
                tags.append(token.content)
            elif (token.special and token.content.strip()) or _is_markup(token.content, template):
                self.control_tokens[id_] = token.content
        self._controls = _first_characters(self.control_tokens.values())
        self._controls_and_tags = _first_characters([*self.control_tokens.values(), *tags])

    def escape(self, value: Any, tags: bool = False) -> Any:
        """Escape a text, or every text in nested lists and dicts, for `encode`.

        With `tags`, ordinary tokens such as <think> and <tool_response> are escaped as well.
        """
        if isinstance(value, str):
            pattern = self._controls_and_tags if tags else self._controls
            return pattern.sub(rf"\g<0>{_GAP}", without_surrogates(value))
        if isinstance(value, dict):
            return {self.escape(k, tags): self.escape(v, tags) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item, tags) for item in value]
        return value

    def encode(self, text: str) -> list[int]:
        """Tokenise a template's output. What was escaped becomes the tokens of ordinary text."""
        tokenizer = self.unescaping_tokenizer if _GAP in text else self._tokenizer
        return tokenizer.encode(text, add_special_tokens=False)

    def decode(self, ids: Iterable[int]) -> str:
        """Return the escaped text of token ids, in which only control tokens are markup."""
        runs = groupby(ids, key=self.control_tokens.__contains__)
        texts = ((is_control, self._tokenizer.decode(list(run))) for is_control, run in runs)
        return "".join(text if is_control else self.escape(text) for is_control, text in texts)

    @cached_property
    def unescaping_tokenizer(self) -> Any:
        """A copy of the tokenizer that understands escaped text."""
        tokenizer = deepcopy(self._tokenizer)
        backend = tokenizer.backend_tokenizer
        own = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Replace(_GAP, ""), *own])
        # A token that is matched after normalising would be found again once the gap is gone.
        backend.add_tokens(
            [
                AddedToken(
                    token.content,
                    single_word=token.single_word,
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    special=token.special,
                    normalized=False,
                )
                for token in tokenizer.added_tokens_decoder.values()
                if token.normalized and self._controls_and_tags.match(token.content)
            ]
        )
        return tokenizer


def _is_markup(token: str, template: str) -> bool:
    """Tell markup from added tokens that are ordinary vocabulary, such as Gemma's <table>."""
    has_bar = any(bar in token for bar in _BARS)
    return _MARKUP.fullmatch(token) is not None and (has_bar or token in template)


def _first_characters(tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches the first character of each place that spells a token."""
    rests: dict[str, list[str]] = {}
    for token in tokens:
        rests.setdefault(token[0], []).append(re.escape(token[1:]))
    choices = [f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items()]
    return re.compile("|".join(choices) or "(?!)")
