"""The bytes of a data file, decompressed and decoded."""

import bz2
import gzip
import json
import logging
import lzma
import re
import zlib
from pathlib import Path

import pyarrow

from rlmesh.errors import ConfigError

logger = logging.getLogger(__name__)


_FIX = "save it as UTF-8, or name its encoding in Task(encoding=...)"


def _decompress_zstandard(content: bytes) -> bytes:
    return pyarrow.input_stream(pyarrow.py_buffer(content), compression="zstd").read()


_DECOMPRESSORS = {
    rb"\x1f\x8b": gzip.decompress,
    rb"BZh\d1AY&SY": bz2.decompress,
    rb"\xfd7zXZ": lzma.decompress,
    rb"\x28\xb5\x2f\xfd": _decompress_zstandard,
}


def decompress(file: Path, content: bytes) -> bytes:
    """Undo gzip, bzip2, xz or Zstandard, and return any other content as it is."""
    for magic, decompressor in _DECOMPRESSORS.items():
        if re.match(magic, content):
            try:
                return decompressor(content)
            except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
                raise ConfigError(f"{file} is not a whole compressed file: {error}") from None
    return content


def decode(file: Path, content: bytes, encoding: str | None) -> str:
    """Return the file's text. A byte that its encoding does not have is an error."""
    codec = encoding or _detect_encoding(content)
    try:
        text = content.decode(codec).lstrip("\ufeff")
    except LookupError:
        raise ConfigError(f"Task(encoding={encoding!r}) names no text encoding") from None
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(codec, "replace")
        number = len(re.findall(r"\r\n?|\n", before)) + 1
        raise ConfigError(
            f"{file}, line {number}: the encoding is broken or mixed, as byte "
            f"{error.object[error.start]:#04x} is not {codec}; {_FIX}"
        ) from None
    if encoding is None and codec == "cp1252":
        example = next(word for word in re.finditer(r"[!-\uffff]+", text) if not word[0].isascii())
        logger.warning(
            f"{file} is not UTF-8, so it is read as Windows-1252. "
            f"If {example[0]!r:.40} looks wrong, {_FIX}"
        )
    return text


def _detect_encoding(content: bytes) -> str:
    """Choose between the forms of Unicode and Windows-1252.

    Statistical detectors will not do: they take UTF-8 with one stray byte for a legacy encoding.
    """
    unicode = json.detect_encoding(content)
    if unicode != "utf-8" or content.isascii():
        return unicode
    import ftfy  # slow to import

    _, guess = ftfy.guess_bytes(content)
    if guess.startswith("utf-8") or any(map(_would_be_mojibake, content.splitlines())):
        return "utf-8"
    return "cp1252"


def _would_be_mojibake(line: bytes) -> bool:
    """Say whether the line holds UTF-8, which Windows-1252 would garble.

    A word's last letter and the mark after it can be UTF-8 by chance, as in `„Fuß“`.
    """
    from ftfy.badness import is_bad

    text = line.decode("utf-8", "ignore")
    if text.isascii():
        return False
    begins_a_word = re.search(r"(?<![A-Za-z])[^\x00-\x7f]", text) is not None
    return begins_a_word or is_bad(line.decode("sloppy-windows-1252"))
