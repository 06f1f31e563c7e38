"""A task's rows, from wherever they are, as one table of dicts."""

import ctypes
import gc
import pickle
import tempfile
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import repeat
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

import pyarrow

from rlmesh.config.task import Data, is_list_of_files
from rlmesh.data import files, libraries, saved_messages
from rlmesh.data.files import ReadOptions
from rlmesh.data.limits import check_row
from rlmesh.data.locations import Source, locate
from rlmesh.data.stored_rows import BATCH_ROWS, ArrowRows, StoredRows
from rlmesh.errors import ConfigError, suggest
from rlmesh.types import Columns, Row


class Part(NamedTuple):
    """The rows of a table that come from one file, or from one object."""

    start: int
    name: str
    folder: Path = Path()  # from which their relative paths count


@dataclass(frozen=True)
class Table:
    """The checked rows of one split. Indexing gives a row whose columns ignore case."""

    name: str
    rows: list[Row] | StoredRows | ArrowRows
    parts: Sequence[Part]
    lines: Sequence[int] = ()  # of each row in its file, or 0 where that has no lines

    def __getitem__(self, index: int) -> Columns:
        return Columns(self.rows[index])

    def folder_of(self, index: int) -> Path:
        """Return the folder from which the row's relative paths count."""
        return self._part_of(index).folder

    def place(self, index: int) -> str:
        """Name the row for a message, by its own file and its number there."""
        part = self._part_of(index)
        return _place(part.name, index - part.start, self.lines[index] if self.lines else None)

    def _part_of(self, index: int) -> Part:
        return self.parts[bisect_right(self.parts, index, key=lambda part: part.start) - 1]

    def column(
        self, name: str, wanted_by: str, other_names: Sequence[str] = ()
    ) -> Iterator[tuple[Row, Any]]:
        """Yield each row with its value in a column, and raise at the first row that lacks it.

        The error names `wanted_by`, and may suggest one of `other_names` in place of `name`.
        """
        spelling = name
        for index, row in enumerate(self.rows):
            if spelling not in row:
                if name not in Columns(row):
                    raise self.missing_column(index, name, wanted_by, other_names)
                spelling = Columns(row).spelling(name)
            yield row, row[spelling]

    def missing_column(
        self, index: int, name: str, wanted_by: str, other_names: Sequence[str] = ()
    ) -> ConfigError:
        """Return the error for a row that lacks a column. The arguments are as for `column`."""
        row = self.rows[index]
        columns = ", ".join(f"{key!r:.40}" for key in row) or "none"
        nearest = suggest(name, [*map(str, row), *other_names])
        hint = f"; {nearest}" if nearest.endswith("?") else "."
        return ConfigError(
            f"{wanted_by} asks for {name!r}, but {self.place(index)} has no such column{hint} "
            f"Its columns are {columns}"
        )


def copy_row(row: Row) -> Columns:
    """Return a deep copy, which a user's function in this process is free to change."""
    return Columns({name: v if isinstance(v, str) else deepcopy(v) for name, v in row.items()})


def open_table(
    data: Data,
    field: str,
    wanted: Sequence[str] = (),
    split: str = "train",
    *,
    prompt: str | None = None,
    encoding: str | None = None,
) -> Table:
    """Read and check all rows of `data`, or raise ConfigError with the cause.

    `field` names the setting in errors. The other arguments are those of `ReadOptions`.
    """
    options = ReadOptions(split, wanted, prompt, encoding)
    with _without_collection():
        if _is_list_of_rows(data):
            table = _of_list(data, field)
        else:
            table = _of_sources(_sources(data, field, split), field, options)
    if not table.rows:
        raise ConfigError(f"{table.name} has no rows")
    pyarrow.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # or glibc keeps the memory that the rows took on their way to the disk
    return table


def _is_list_of_rows(data: Any) -> TypeGuard[Sequence[Mapping[str, Any]]]:
    is_list = isinstance(data, Sequence) and not isinstance(data, str)
    return is_list and all(isinstance(row, Mapping) for row in data)


def _of_list(data: Sequence[Mapping[str, Any]], field: str) -> Table:
    """Keep a list's rows in memory, since their values may be any objects, shared among rows."""
    rows = [dict(row) for row in data]
    for index, row in enumerate(rows):
        _check(row, index, field)
        _unpack_message_arrays(row)
    return Table(field, rows, [Part(0, field)])


def _sources(data: Any, field: str, split: str) -> list[Source]:
    if isinstance(data, str | PathLike):
        sources = locate(data, field, split)
    elif is_list_of_files(data):
        sources = []
        for number, name in enumerate(data):
            try:
                sources += locate(name, f"{field}[{number}]", split)
            except ConfigError as error:
                hint = "A list of texts names files; prompts go in dicts, as in [{'prompt': ...}]"
                raise ConfigError(f"{error}. {hint}" if number == 0 else str(error)) from None
    else:
        sources = [Source(field, data)]
    sources = [
        replace(source, content=libraries.choose_split(source.content, source.name, split))
        for source in sources
    ]
    if not all(isinstance(s.content, Path) or libraries.is_table(s.content) for s in sources):
        raise ConfigError(
            f"{field} must be a file, a folder, a pattern, a list of files, a hub name, a "
            f"datasets.Dataset, a DataFrame or a list of dicts, not {data!r:.60}"
        )
    return sources


def _of_sources(sources: list[Source], field: str, options: ReadOptions) -> Table:
    """Copy the rows to disk: as Arrow if all sources are columnar, and else one by one."""
    name = sources[0].name
    if len(sources) > 1:
        name = f"{name} and {len(sources) - 1} more"
    parts: list[Part] = []
    lines = array("q")

    def all_batches() -> Iterator[pyarrow.RecordBatch]:
        num_rows = 0
        for source in sources:
            parts.append(Part(num_rows, source.name, source.folder))
            for batch in _batches(source):
                num_rows += batch.num_rows
                yield batch

    def all_rows() -> Iterator[Row]:
        for source in sources:
            parts.append(Part(len(lines), source.name, source.folder))
            for row, line in _rows(source, options):
                lines.append(line or 0)
                yield row

    try:
        if all(map(_is_columnar, sources)):
            return Table(name, ArrowRows(all_batches()), parts)
        return Table(name, StoredRows(all_rows()), parts, lines)
    except OSError as error:
        raise ConfigError(
            f"cannot keep the rows of {name} in {tempfile.tempdir or 'a temporary folder'}: "
            f"{error.strerror}; set TMPDIR to a folder with room for them"
        ) from None
    except (OverflowError, UnicodeDecodeError) as error:
        raise ConfigError(f"{parts[-1].name} holds a value that Python cannot: {error}") from None
    except pickle.PicklingError as error:
        place = _place(parts[-1].name, len(lines) - 1 - parts[-1].start, None)
        raise ConfigError(
            f"{place} cannot be kept on disk ({error}); give {field} as a list of dicts"
        ) from None


def _is_columnar(source: Source) -> bool:
    if isinstance(source.content, Path):
        return files.is_columnar(source.content)
    return libraries.is_columnar(source.content)


def _batches(source: Source) -> Iterator[pyarrow.RecordBatch]:
    """Yield a columnar source's batches, checked."""
    if isinstance(source.content, Path):
        batches = files.read_batches(source.content)
    else:
        batches = libraries.read_batches(source.content, source.name)
    index = 0
    for batch in batches:
        for start in range(0, batch.num_rows, BATCH_ROWS):
            piece = batch.slice(start, BATCH_ROWS)
            for row in piece.to_pylist():
                _check(row, index, source.name)
                index += 1
            yield piece


def _rows(source: Source, options: ReadOptions) -> Iterator[tuple[Row, int | None]]:
    """Yield any source's rows, checked, each with its line where it has one."""
    rows: Iterable[tuple[Row, int | None]]
    if _is_columnar(source):
        yield from ((row, None) for batch in _batches(source) for row in batch.to_pylist())
        return
    if isinstance(source.content, Path):
        rows, has_text_cells = files.read_rows(source.content, options)
    else:
        rows = zip(libraries.read_rows(source.content, source.name), repeat(None))
        has_text_cells = libraries.is_data_frame(source.content)  # it may come from read_csv

    prompt = options.prompt if has_text_cells else None
    for index, (row, line) in enumerate(rows):
        if line is None:  # a row that has a line was checked as it was read
            _check(row, index, source.name)
            _unpack_message_arrays(row)
        if prompt is not None and index == 0:
            prompt = Columns(row).spelling(prompt)
        if prompt is not None and saved_messages.looks_like_messages(row.get(prompt)):
            row[prompt] = parse_saved_messages(row[prompt], _place(source.name, index, line))
        yield row, line


def parse_saved_messages(text: str, place: str) -> Any:
    """Read a cell that looks like chat messages, or raise ConfigError."""
    try:
        return saved_messages.parse_messages(text)
    except ValueError as error:
        raise ConfigError(
            f"{place}: a cell looks like chat messages, but cannot be read as them ({error}); "
            "save the data as JSON Lines or Parquet"
        ) from None


def _unpack_message_arrays(row: Row) -> None:
    for name, value in row.items():
        if saved_messages.is_array_of_messages(value):
            row[name] = saved_messages.without_arrays(value)


def _check(row: Row, index: int, name: str) -> None:
    if problem := check_row(row):
        raise ConfigError(f"{_place(name, index, None)} {problem}")


def _place(name: str, index: int, line: int | None) -> str:
    return f"row {index} of {name}" + (f" (line {line})" if line else "")


@contextmanager
def _without_collection() -> Iterator[None]:
    """Pause the garbage collector, which would walk a growing list of rows again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
