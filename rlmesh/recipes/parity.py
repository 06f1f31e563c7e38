"""The promise, checked at every step: the trainer's log-probs are the generator's."""

from collections.abc import Sequence

import numpy as np

from rlmesh.errors import RunError
from rlmesh.types import Episode, Trajectory


def logprob_gap(
    episodes: Sequence[Episode],
    trajectories: Sequence[Trajectory],
    trainer_logprobs: Sequence[np.ndarray],
    exact: bool,
) -> float:
    """The largest absolute difference. Where `exact`, any at all raises, naming the first."""
    gaps = []
    for episode, trajectory, ours in zip(episodes, trajectories, trainer_logprobs, strict=True):
        theirs = trajectory.generator_logprobs
        if exact and not np.array_equal(ours, theirs):
            index = np.flatnonzero(ours != theirs)[0]
            position = trajectory.sampled[index]
            raise RunError(
                f"trainer and generator disagree on weights version {episode.version}, first at "
                f"row {episode.row}, group {episode.group}, episode {episode.episode}, position "
                f"{position} (token {trajectory.tokens[position]}): the generator's log-prob is "
                f"{float(theirs[index])!r}, the trainer's {float(ours[index])!r}. "
                "To go on regardless, set exact=False"
            )
        gaps.append(np.abs(ours - theirs).max())
    return float(np.max(gaps))
