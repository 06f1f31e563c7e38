"""The promise, checked: the trainer's logits and log-probs are the generator's, bit for bit."""

import logging

import numpy as np

from rlmesh.errors import RunError
from rlmesh.samples import Origin, Sample
from rlmesh.types import Parity, TokenScores

logger = logging.getLogger(__name__)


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
        """Compare the sample's trained tokens with the trainer's scores of them.

        A user may have added or edited some. Those have no checksum, and a difference in their
        log-probs is counted, but is no fault of the generator's.
        """
        positions = np.flatnonzero(sample.mask)
        sampled = sample.logprobs[positions]
        differs = sampled != scores.logprobs
        origin = sample.origin
        if origin is not None:
            drawn = origin.drawn_positions(sample.tokens)
            is_drawn = (drawn.start <= positions) & (positions < drawn.stop)
            checksums = origin.logit_checksums[positions[is_drawn]]
            differs[is_drawn] |= checksums != scores.logit_checksums[is_drawn]
            if self._exact and differs[is_drawn].any():
                index = (differs & is_drawn).argmax()
                raise _disagreement(sample, origin, positions[index], scores.logprobs[index])
        self._gaps.append(np.abs(sampled - scores.logprobs).max())
        self._mismatched_tokens += int(differs.sum())
        self._checked_tokens += len(positions)

    def result(self) -> Parity | None:
        """Return what was found, or None if nothing was compared."""
        if not self._gaps:
            return None
        if self._exact and self._mismatched_tokens:
            logger.warning(
                f"{self._mismatched_tokens} log-probs that you gave in samples are not the "
                "trainer's, so their importance ratios are not 1. If they only mark the tokens to "
                "train, give those samples version=None"
            )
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
    remedy = "To go on regardless, set exact=False"
    if not origin.label:  # it is no episode's, and so has been in a user's hands
        remedy += ". If you edited the sample, or another session drew it, give it version=None"
    return RunError(
        f"trainer and generator disagree on weights version {sample.version}, first at {place} "
        f"(token {sample.tokens[position]}): {what}. {remedy}"
    )
