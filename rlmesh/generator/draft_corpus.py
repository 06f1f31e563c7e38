"""The texts that drafts are taken from: a sample's prompt, itself, and that prompt's other samples.

A group's texts are bounded in number and length, so a search costs no more in a larger batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from rlmesh.kernels.suffix_match import GAP, MAX_MATCH

_GROUP_SAMPLES = 16  # further samples of a prompt begin a new group
_PROMPT_TOKENS = 2048  # only so many of the last ones are searched
_SAMPLE_TOKENS = 512


@dataclass(eq=False)
class _Group:
    prompt: np.ndarray
    samples: list[np.ndarray] = field(default_factory=list)  # those that have finished too


class DraftText(NamedTuple):
    """One sample's place in its group."""

    group: _Group
    number: int

    def extend(self, tokens: np.ndarray) -> None:
        """Append sampled tokens."""
        samples = self.group.samples
        text = np.concatenate([samples[self.number], tokens], dtype=np.int32)
        samples[self.number] = text[-_SAMPLE_TOKENS:]

    def shorten(self, num_tokens: int) -> None:
        """Take back the last tokens."""
        samples = self.group.samples
        samples[self.number] = samples[self.number][:-num_tokens]


class DraftGroups:
    """Groups samples by their prompts. A group lasts until its last `DraftText` is dropped."""

    def __init__(self) -> None:
        self._by_prompt = WeakValueDictionary[bytes, _Group]()

    def add(self, prompt: Sequence[int] | np.ndarray) -> DraftText:
        """Begin the text of a new sample of this prompt."""
        tail = np.array(prompt[-_PROMPT_TOKENS:], np.int32)
        key = tail.tobytes()
        group = self._by_prompt.get(key)
        if group is None or len(group.samples) == _GROUP_SAMPLES:
            group = _Group(tail)
            self._by_prompt[key] = group
        group.samples.append(group.prompt[-MAX_MATCH:])
        return DraftText(group, len(group.samples) - 1)


class Corpus(NamedTuple):
    """The arguments of `find_drafts`, on the host."""

    tokens: np.ndarray  # int32
    ranges: np.ndarray  # [sequences, 3], int32

    @staticmethod
    def of(texts: Sequence[DraftText], room: int = 1) -> "Corpus":
        """Lay out the groups of these texts, with `room` gaps at the start and after each text."""
        rows_by_group: dict[_Group, dict[int, int]] = {}  # by each text's number
        for row, text in enumerate(texts):
            rows_by_group.setdefault(text.group, {})[text.number] = row
        gaps = np.full(room, GAP, np.int32)
        gap = gaps[:1]
        parts = [gaps]
        size = room
        ranges = np.empty((len(texts), 3), np.int32)
        for group, rows in rows_by_group.items():
            start = size
            parts += [group.prompt, gap]
            size += len(group.prompt) + 1
            for number, sample in enumerate(group.samples):
                size += len(sample)
                if number in rows:
                    ranges[rows[number], 2] = size
                parts += [sample, gaps if number in rows else gap]
                size += len(parts[-1])
            ranges[list(rows.values()), :2] = (start, size)
        return Corpus(np.concatenate(parts), ranges)

    @staticmethod
    def max_tokens(num_sequences: int, room: int) -> int:
        """Return the size of the largest corpus for so many sequences."""
        group_tokens = _PROMPT_TOKENS + 1 + _GROUP_SAMPLES * (_SAMPLE_TOKENS + 1)
        return room + num_sequences * (group_tokens + room)
