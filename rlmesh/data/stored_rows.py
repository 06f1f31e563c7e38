"""Rows on disk, so that the driver's memory does not grow with the data."""

import io
import mmap
import os
import pickle
import tempfile
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import groupby, islice

import pyarrow
from pyarrow import ipc

from rlmesh.types import Row

BATCH_ROWS = 500


class StoredRows:
    """A read-only sequence of rows, pickled into a temporary file. Threads may read it at once.

    The file has no name, so only this process reads it, and nothing is left behind. Being a copy,
    it also keeps a later change to the data's own file out of the run.
    """

    def __init__(self, rows: Iterable[Row]) -> None:
        with tempfile.TemporaryFile() as file:
            self._file = io.FileIO(os.dup(file.fileno()))
            self._starts = array("q", [0])
            weakref.finalize(self, self._file.close).atexit = False
            end = 0
            for row in rows:
                try:
                    pickled = pickle.dumps(row)
                except (AttributeError, TypeError) as error:  # a local function, an open file
                    raise pickle.PicklingError(str(error)) from None
                end += file.write(pickled)
                self._starts.append(end)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> Row:
        index = range(len(self))[index]
        return self._read(self._starts[index], self._starts[index + 1])

    def __iter__(self) -> Iterator[Row]:
        return map(self._read, self._starts, islice(self._starts, 1, None))

    def _read(self, start: int, end: int) -> Row:
        return pickle.loads(os.pread(self._file.fileno(), end - start, start))


class ArrowRows:
    """A read-only sequence of rows, memory-mapped from a temporary Arrow file without a name.

    The batches need not share a schema. Threads may read it at once.
    """

    def __init__(self, batches: Iterable[pyarrow.RecordBatch]) -> None:
        with tempfile.TemporaryFile() as file:
            stream_starts = []
            for schema, alike in groupby(batches, key=lambda batch: batch.schema):
                stream_starts.append(file.tell())
                with ipc.new_stream(file, schema) as stream:
                    for batch in alike:
                        stream.write_batch(batch)
            file.write(b"\0")  # an empty file cannot be mapped
            file.flush()
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

        content = pyarrow.py_buffer(self._map)
        self._batches: list[pyarrow.RecordBatch] = []
        self._starts = [0]
        for start in stream_starts:
            for batch in ipc.open_stream(content[start:]):
                self._batches.append(batch)
                self._starts.append(self._starts[-1] + batch.num_rows)
                self._release_pages()

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Row:
        index = range(len(self))[index]
        number = bisect_right(self._starts, index) - 1
        return self._rows(self._batches[number].slice(index - self._starts[number], 1))[0]

    def __iter__(self) -> Iterator[Row]:
        for batch in self._batches:
            yield from self._rows(batch)

    def _rows(self, batch: pyarrow.RecordBatch) -> list[Row]:
        rows = batch.to_pylist()
        self._release_pages()
        return rows

    def _release_pages(self) -> None:
        """Leave what was read to the kernel's cache, or it would count as this process's memory."""
        self._map.madvise(mmap.MADV_DONTNEED)
