"""Choose the step with the best held-out score."""

import math
from collections.abc import Collection, Sequence

from rlmesh.types import Metrics

# The first of these that any of the steps has decides. Its sign makes the best value the lowest.
_SIGNS = {"eval_reward": -1, "eval_loss": 1, "eval_kl": 1}


def best_step(metrics: Sequence[Metrics], steps: Collection[int]) -> int | None:
    """Return the one of `steps` with the highest held-out reward, or else the lowest loss or KL.

    Step 0 always competes, as it needs no checkpoint. A tie goes to the earlier step, and None
    means that none of them has a score.
    """
    lines = [line for line in metrics if line["step"] == 0 or line["step"] in steps]
    for name, sign in _SIGNS.items():
        values = ((line.get(name), line["step"]) for line in lines)
        scores = [(sign * v, step) for v, step in values if v is not None and math.isfinite(v)]
        if scores:
            return int(min(scores)[1] or 0)
    return None
