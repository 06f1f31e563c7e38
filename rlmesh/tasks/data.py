"""A task's rows, from wherever they are, as one table of dicts."""

import ctypes
import gc
import re
import tempfile
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from itertools import repeat
from os import PathLike
from pathlib import Path
from typing import Any

from rlmesh.config.task import Data
from rlmesh.contracts import Columns, Row
from rlmesh.errors import ConfigError, suggest
from rlmesh.tasks import files
from rlmesh.tasks.limits import check_row
from rlmesh.tasks.stored_rows import StoredRows

_HUB_NAME = re.compile(r"(?P<name>[\w-][\w.-]*/[\w.-]+)(:(?P<subset>[^@]+))?(@(?P<split>.+))?")


@dataclass(frozen=True)
class Table:
    name: str
    rows: list[Row] | StoredRows
    lines: Sequence[int] = ()  # of each row, in its file
    folder: Path = Path()  # from which its relative paths count

    def __getitem__(self, index: int) -> Columns:
        return Columns(self.rows[index])

    def place(self, index: int) -> str:
        line = f" (line {self.lines[index]})" if self.lines else ""
        return f"row {index} of {self.name}{line}"

    def column(
        self, name: str, wanted_by: str, other_names: Sequence[str] = ()
    ) -> Iterator[tuple[Row, Any]]:
        """Each row with its value, and an error at the first row that has none."""
        spelling = name
        for index, row in enumerate(self.rows):
            if spelling not in row:
                if name not in Columns(row):
                    columns = ", ".join(f"{key!r:.40}" for key in row) or "none"
                    nearest = suggest(name, [*map(str, row), *other_names])
                    raise ConfigError(
                        f"{wanted_by} asks for {name!r}, but {self.place(index)} has no such column"
                        + (f"; {nearest} Its" if nearest.endswith("?") else ". Its")
                        + f" columns are {columns}"
                    )
                spelling = Columns(row).spelling(name)
            yield row, row[spelling]


def copy_row(row: Row) -> Columns:
    """For a user's function in this process, which may change it."""
    return Columns({name: v if isinstance(v, str) else deepcopy(v) for name, v in row.items()})


def open_table(data: Data, field: str, wanted: Sequence[str] = (), split: str = "train") -> Table:
    """`field` is the task's that holds `data`. The `wanted` columns help to find a header."""
    with _without_collection():
        if isinstance(data, str | PathLike):
            table = _open_named(data, field, wanted, split)
        elif hasattr(data, "to_list") and hasattr(data, "column_names"):  # a datasets.Dataset
            table = _stored(field, zip(data.to_list(), repeat(None)))
        else:
            table = _of_list(data, field)
    if not table.rows:
        raise ConfigError(f"{table.name} has no rows")
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # or glibc keeps the memory that the rows took on their way to the disk
    return table


def _open_named(name: str | PathLike[str], field: str, wanted: Sequence[str], split: str) -> Table:
    path = Path(name).expanduser()
    on_hub = isinstance(name, str) and _HUB_NAME.fullmatch(name)
    if on_hub and path.suffix.lower() not in files.SUFFIXES and not Path(path.parts[0]).exists():
        return _stored(str(name), zip(_from_hub(field, split, **on_hub.groupdict()), repeat(None)))
    if path.is_dir():
        found = [f for f in path.glob(f"{split}.*") if f.suffix.lower() in files.SUFFIXES]
        if len(found) != 1:
            raise ConfigError(f"{field}: the folder {path} must have one data file named {split}.*")
        path = found[0]
    try:
        rows = files.read(path, wanted)
    except OSError as error:
        raise ConfigError(f"{field}: cannot read {path}: {error.strerror or error}") from None
    return _stored(str(path), rows, path.parent.absolute())


def _stored(name: str, rows: Iterable[tuple[Row, int | None]], folder: Path = Path()) -> Table:
    """A row that comes with its line was checked as it was read."""
    lines = array("q")

    def checked() -> Iterator[Row]:
        for index, (row, line) in enumerate(rows):
            if line is None:
                _check(row, index, name)
            else:
                lines.append(line)
            yield row

    try:
        return Table(name, StoredRows(checked()), lines, folder)
    except OSError as error:
        raise ConfigError(
            f"cannot keep the rows of {name} in {tempfile.tempdir or 'a temporary folder'}: "
            f"{error.strerror}; set TMPDIR to a folder with room for them"
        ) from None


def _from_hub(field: str, default_split: str, name: str, subset: Any, split: Any) -> list[Row]:
    try:
        import datasets
    except ImportError:
        raise ConfigError(
            f"{field}={name!r} is no file, and a data set from the hub needs: pip install datasets"
        ) from None
    try:
        return datasets.load_dataset(name, subset, split=split or default_split).to_list()
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise ConfigError(f"{field}={name!r} is no file, and the hub says: {cause}") from None


def _of_list(data: Any, field: str) -> Table:
    """Its values stay where they are: they may be any objects, and shared among rows."""
    if isinstance(data, Sequence) and all(isinstance(row, Mapping) for row in data):
        rows = [dict(row) for row in data]
        for index, row in enumerate(rows):
            _check(row, index, field)
        return Table(field, rows)
    hint = {
        "DatasetDict": "; choose a split, as in data['train']",
        "DataFrame": "; pass data.to_dict('records')",
    }.get(type(data).__name__, "")
    raise ConfigError(
        f"{field} must be a file, a hub name, a datasets.Dataset or a list of dicts{hint}"
    )


def _check(row: Row, index: int, name: str) -> None:
    if problem := check_row(row):
        raise ConfigError(f"row {index} of {name} {problem}")


@contextmanager
def _without_collection() -> Iterator[None]:
    """Python's collector would walk the growing list again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
