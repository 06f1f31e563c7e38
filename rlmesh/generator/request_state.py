"""What the generator keeps of a request in flight, beside vLLM's own record of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rlmesh.generator.draft_corpus import DraftText
from rlmesh.generator.types import Chunk, SamplerOutput
from rlmesh.kernels.state_metadata import NO_SLOT
from rlmesh.models.vision.inputs import ImagePositions
from rlmesh.types import Finish, Request, RequestOutput


@dataclass
class RequestState:
    """A request's tokens, noise and pages. Its log-probs stay here, and never enter vLLM."""

    request: Request
    uniforms: np.ndarray  # [max_tokens, 2]
    tokens: list[int]  # prompt included; multi-step decoding may run past the request's end
    images: ImagePositions | None
    draft_text: DraftText | None  # None if drafts are off
    logprobs: list[np.ndarray] = field(default_factory=list)  # an array for each engine step
    logit_checksums: list[np.ndarray] = field(default_factory=list)
    page_tables: list[list[int]] = field(default_factory=list)  # one for each pool of pages
    state_slot: int = NO_SLOT  # that has the recurrent state after the tokens computed so far
    pending: SamplerOutput | None = None  # sampled, but not yet handed to the scheduler
    decoding_row: int | None = None  # in the launch that is sampling the tokens after `pending`
    # Arrays [passes, 3]: the tokens sampled before each pass, its drafts, and those accepted.
    draft_log: list[np.ndarray] = field(default_factory=list)

    @property
    def num_sampled(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def unused_uniforms(self) -> np.ndarray:
        return self.uniforms[self.num_sampled :]

    @property
    def rope_offset(self) -> int:
        """The next token's M-RoPE position, minus its position in the sequence."""
        if self.images is None:
            return 0
        position = len(self.tokens)
        return self.images.for_span(position, position + 1).mrope_positions[0, 0] - position

    def chunk(self, start: int, num_tokens: int) -> Chunk:
        """Return a run of tokens. If it ends the sequence, it asks for a sample."""
        end = start + num_tokens
        uniforms = self.unused_uniforms[: 1 if end == len(self.tokens) else 0]
        images = self.images.for_span(start, end) if self.images else None
        return Chunk(
            self.tokens[start:end],
            start,
            self.page_tables,
            self.request.sampling,
            uniforms,
            images,
            state_source=self.state_slot,
            state_destination=self.state_slot,
        )

    def with_drafts(self, chunk: Chunk, drafts: Sequence[int]) -> Chunk:
        """Append drafts to the chunk that ends the sequence, and ask for a sample after each."""
        end = len(self.tokens) + len(drafts)
        return chunk._replace(
            tokens=[*chunk.tokens, *drafts],
            uniforms=self.unused_uniforms[: len(drafts) + 1],
            images=self.images.for_span(chunk.start, end) if self.images else None,
        )

    def accept(self, output: SamplerOutput, drafts: Sequence[int]) -> None:
        """Make the samples pending, up to and including the first that differs from its draft."""
        if drafts:
            num_accepted = int((output.tokens[:-1] == drafts).cumprod().sum())
            self.draft_log.append(np.array([[self.num_sampled, len(drafts), num_accepted]]))
            output = output.select(np.s_[: num_accepted + 1])
        self.set_pending(output)

    def set_pending(self, output: SamplerOutput) -> None:
        """Hold sampled tokens for the scheduler. Drafts may come from them at once."""
        self.pending = output
        if self.draft_text is not None:
            self.draft_text.extend(output.tokens)

    def discard_pending(self) -> None:
        """Forget the tokens that are pending or being sampled. They will be sampled again."""
        if self.pending is not None and self.draft_text is not None:
            self.draft_text.shorten(len(self.pending.tokens))
        self.pending = None
        self.decoding_row = None

    def commit_pending(self) -> list[int]:
        """Append the pending tokens, if there are any, to the sequence, and return them."""
        if self.pending is None:
            return []
        new_tokens = self.pending.tokens.tolist()
        self.tokens += new_tokens
        self.logprobs.append(self.pending.logprobs)
        self.logit_checksums.append(self.pending.logit_checksums)
        self.pending = None
        return new_tokens

    def output(self, length: int, finish: Finish, version: int) -> RequestOutput:
        """Return the sampled tokens that are among the sequence's first `length`."""
        tokens = np.array(self.tokens[len(self.request.prompt) : length], np.int32)
        logprobs = np.concatenate(self.logprobs)[: len(tokens)]
        checksums = np.concatenate(self.logit_checksums)[: len(tokens)].astype(np.uint16)
        drafts = self._count_drafts(len(tokens))
        return RequestOutput(tokens, logprobs, checksums, finish, version, *drafts)

    def _count_drafts(self, num_tokens: int) -> tuple[int, int]:
        """Return the drafts, and those accepted, of the passes that gave the first `num_tokens`."""
        if not self.draft_log:
            return 0, 0
        log = np.concatenate(self.draft_log)
        first_tokens, num_drafted, num_accepted = log[log[:, 0] < num_tokens].T
        num_kept = np.minimum(num_accepted, num_tokens - first_tokens)
        return int(num_drafted.sum()), int(num_kept.sum())


def draft_texts(states: Sequence[RequestState]) -> list[DraftText]:
    """Return the requests' texts to draft from, or none if drafts are off."""
    return [state.draft_text for state in states if state.draft_text is not None]
