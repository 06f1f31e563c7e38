"""Data files: their encodings, and the JSON and Parquet formats."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any

from rlmesh.contracts import Columns, Row
from rlmesh.errors import ConfigError
from rlmesh.report.progress import warn
from rlmesh.tasks.delimited import read_delimited
from rlmesh.tasks.limits import MAX_CHARACTERS, MAX_DEPTH, TOO_DEEP, TOO_LARGE, check_row

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet")
_OTHER_FORMATS = {
    b"PK\3\4": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"\x1f\x8b": "compressed",
}
_UTF8_LETTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")


def read(file: Path, wanted: Sequence[str]) -> Iterator[tuple[Row, int | None]]:
    """Each row, and the line on which it starts, where that is known."""
    content = file.read_bytes()
    if content.startswith(b"PAR1") or file.suffix.lower() == ".parquet":
        return zip(_read_parquet(file, content), repeat(None))
    for magic, kind in _OTHER_FORMATS.items():
        if content.startswith(magic):
            raise ConfigError(f"{file} is {kind}; save it as CSV, JSON Lines or Parquet")
    text, suffix = _decode(file, content), file.suffix.lower()
    is_json = text.lstrip().startswith(("{", "[")) and suffix not in (".csv", ".tsv")
    if is_json or suffix in (".jsonl", ".ndjson", ".json"):
        return _read_json(file, text, wanted)
    return read_delimited(file, text, wanted)


def _decode(file: Path, content: bytes) -> str:
    encoding = json.detect_encoding(content)
    try:
        return content.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        number = content[: error.start].decode(encoding, "replace").count("\n") + 1
    # With a letter in UTF-8 elsewhere, either reading would garble some.
    if encoding == "utf-8" and not _UTF8_LETTER.search(content):
        try:
            text = content.decode("cp1252")
        except UnicodeDecodeError:
            pass
        else:
            warn(f"{file}, line {number}: not UTF-8, so the file is read as Windows-1252")
            return text
    raise ConfigError(f"{file}, line {number}: the encoding is broken or mixed; save it as UTF-8")


def _read_parquet(file: Path, content: bytes) -> Iterator[Row]:
    import pyarrow
    from pyarrow import parquet

    try:
        reader = parquet.ParquetFile(pyarrow.BufferReader(content))
        for name, count in Counter(reader.schema_arrow.names).items():
            if count > 1:
                raise ConfigError(f"{file}: two columns are named {name!r}")
        # Across row groups, pyarrow 21 cannot read a nested field that has a dictionary.
        for group in range(reader.num_row_groups):
            for batch in reader.iter_batches(1000, [group]):
                yield from batch.to_pylist()
    except OverflowError as error:
        raise ConfigError(f"{file} holds a value that Python cannot: {error}") from None
    except (pyarrow.ArrowException, OSError) as error:
        raise ConfigError(f"{file} is not a whole Parquet file: {error}") from None


def _read_json(file: Path, text: str, wanted: Sequence[str]) -> Iterator[tuple[Row, int | None]]:
    """One object a line, or one document: a list of objects, perhaps inside an object."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    first_line = text.lstrip().partition("\n")[0].rstrip()
    by_line = first_line.endswith("}") and first_line.startswith("{")
    is_alone = len(first_line) == len(text.strip())
    if not first_line or (by_line and not (is_alone and file.suffix.lower() == ".json")):
        return _read_json_lines(file, text)
    try:
        document = json.loads(text)
    except RecursionError:
        raise ConfigError(f"{file} {TOO_DEEP}") from None
    except ValueError as error:
        number = getattr(error, "lineno", 1)
        if first_line.startswith("{") and len(first_line) > 1 and file.suffix.lower() != ".json":
            number = text.count("\n", 0, text.index(first_line)) + 1
        cause = getattr(error, "msg", error)
        raise ConfigError(f"{file}, line {number}: not valid JSON ({cause})") from None
    if isinstance(document, dict):
        lists = [value for value in document.values() if _is_rows(value) and value]
        is_row = bool(wanted) and all(name in Columns(document) for name in wanted)
        document = lists[0] if len(lists) == 1 and not is_row else [document]
    if not _is_rows(document):
        raise ConfigError(f"{file} must hold a list of objects, or one object a line")
    return zip(document, repeat(None))


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _read_json_lines(file: Path, text: str) -> Iterator[tuple[Row, int]]:
    # Not splitlines(), which also breaks at characters that a JSON string may hold.
    for number, match in enumerate(re.finditer("(?m)^.*", text), start=1):
        if not (line := match[0]) or line.isspace():
            continue
        try:
            if len(line) > MAX_CHARACTERS:
                problem: str | None = TOO_LARGE
            elif not isinstance(row := json.loads(line.lstrip("\ufeff")), dict):
                problem = f"expected one JSON object a line, found a {type(row).__name__}"
            else:
                problem = check_row(row) if line.count("{") + line.count("[") > MAX_DEPTH else None
        except RecursionError:
            problem = TOO_DEEP
        except ValueError as error:
            problem = f"expected one JSON object a line ({getattr(error, 'msg', error)})"
        if problem:
            raise ConfigError(f"{file}, line {number}: {problem}")
        yield row, number
