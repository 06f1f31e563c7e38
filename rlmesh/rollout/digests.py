"""Digests of prompts and columns, by which a resumed run tells whether they are the same.

Run folders hold these digests, so none may ever be computed differently.
"""

import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import fields, is_dataclass
from itertools import count, islice
from typing import Any

import PIL.Image

from rlmesh.models.vision.images import to_rgb
from rlmesh.types import Columns, Message, Row, fold

_LENGTH = 16  # hexadecimal digits
_ROWS_AT_ONCE = 1000
_MISSING = object()
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


class PromptDigest:
    """A digest of each row's messages in turn, whichever column or function they came from."""

    def __init__(self, system: str | None) -> None:
        self._hash = hashlib.sha256()
        self._opening = b"" if system is None else _turn("system", system)

    def add_text(self, text: str) -> None:
        """Add a user's message after the system message. It is a quick way to `add_messages`."""
        self._hash.update(self._opening + _turn("user", text) + b"\n")

    def add_messages(self, messages: Sequence[Message]) -> None:
        """Add a whole prompt, including any system message."""
        for message in messages:
            is_plain = message.keys() == {"role", "content"}
            self._hash.update(
                _turn(message["role"], message["content"]) if is_plain else _encode(message)
            )
        self._hash.update(b"\n")

    def hexdigest(self) -> str:
        return self._hash.hexdigest()[:_LENGTH]


def digest(value: Any) -> str:
    """Return a digest that is the same in every process, and for any order of a dict's keys."""
    return hashlib.sha256(_encode(value)).hexdigest()[:_LENGTH]


def column_digests(rows: Iterable[Row], names: Collection[str] | None) -> dict[str, str]:
    """Return a digest for each of `names`, also where no row has it. None means every column."""
    hashes = defaultdict(hashlib.sha256, {name: hashlib.sha256() for name in names or ()})
    rest = iter(rows if names is None or names else ())
    for number in count():
        if not (part := list(islice(rest, _ROWS_AT_ONCE))):
            break
        present = set[Any]().union(*part)
        for name in sorted(present, key=repr) if names is None else names:
            spellings = [name] if names is None else [k for k in present if fold(k) == fold(name)]
            if len(spellings) == 1:
                values = [row.get(spellings[0], _MISSING) for row in part]
            elif spellings:
                values = [Columns(row).get(name, _MISSING) for row in part]
            else:
                continue
            hashes[str(name)].update(b"%d%b" % (number, _encode(values)))
    return {name: hashes[name].hexdigest()[:_LENGTH] for name in sorted(hashes)}


def _turn(role: str, content: str) -> bytes:
    return f"{role} {len(content)} {content}".encode(errors="surrogatepass")


def _encode(value: Any) -> bytes:
    try:
        return json.dumps(value, sort_keys=True, default=_plain).encode()
    except TypeError:  # a dict has keys that JSON cannot sort or write
        return json.dumps(_with_text_keys(value), sort_keys=True, default=_plain).encode()


def _with_text_keys(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {digest(key): _with_text_keys(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_text_keys(item) for item in value]
    return value


def _plain(value: Any) -> Any:
    """Return data that JSON can write in place of a value that it cannot."""
    if isinstance(value, bytes | bytearray | memoryview):
        return {"bytes": hashlib.sha256(value).hexdigest()}
    if isinstance(value, PIL.Image.Image):
        picture = to_rgb(value)
        return {"size": picture.size, "pixels": picture.tobytes()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Set):
        return {"set": sorted(map(digest, value))}
    if isinstance(value, Mapping):
        return _with_text_keys(value)
    if is_dataclass(value):
        return {field.name: digest(getattr(value, field.name, None)) for field in fields(value)}
    if hasattr(value, "tolist") and not isinstance(value, type):
        return _with_text_keys(value.tolist())
    return {"object": _ADDRESS.sub("", repr(value))}
