"""The order in which a task's rows are drawn, epoch after epoch."""

from typing import NamedTuple

import numpy as np

_SEARCH_WINDOW = 4096  # rows that are looked at together, in search of one that is not retired


class _Epoch(NamedTuple):
    key: tuple[int, ...]  # all that the order depends on
    rows: np.ndarray


class RowOrder:
    """Maps a task's position, the number of rows that it has drawn, to its next row."""

    def __init__(self, num_rows: int, task_index: int, shuffle: bool) -> None:
        self.num_rows = num_rows
        self.task_index = task_index
        self.shuffle = shuffle
        self.start = 0  # the position at which these rows took the place of others
        self._epoch: _Epoch | None = None

    def row(self, seed: int, position: int) -> int:
        """Return the row at `position`."""
        return int(self._rest_of_epoch(seed, position)[0])

    def next_position(self, seed: int, position: int, is_active: np.ndarray) -> int:
        """Return the first position from `position` on whose row is active. Some row must be."""
        while True:
            window = is_active[self._rest_of_epoch(seed, position)[:_SEARCH_WINDOW]]
            if window.any():
                return position + int(window.argmax())
            position += len(window)

    def _rest_of_epoch(self, seed: int, position: int) -> np.ndarray:
        """Return the rows from `position` to its epoch's end. Each epoch has its own shuffle."""
        number, index = divmod(position - self.start, self.num_rows)
        key = (seed, self.start, number if self.shuffle else 0)
        epoch = self._epoch  # read once, as a cancelled draw may still run on another thread
        if epoch is None or epoch.key != key:
            rows = self._shuffled(seed, number) if self.shuffle else np.arange(self.num_rows)
            epoch = _Epoch(key, rows)
            self._epoch = epoch
        return epoch.rows[index:]

    def _shuffled(self, seed: int, epoch: int) -> np.ndarray:
        spawn_key: tuple[int, ...] = (epoch, self.task_index) if self.task_index else (epoch,)
        if self.start:
            spawn_key = (epoch, self.task_index, self.start, 0)  # replacements have keys of three
        rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=spawn_key))
        return rng.permutation(self.num_rows)
