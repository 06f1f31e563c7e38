"""The promise, checked: the trainer's logits and log-probs are the generator's, bit for bit."""

import numpy as np

from rlmesh.errors import RunError
from rlmesh.samples import Origin, Sample
from rlmesh.types import Parity, TokenScores


class ParityCheck:
    """Compares samples, one by one, with the trainer's scores under the same weights.

    Log-probs alone would be blind wherever one token has all the probability, as at a low
    temperature or with top-k 1. So a checksum of each token's logits is compared too.
    """

    def __init__(self, exact: bool) -> None:
        """With `exact`, any difference in a sample of the generator's raises RunError."""
        self._exact = exact
        self._gaps: list[float] = []
        self._mismatched_tokens = 0
        self._checked_tokens = 0

    def add(self, sample: Sample, scores: TokenScores) -> None:
        positions = np.flatnonzero(sample.mask)
        sampled = sample.logprobs[positions]
        differs = sampled != scores.logprobs
        origin = sample.origin
        if origin is not None and len(origin.logit_checksums) == len(sample.tokens):
            differs |= origin.logit_checksums[positions] != scores.logit_checksums
            if self._exact and differs.any():
                index = differs.argmax()
                raise _disagreement(sample, origin, positions[index], scores.logprobs[index])
        self._gaps.append(np.abs(sampled - scores.logprobs).max())
        self._mismatched_tokens += int(differs.sum())
        self._checked_tokens += len(positions)

    def result(self) -> Parity | None:
        if not self._gaps:
            return None
        return Parity(
            logprob_gap=float(np.max(self._gaps)),
            mismatched_tokens=self._mismatched_tokens,
            checked_tokens=self._checked_tokens,
        )


def _disagreement(sample: Sample, origin: Origin, position: int, trainers: float) -> RunError:
    generators = float(sample.logprobs[position])
    if generators == trainers:
        what = f"their logits differ, although both give it the log-prob {generators!r}"
    else:
        what = f"the generator's log-prob is {generators!r}, the trainer's {float(trainers)!r}"
    place = ", ".join(filter(None, [origin.label, f"position {position}"]))
    return RunError(
        f"trainer and generator disagree on weights version {sample.version}, first at {place} "
        f"(token {sample.tokens[position]}): {what}. To go on regardless, set exact=False"
    )
