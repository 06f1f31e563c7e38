"""The reference model: the frozen starting model, or a teacher."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from rlmesh.models.decoder import Decoder
from rlmesh.trainer.batching import microbatches
from rlmesh.trainer.scoring import by_trajectory, score
from rlmesh.types import Sampling, Trajectory


@dataclass
class Reference:
    """One rank of the reference model."""

    decoder: Decoder
    microbatch_tokens: int

    @torch.no_grad()
    def score(self, trajectories: Sequence[Trajectory], temperature: float) -> list[np.ndarray]:
        """Return the untruncated log-probs of each trajectory's sampled tokens."""
        parts = [trajectories[part] for part in microbatches(trajectories, self.microbatch_tokens)]
        # Nothing is read back until every pass has been launched.
        scores = [score(self.decoder, part, Sampling(temperature)) for part in parts]
        logprobs = []
        for part_scores, part in zip(scores, parts, strict=True):
            logprobs += [item.logprobs for item in by_trajectory(part_scores, part)]
        return logprobs
