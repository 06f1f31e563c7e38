"""Rows on disk, so that the driver's memory does not grow with the data."""

import io
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator
from itertools import islice

from rlmesh.contracts import Row


class StoredRows:
    """The file has no name, so only this process reads these pickles, and nothing is left behind.

    Being a copy, it also keeps a later change to the data's own file out of the run.
    """

    def __init__(self, rows: Iterable[Row]) -> None:
        with tempfile.TemporaryFile() as file:
            self._file, self._starts = io.FileIO(os.dup(file.fileno())), array("q", [0])
            weakref.finalize(self, self._file.close).atexit = False
            for row in rows:
                self._starts.append(self._starts[-1] + file.write(pickle.dumps(row)))

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> Row:
        """Threads may read at once."""
        index = range(len(self))[index]
        return self._read(self._starts[index], self._starts[index + 1])

    def __iter__(self) -> Iterator[Row]:
        return map(self._read, self._starts, islice(self._starts, 1, None))

    def _read(self, start: int, end: int) -> Row:
        return pickle.loads(os.pread(self._file.fileno(), end - start, start))
