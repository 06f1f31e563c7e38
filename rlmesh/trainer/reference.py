"""The frozen starting model, which the KL term measures against."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from rlmesh.models.decoder import Decoder
from rlmesh.trainer.packing import microbatches
from rlmesh.trainer.scoring import by_trajectory, score
from rlmesh.types import Sampling, Trajectory


@dataclass
class Reference:
    decoder: Decoder
    microbatch_tokens: int

    @torch.no_grad()
    def score(self, trajectories: Sequence[Trajectory], temperature: float) -> list[np.ndarray]:
        """Untruncated log-probs of each trajectory's sampled tokens."""
        pieces = [
            score(self.decoder, trajectories[part], Sampling(temperature)).logprobs
            for part in microbatches(trajectories, self.microbatch_tokens)
        ]
        return by_trajectory(pieces, trajectories)
