"""Multi-step decoding with drafts, which are found, verified and accepted on the device.

Every pass has the same shape, so one CUDA graph holds it, and the host does nothing between two.
"""

import numpy as np
import torch
from torch import Tensor

from rlmesh.generator.decode_inputs import DecodeInputs
from rlmesh.generator.decoding import DecodeLoop
from rlmesh.generator.draft_corpus import Corpus
from rlmesh.generator.types import Limits, SamplerOutput
from rlmesh.kernels.suffix_match import GAP
from rlmesh.models.decoder import Decoder


def corpus_room(limits: Limits) -> int:
    """Return how many places of the corpus a sequence may write to, from one launch."""
    return limits.max_new_tokens + limits.draft_tokens + 1


def allocate_corpus(limits: Limits, device: torch.device) -> Tensor:
    """Allocate the buffer for the corpus, which the loops of all batch sizes can share."""
    size = Corpus.max_tokens(limits.max_sequences, corpus_room(limits))
    return torch.full((size,), GAP, dtype=torch.int32, device=device)


class DraftLoop(DecodeLoop):
    """A decode loop whose sequences each have a row for their last token and for every draft.

    The sequences advance at their own pace. One that has all its tokens, or is padding, stands
    still. Rows without a draft are computed all the same, and their results dropped.
    """

    def __init__(
        self,
        decoder: Decoder,
        caches: list[tuple[Tensor, ...]],
        limits: Limits,
        batch_size: int,
        truncates: bool,
        corpus: Tensor,
    ) -> None:
        super().__init__(
            decoder, caches, limits, batch_size, truncates, draft_tokens=limits.draft_tokens
        )
        self.corpus = corpus
        self.ranges = corpus.new_zeros(batch_size, 3)  # padding writes gaps over the first gaps
        self.num_wanted = self.tokens.new_zeros(batch_size)
        self.num_sampled = self.tokens.new_zeros(batch_size)
        self.offsets = torch.arange(self.width, device=corpus.device)
        self.draft_log = self.tokens.new_zeros(limits.draft_passes, batch_size, 3)

    def set_corpus(self, corpus: Corpus) -> None:
        """Copy in the texts for the next `launch`, laid out with `corpus_room`."""
        self.corpus[: len(corpus.tokens)].copy_(torch.from_numpy(corpus.tokens))
        padding = ((0, self.batch_size - len(corpus.ranges)), (0, 0))
        self.ranges.copy_(torch.from_numpy(np.pad(corpus.ranges, padding)))

    def launch(self, inputs: DecodeInputs, num_passes: int) -> None:
        """Queue the passes. A sequence gets at least a token from each, as far as it has noise."""
        num_wanted = np.minimum(inputs.num_left, inputs.uniforms.shape[1])
        self.num_wanted.copy_(torch.tensor(np.pad(num_wanted, (0, self.batch_size - len(inputs)))))
        self.num_sampled.zero_()
        self.draft_log.zero_()
        super().launch(inputs, num_passes)

    def collect(self) -> tuple[SamplerOutput, np.ndarray]:
        output, counts = super().collect()
        return output, self.num_sampled[: len(counts)].cpu().numpy().copy()

    def collect_drafts(self) -> np.ndarray:
        """Return a log [batch_size, passes, 3] of the launch that has been collected.

        For each pass, it has the index of its first token, its drafts, and those accepted.
        """
        return self.draft_log.cpu().numpy().transpose(1, 0, 2).copy()

    def _decode_step(self) -> None:
        """Draft, sample at every row, and keep the samples up to the first that was not drafted."""
        shape = (self.batch_size, self.width)
        offsets = self.offsets
        num_left = self.num_wanted - self.num_sampled
        drafts, _ = self.decoder.kernels.find_drafts(self.corpus, self.ranges, self.width - 1)
        drafts = drafts.masked_fill(offsets[1:] >= num_left[:, None], GAP)
        inputs = self.tokens.view(shape)
        inputs[:, 1:] = drafts.clamp(min=0)

        indices = self.num_sampled + offsets[:, None]  # [width, batch_size], into the outputs
        uniforms = self.uniforms.gather(0, indices[:, :, None].expand(-1, -1, 2))
        results = self._sample(uniforms.transpose(0, 1).flatten(0, 1))
        buffers = (self.sampled_tokens, self.logprobs, self.logit_checksums)
        for buffer, values in zip(buffers, results, strict=True):
            buffer.scatter_(0, indices, values.view(shape).T)  # the next pass overwrites the rest

        tokens = results[0].view(shape)
        num_accepted = (tokens[:, :-1] == drafts).cumprod(1).sum(1)
        num_new = torch.minimum(num_accepted + 1, num_left)
        entry = torch.stack([self.num_sampled, (drafts != GAP).sum(1), num_accepted], 1)
        self.draft_log.index_copy_(0, self.step, entry[None])

        ends = self.ranges[:, 2]
        kept = tokens.masked_fill(offsets >= num_new[:, None], GAP).int()
        self.corpus.scatter_(0, (ends[:, None] + offsets).flatten(), kept.flatten())
        last_tokens = tokens.gather(1, num_accepted[:, None])[:, 0]
        inputs[:, 0] = torch.where(num_new > 0, last_tokens, inputs[:, 0])
        ends += num_new
        self.positions.view(shape).add_(num_new[:, None])
        self.num_sampled += num_new
        self.step += 1
