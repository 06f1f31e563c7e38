"""The ways in which a row can name an image, and the bytes of each."""

import base64
import json
import math
import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import numpy as np
import PIL.Image

from rlmesh.models.vision.images import encode_image, to_rgb

MAX_BYTES = 64 << 20
_FETCH_TIMEOUT_S = 30


def listed(value: Any) -> list[Any]:
    """Return the image sources in a cell. A CSV file holds several as a JSON list."""
    if isinstance(value, str) and re.match(r"\s*\[\s*['\"\]]", value):
        value = json.loads(value)
    is_objects = isinstance(value, np.ndarray) and value.dtype == object  # as pandas has a list
    values = value if is_objects or isinstance(value, list | tuple) else [value]
    return [source for source in map(unwrapped, values) if not _is_nothing(source)]


def _is_nothing(value: Any) -> bool:
    is_blank = isinstance(value, str) and not value.strip()
    return value is None or is_blank or (isinstance(value, float) and math.isnan(value))


def likeness(source: Any) -> bytes:
    """Return what an image adds to a format 1 run's identity. The result must never change.

    A source that is a text or bytes adds nothing, since the digest of its row already covers it.
    """
    if isinstance(source, PIL.Image.Image):
        return source.tobytes()
    return Path(source).name.encode() if isinstance(source, PathLike) else b""


def unwrapped(source: Any) -> Any:
    """Return the source inside a data set's {"bytes", "path"} or inside OpenAI's {"url"}."""
    if isinstance(source, Mapping) and source.keys() & {"bytes", "path", "url"}:
        return source.get("bytes") or source.get("path") or source.get("url")
    return source


def is_url(source: Any) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


def name_of(source: Any) -> str:
    """Return an image's path or URL for messages and logs, or "image" if it has neither."""
    if is_url(source):
        return source.partition("?")[0]  # the query may hold a key
    if isinstance(source, str | PathLike) and not str(source).startswith("data:"):
        return str(source)
    return "image"


def read(source: Any, folder: Path) -> bytes:
    """Return the bytes of an image's file. A relative path counts from `folder`.

    A URL is downloaded, so the caller checks first that this is allowed.
    """
    if isinstance(source, PIL.Image.Image):
        return encode_image(to_rgb(source), "PNG")
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if not isinstance(source, str | PathLike):
        raise ValueError(f"it is a {type(source).__name__}, and not a path, bytes or a PIL image")
    if embedded := re.match(r"data:[^,]*;base64,", str(source)):
        return base64.b64decode(str(source)[embedded.end() :])
    if is_url(source):
        with urlopen(str(source), timeout=_FETCH_TIMEOUT_S) as response:
            return _read_within_limit(response)
    path = folder / Path(source).expanduser()
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    with path.open("rb") as file:
        return _read_within_limit(file)


def _read_within_limit(file: Any) -> bytes:
    data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
    return data
