"""The frozen starting model, which the KL term measures against."""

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
    decoder: Decoder
    microbatch_tokens: int

    @torch.no_grad()
    def score(self, trajectories: Sequence[Trajectory], temperature: float) -> list[np.ndarray]:
        """Return the untruncated log-probs of each trajectory's sampled tokens."""
        parts = [trajectories[part] for part in microbatches(trajectories, self.microbatch_tokens)]
        # Nothing is read back until every pass has been launched.
        scores = [score(self.decoder, part, Sampling(temperature)) for part in parts]
        return [one.logprobs for found in map(by_trajectory, scores, parts) for one in found]
