"""Data files: which format each has, and the JSON, Parquet and Arrow formats."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import ipc, parquet

from rlmesh.data.decoding import decode, decompress
from rlmesh.data.delimited import read_delimited
from rlmesh.data.limits import (
    MAX_CHARACTERS,
    MAX_DEPTH,
    TOO_DEEP,
    TOO_LARGE,
    check_column_names,
    check_row,
)
from rlmesh.data.stored_rows import BATCH_ROWS
from rlmesh.data.workbook import read_workbook
from rlmesh.errors import ConfigError
from rlmesh.types import Columns, Row

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_ARROW_SUFFIXES = (".arrow", ".feather")
_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
PLAIN_SUFFIXES = (*_JSON_SUFFIXES, ".csv", ".tsv", ".txt", ".parquet")
SUFFIXES = (*PLAIN_SUFFIXES, *_ARROW_SUFFIXES, ".xlsx")


@dataclass(frozen=True)
class ReadOptions:
    """What a task tells the readers of its data."""

    split: str = "train"
    wanted: Sequence[str] = ()  # the columns that it asks for, which help to find a header
    prompt: str | None = None  # the column that holds its prompts
    encoding: str | None = None


def format_suffix(file: Path) -> str:
    """Return the suffix that names the file's format: ".jsonl" for `train.JSONL.gz`."""
    is_compressed = file.suffix.lower() in _COMPRESSED_SUFFIXES
    return (Path(file.stem) if is_compressed else file).suffix.lower()


def is_columnar(file: Path) -> bool:
    """Say whether the file's name is that of a Parquet or Arrow file."""
    return file.suffix.lower() in (".parquet", *_ARROW_SUFFIXES)


def read_rows(file: Path, options: ReadOptions) -> tuple[Iterator[tuple[Row, int | None]], bool]:
    """Return each row with its line, where that is known, and whether all cells are text."""
    with _naming(file):
        content = decompress(file, file.read_bytes())
    suffix = format_suffix(file)
    if content.startswith(b"PAR1") or suffix == ".parquet":
        batches = _checked_batches(file, _parquet_batches(pyarrow.BufferReader(content)))
        return ((row, None) for batch in batches for row in batch.to_pylist()), False
    if content.startswith(b"PK\3\4"):
        return read_workbook(file, content, options.wanted, options.split), True
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise ConfigError(f"{file} is an old or encrypted spreadsheet; save it as .xlsx or CSV")

    text = _without_code_fence(decode(file, content, options.encoding))
    begins_as_json = re.match(r"\s*[{\[]", text) and suffix not in (".csv", ".tsv")
    if begins_as_json or suffix in _JSON_SUFFIXES:
        return _read_json(file, text, options.wanted), False
    return read_delimited(file, text, options.wanted, is_tsv=suffix == ".tsv"), True


def read_batches(file: Path) -> Iterator[pyarrow.RecordBatch]:
    """Read a Parquet or Arrow file a part at a time."""
    with _naming(file):
        source = file.open("rb")
    with source:
        is_arrow = file.suffix.lower() in _ARROW_SUFFIXES
        batches = _arrow_batches(source) if is_arrow else _parquet_batches(source)
        yield from _checked_batches(file, batches)


@contextmanager
def _naming(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror or error}") from None


def _without_code_fence(text: str) -> str:
    """Blank the fence around a file that was copied from Markdown, and keep the lines' numbers."""
    fenced = re.fullmatch(r"```\w*([\r\n].*[\r\n])```\s*", text, re.DOTALL)
    return fenced[1] if fenced else text


def _parquet_batches(source: Any) -> Iterator[pyarrow.RecordBatch]:
    reader = parquet.ParquetFile(source)
    # Across row groups, pyarrow cannot read a nested field that has a dictionary.
    for group in range(reader.num_row_groups):
        yield from reader.iter_batches(BATCH_ROWS, [group])


def _arrow_batches(source: Any) -> Iterator[pyarrow.RecordBatch]:
    if source.peek(6).startswith(b"ARROW1"):
        reader = ipc.open_file(source)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from ipc.open_stream(source)


def _checked_batches(
    file: Path, batches: Iterator[pyarrow.RecordBatch]
) -> Iterator[pyarrow.RecordBatch]:
    try:
        for batch in batches:
            check_column_names(batch.schema.names, str(file))
            yield batch
    except (pyarrow.ArrowException, OSError) as error:
        kind = "Arrow" if format_suffix(file) in _ARROW_SUFFIXES else "Parquet"
        raise ConfigError(f"{file} is not a whole {kind} file: {error}") from None


def _read_json(file: Path, text: str, wanted: Sequence[str]) -> Iterator[tuple[Row, int | None]]:
    """Read JSON Lines, or one document that is a list of objects, perhaps inside an object."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    first_line = text.lstrip().partition("\n")[0].rstrip()
    by_line = first_line.endswith("}") and first_line.startswith("{")
    is_alone = len(first_line) == len(text.strip())
    if not first_line or (by_line and not (is_alone and format_suffix(file) == ".json")):
        return _read_json_lines(file, text)
    try:
        document = json.loads(text)
    except RecursionError:
        raise ConfigError(f"{file} {TOO_DEEP}") from None
    except ValueError as error:
        number = getattr(error, "lineno", 1)
        if first_line.startswith("{") and len(first_line) > 1 and format_suffix(file) != ".json":
            number = text.count("\n", 0, text.index(first_line)) + 1
        cause = getattr(error, "msg", error)
        hint = _hint(text.split("\n", number)[number - 1])
        raise ConfigError(f"{file}, line {number}: not valid JSON ({cause}){hint}") from None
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
    parse = json.JSONDecoder().decode
    # Not splitlines(), which also breaks at characters that a JSON string may hold.
    for number, line in enumerate(text.split("\n"), start=1):
        if not line or line.isspace():
            continue
        try:
            if len(line) > MAX_CHARACTERS:
                problem: str | None = TOO_LARGE
            elif not isinstance(row := parse(line.lstrip("\ufeff")), dict):
                problem = f"expected one JSON object a line, found a {type(row).__name__}"
            else:
                problem = check_row(row) if line.count("{") + line.count("[") > MAX_DEPTH else None
        except RecursionError:
            problem = TOO_DEEP
        except ValueError as error:
            cause = getattr(error, "msg", error)
            problem = f"expected one JSON object a line ({cause}){_hint(line)}"
        if problem:
            raise ConfigError(f"{file}, line {number}: {problem}")
        yield row, number


def _hint(line: str) -> str:
    """Name what a line that is not JSON has taken over from Python or JavaScript."""
    if line.lstrip().startswith(("//", "/*", "#")):
        return "; JSON has no comments, so remove this one"
    if re.match(r"\s*\[?\{\s*'", line):
        return "; JSON needs double quotes, so write it with json.dumps"
    if re.search(r",\s*[}\]]\s*$|\},\s*$", line):
        return "; check the comma at the line's end"
    return ""
