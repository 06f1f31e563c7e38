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
from rlmesh.types import Columns, Message, Row, normalize_name

_HEX_DIGITS = 16
_ROWS_PER_CHUNK = 1000
_MISSING = object()
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


class PromptDigest:
    """A digest of each row's messages in turn, whichever column or function they came from."""

    def __init__(self, system: str | None) -> None:
        self._hash = hashlib.sha256()
        self._system_turn = b"" if system is None else _encode_turn("system", system)

    def add_text(self, text: str) -> None:
        """Add a prompt of the system message and one user's text, faster than `add_messages`."""
        self._hash.update(self._system_turn + _encode_turn("user", text) + b"\n")

    def add_messages(self, messages: Sequence[Message]) -> None:
        """Add a whole prompt, including any system message."""
        for message in messages:
            if message.keys() == {"role", "content"}:
                self._hash.update(_encode_turn(message["role"], message["content"]))
            else:
                self._hash.update(_encode(message))
        self._hash.update(b"\n")

    def hexdigest(self) -> str:
        return self._hash.hexdigest()[:_HEX_DIGITS]


def digest(value: Any) -> str:
    """Return a digest that is the same in every process, and for any order of a dict's keys."""
    return hashlib.sha256(_encode(value)).hexdigest()[:_HEX_DIGITS]


def column_digests(rows: Iterable[Row], names: Collection[str] | None) -> dict[str, str]:
    """Return a digest for each of `names`, also where no row has it. None means every column."""
    hashes = defaultdict(hashlib.sha256, {name: hashlib.sha256() for name in names or ()})
    remaining = iter(rows if names is None or names else ())  # no row is read for no column
    for chunk_index in count():
        chunk = list(islice(remaining, _ROWS_PER_CHUNK))
        if not chunk:
            break
        present = set[Any]().union(*chunk)
        for name in sorted(present, key=repr) if names is None else names:
            if names is None:
                spellings = [name]
            else:
                spellings = [key for key in present if normalize_name(key) == normalize_name(name)]
            if len(spellings) == 1:
                values = [row.get(spellings[0], _MISSING) for row in chunk]
            elif spellings:
                values = [Columns(row).get(name, _MISSING) for row in chunk]
            else:
                continue
            hashes[str(name)].update(b"%d%b" % (chunk_index, _encode(values)))
    return {name: hashes[name].hexdigest()[:_HEX_DIGITS] for name in sorted(hashes)}


def _encode_turn(role: str, content: str) -> bytes:
    return f"{role} {len(content)} {content}".encode(errors="surrogatepass")


def _encode(value: Any) -> bytes:
    try:
        return json.dumps(value, sort_keys=True, default=_json_default).encode()
    except TypeError:  # a dict has keys that JSON cannot sort or write
        return json.dumps(_with_text_keys(value), sort_keys=True, default=_json_default).encode()


def _with_text_keys(value: Any) -> Any:
    """Return the value with the keys of its mappings replaced by their digests."""
    if isinstance(value, Mapping):
        return {digest(key): _with_text_keys(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_text_keys(item) for item in value]
    return value


def _json_default(value: Any) -> Any:
    """Return data that JSON can write in place of a value that it cannot."""
    if isinstance(value, bytes | bytearray | memoryview):
        return {"bytes": hashlib.sha256(value).hexdigest()}
    if isinstance(value, PIL.Image.Image):
        image = to_rgb(value)
        return {"size": image.size, "pixels": image.tobytes()}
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
