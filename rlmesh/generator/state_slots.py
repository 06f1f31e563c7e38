"""Allocate the slots that hold recurrent states, and keep snapshots of them for prefix caching.

A running sequence has one slot, which it updates in place. Multi-step decoding takes that slot past
the sequence's end, so it is never shared. What is shared is a snapshot: the state at the end of a
page, which a prefill leaves in a slot of its own, and which is found by vLLM's hash of that page.
The hash covers all earlier tokens and the version of the weights.

Every prompt leaves a snapshot before its last page. The rest of its group starts from there, and so
do its next turn, and its own resumption after preemption.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rlmesh.kernels.state_metadata import NO_SLOT


class Segment(NamedTuple):
    """Consecutive positions of a sequence, with the slots of the states before and after them."""

    start: int
    end: int
    source: int
    destination: int


@dataclass
class _Snapshot:
    slot: int
    position: int  # the number of tokens that the state has seen
    page_hash: bytes
    num_next_turns: int = 0  # of the sequences whose prompt it ends, that may yet come back
    is_superseded: bool = False  # all of those have come back, and have later snapshots


@dataclass
class _Sequence:
    slot: int
    source: int  # the slot that has its latest state: its own, a snapshot's or NO_SLOT
    prompt_hash: bytes | None  # of the snapshot before its prompt's last page
    planned: list[_Snapshot]  # that have a slot, and that its prefill has yet to reach
    segments: list[Segment] = field(default_factory=list)  # of its latest step


class StateSlots:
    """The owner of the state slots. It holds no tensor, and runs beside the scheduler."""

    def __init__(self, num_slots: int, page_size: int) -> None:
        self._page_size = page_size
        self._free_slots = list(range(num_slots))
        self._sequences: dict[str, _Sequence] = {}
        self._pinned: dict[bytes, _Snapshot] = {}  # that this step reads or writes
        self._evictable: OrderedDict[bytes, _Snapshot] = OrderedDict()  # the next to go is first

    def start_step(self) -> None:
        """Unpin the last step's snapshots, and mark those of running prompts as recently used."""
        sequences = self._sequences.values()
        sources = {sequence.source for sequence in sequences}
        for page_hash, snapshot in list(self._pinned.items()):
            if snapshot.slot not in sources:  # or a chunk has ended exactly at the snapshot
                self._evictable[page_hash] = self._pinned.pop(page_hash)
                self._evictable.move_to_end(page_hash, last=not snapshot.is_superseded)
        for sequence in sequences:
            if sequence.prompt_hash and sequence.prompt_hash in self._evictable:
                self._evictable.move_to_end(sequence.prompt_hash)

    def longest_hit(self, page_hashes: Sequence[bytes], max_length: int) -> int:
        """Return the last position up to `max_length` that has a snapshot, or else 0."""
        for num_pages in range(max_length // self._page_size, 0, -1):
            if self._find(page_hashes[num_pages - 1]):
                return num_pages * self._page_size
        return 0

    def admit(
        self,
        request_id: str,
        page_hashes: Sequence[bytes],
        start: int,
        num_prompt_tokens: int,
        junction: int,
    ) -> bool:
        """Give slots to a sequence that starts at a hit, or return False if there are too few.

        `junction` is the position at which its prompt parts from another one, or 0. It gets a
        snapshot too if a slot is left, as more prompts are likely to begin the same way.
        """
        prompt_end = (num_prompt_tokens - 1) // self._page_size * self._page_size
        start_hash = self._hash_at(page_hashes, start)
        prompt_hash = self._hash_at(page_hashes, prompt_end)
        positions = [prompt_end] if start < prompt_end else []
        num_available = len(self._free_slots) + len(self._evictable)
        if start_hash in self._evictable:
            num_available -= 1
        num_spare = num_available - len(positions) - 1
        if num_spare < 0:
            return False
        if num_spare and start < junction < prompt_end:
            positions.insert(0, junction)

        source = NO_SLOT
        if start_hash is not None:
            source = self._resume_from(start_hash, is_next_turn=start < prompt_end).slot
        planned = [
            _Snapshot(self._take_slot(), position, page_hashes[position // self._page_size - 1])
            for position in positions
        ]
        if planned:
            planned[-1].num_next_turns = 1
        self._sequences[request_id] = _Sequence(self._take_slot(), source, prompt_hash, planned)
        return True

    def schedule(self, request_id: str, start: int, end: int) -> None:
        """Cut the positions that this step computes into segments, at the planned snapshots."""
        sequence = self._sequences[request_id]
        sequence.segments = []
        while sequence.planned and sequence.planned[0].position <= end:
            snapshot = sequence.planned.pop(0)
            if self._find(snapshot.page_hash):  # only the pages before it had been evicted
                self._free_slots.append(snapshot.slot)
                continue
            self._pinned[snapshot.page_hash] = snapshot
            segment = Segment(start, snapshot.position, sequence.source, snapshot.slot)
            sequence.segments.append(segment)
            sequence.source = snapshot.slot
            start = snapshot.position
        if start < end:
            sequence.segments.append(Segment(start, end, sequence.source, sequence.slot))
            sequence.source = sequence.slot

    def segments(self, request_id: str) -> list[Segment]:
        """Return the segments that the request was last scheduled to compute, in order."""
        return self._sequences[request_id].segments

    def free(self, request_id: str) -> None:
        """Take back the slots of a request that has ended or is preempted, if it has any."""
        sequence = self._sequences.pop(request_id, None)
        if sequence is not None:
            self._free_slots.append(sequence.slot)
            self._free_slots += [snapshot.slot for snapshot in sequence.planned]

    def _hash_at(self, page_hashes: Sequence[bytes], position: int) -> bytes | None:
        return page_hashes[position // self._page_size - 1] if position else None

    def _find(self, page_hash: bytes) -> _Snapshot | None:
        return self._pinned.get(page_hash) or self._evictable.get(page_hash)

    def _resume_from(self, page_hash: bytes, is_next_turn: bool) -> _Snapshot:
        """Pin a snapshot, and count the sequence that starts from it."""
        if page_hash in self._evictable:
            self._pinned[page_hash] = self._evictable.pop(page_hash)
        snapshot = self._pinned[page_hash]
        snapshot.is_superseded = is_next_turn and snapshot.num_next_turns == 1
        if not is_next_turn:
            snapshot.num_next_turns += 1
        elif snapshot.num_next_turns:
            snapshot.num_next_turns -= 1
        return snapshot

    def _take_slot(self) -> int:
        if self._free_slots:
            return self._free_slots.pop()
        _, snapshot = self._evictable.popitem(last=False)
        return snapshot.slot
