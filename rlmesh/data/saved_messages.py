"""Chat messages that pandas has turned into text or into numpy arrays, as lists again."""

import ast
import io
import json
import re
import tokenize
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

_START = re.compile(r"""\s*[\[(]\s*\{\s*['"]\w+['"]\s*:""")
_ROLE = re.compile(r"""['"]role['"]\s*:""")
_CONTENT = re.compile(r"""['"]content['"]\s*:""")


def looks_like_messages(value: Any) -> bool:
    """Say whether this is a text that begins as a list of dicts with a role and a content."""
    if not (isinstance(value, str) and _START.match(value)):
        return False
    return bool(_ROLE.search(value) and _CONTENT.search(value))


def parse_messages(text: str) -> Any:
    """Read messages from JSON, or from Python's or numpy's repr, without running any of it.

    A text that holds anything else, such as a question after the list, is returned as it is.
    A list that cannot be read raises ValueError.
    """
    value = parse_list(text)
    return value if isinstance(value, list) and all(map(_is_message, value)) else text


def parse_list(text: str) -> Any:
    """Read JSON, or the repr of a list, or raise ValueError. Text after the list gives None."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    try:
        source, rest = _split_list(text.strip())
        return None if rest.strip() else _evaluate(ast.parse(source, mode="eval").body)
    except (SyntaxError, TypeError, RecursionError, tokenize.TokenError) as error:
        raise ValueError(error.args[0]) from None


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value


def _split_list(text: str) -> tuple[str, str]:
    """Return the list that begins the text, with the commas that numpy omits, and what follows."""
    lines = io.StringIO(text)
    parts: list[str] = []
    depth = 0
    for token in tokenize.generate_tokens(lines.readline):
        if token.string == "...":
            raise ValueError("`...` stands for a part that was left out")
        if token.string == "{" and parts[-1] == "}":
            parts.append(",")
        if token.string.strip():
            parts.append(token.string)
        depth += (token.string in ("[", "(")) - (token.string in ("]", ")"))
        if depth == 0:
            return " ".join(parts), token.line[token.end[1] :] + lines.read()
    raise ValueError("the list is not closed")


def _evaluate(node: ast.expr) -> Any:
    """Evaluate a literal in which numpy's `array(...)` and scalars may occur."""
    match node:
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_evaluate(item) for item in items]
        case ast.Dict(keys=keys, values=values):
            pairs = zip(keys, values, strict=True)
            return {_evaluate(key): _evaluate(value) for key, value in pairs if key is not None}
        case ast.Call(func=ast.Name("array") | ast.Attribute(value=ast.Name("np")), args=[value]):
            return _evaluate(value)
        case ast.Name("nan"):
            return None
    return ast.literal_eval(node)


def is_array_of_messages(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 1 and any(map(_is_message, value[:1]))


def without_arrays(value: Any) -> Any:
    """Turn numpy's flat arrays into lists, at any depth. One of more axes may be an image."""
    if isinstance(value, np.ndarray) and value.ndim == 1:
        value = value.tolist()
    if isinstance(value, list):
        return [without_arrays(item) for item in value]
    if isinstance(value, dict):
        return {key: without_arrays(item) for key, item in value.items()}
    return value
