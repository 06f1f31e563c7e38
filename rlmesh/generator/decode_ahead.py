"""Keep the device decoding the next tokens of a step's sequences while the scheduler runs.

No later schedule can make those tokens wrong, because each depends on its own sequence alone.
"""

import time
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from rlmesh.generator.decode_inputs import DecodeInputs
from rlmesh.generator.decoding import DecodeLoop
from rlmesh.generator.draft_corpus import Corpus
from rlmesh.generator.draft_loop import DraftLoop, corpus_room
from rlmesh.generator.launch_planner import Launch, LaunchPlanner
from rlmesh.generator.request_state import RequestState, draft_texts
from rlmesh.generator.runner import ModelRunner
from rlmesh.generator.types import SamplerOutput


class _InFlight(NamedTuple):
    states: list[RequestState]
    launch: Launch
    loop: DecodeLoop
    launched_s: float


class _Collected(NamedTuple):
    states: list[RequestState]
    output: SamplerOutput  # [B, n]
    counts: np.ndarray  # [B]: how many of each row are valid


class DecodeAhead:
    """Collects one launch of the decode loop and starts the next, with little in between."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._limits = runner.limits
        self._planner = LaunchPlanner(runner.limits)
        self._in_flight: _InFlight | None = None

    def finish(self) -> None:
        """Wait for the launch in flight, if there is one, and make its tokens pending."""
        self._make_pending(self._collect())

    def continue_with(self, states: list[RequestState]) -> None:
        """Do as `finish`, and launch for those of `states` that go on after their new tokens."""
        states = [s for s in states if s.pending is not None or s.decoding_row is not None]
        if not states:
            return self.finish()
        # Whatever takes time for each sequence is done before the wait, or after the launch.
        limits = self._limits
        inputs = DecodeInputs.of(states, limits)
        tokens = np.full((len(states), limits.max_new_tokens), -1)
        counts = np.zeros(len(states), int)
        rows_in_flight = {}
        rows_by_end_tokens = defaultdict(list)
        for row, state in enumerate(states):
            rows_by_end_tokens[tuple(state.request.end_tokens)].append(row)
            if state.pending is None:
                rows_in_flight[row] = state.decoding_row
            else:
                counts[row] = len(state.pending.tokens)
                tokens[row, : counts[row]] = state.pending.tokens
        rows, old_rows = np.array([*rows_in_flight.items()], int).reshape(-1, 2).T

        if collected := self._collect():
            counts[rows] = collected.counts[old_rows]
            tokens[rows] = collected.output.tokens[old_rows, : limits.max_new_tokens]
        goes_on = counts < inputs.num_left
        is_new = np.arange(limits.max_new_tokens) < counts[:, None]
        for end_tokens, own in rows_by_end_tokens.items():
            goes_on[own] &= ~(np.isin(tokens[own], end_tokens) & is_new[own]).any(1)
        kept = np.flatnonzero(goes_on)
        if not len(kept):
            return self._make_pending(collected)
        inputs = inputs.advanced(kept, tokens, counts, limits.max_new_tokens)
        self._launch([states[row] for row in kept.tolist()], inputs, collected)

    def _launch(
        self, states: list[RequestState], inputs: DecodeInputs, collected: _Collected | None
    ) -> None:
        launch = self._planner.plan(len(states))
        if launch.has_drafts:  # they come from the texts with the new tokens
            self._make_pending(collected)
            corpus = Corpus.of(draft_texts(states), corpus_room(self._limits))
            loop = self._runner.decode(inputs, launch.num_passes, corpus)
            launched_s = time.perf_counter()
        else:
            loop = self._runner.decode(inputs, launch.num_passes, None)
            launched_s = time.perf_counter()
            self._make_pending(collected)
            self._planner.guess(draft_texts(states))
        for row, state in enumerate(states):
            state.decoding_row = row
        self._in_flight = _InFlight(states, launch, loop, launched_s)

    def _collect(self) -> _Collected | None:
        if self._in_flight is None:
            return None
        states, launch, loop, launched_s = self._in_flight
        self._in_flight = None
        host_seconds = time.perf_counter() - launched_s
        output, counts = loop.collect()
        self._planner.learn(launch, loop.pass_seconds(), host_seconds, output.tokens, counts)
        if isinstance(loop, DraftLoop):
            for state, log in zip(states, loop.collect_drafts(), strict=False):
                if state.decoding_row is not None:
                    log[:, 0] += state.num_sampled
                    state.draft_log.append(log)
        return _Collected(states, output, counts)

    def _make_pending(self, collected: _Collected | None) -> None:
        """Hand each request its tokens, unless it has been preempted and resumed since."""
        if collected is None:
            return
        rows = zip(collected.states, collected.counts.tolist(), *collected.output, strict=False)
        for state, count, tokens, logprobs, checksums in rows:
            if state.decoding_row is not None:
                state.decoding_row = None
                state.set_pending(
                    SamplerOutput(tokens[:count], logprobs[:count], checksums[:count])
                )
