"""Say in words when a run cannot learn."""

from collections import Counter
from collections.abc import Sequence

from rlmesh.config.schema import RolloutConfig
from rlmesh.contracts import Episode
from rlmesh.report.metrics import mean

_PATIENCE = 3


class Adviser:
    """It speaks at step 1, and later once a trouble has lasted for some steps."""

    def __init__(self, config: RolloutConfig) -> None:
        self.config, self.streaks = config, Counter[str]()

    def review(self, step: int, episodes: Sequence[Episode]) -> list[str]:
        warnings = []
        for kind, trouble in (("ties", _ties(episodes)), ("cuts", self._cuts(episodes))):
            self.streaks[kind] = self.streaks[kind] + 1 if trouble else 0
            if trouble and (step == 1 or self.streaks[kind] == _PATIENCE < step):
                warnings.append(f"step {step}: {trouble}")
        return warnings

    def _cuts(self, episodes: Sequence[Episode]) -> str | None:
        cut = [episode.reward for episode in episodes if episode.finish == "length"]
        ended = mean(episode.reward for episode in episodes if episode.finish != "length")
        # Where ending earns more, the reward is already teaching the model to be brief.
        if 2 * len(cut) <= len(episodes) or (ended is not None and ended > (mean(cut) or 0)):
            return None
        return (
            f"{len(cut)} of {len(episodes)} completions were cut off, so the reward seldom sees an "
            f"ending. Raise rollout.max_tokens={self.config.max_tokens} or "
            f"rollout.max_context={self.config.max_context}, or ask for shorter answers"
        )


def _ties(episodes: Sequence[Episode]) -> str | None:
    scored = [episode for episode in episodes if episode.reward is not None]
    if not scored or len({(e.group, e.reward) for e in scored}) > len({e.group for e in scored}):
        return None
    return (
        "within every group all rewards are equal, so there is nothing to learn from. For row "
        f"{scored[0].row}, {scored[0].completion!r:.200} earned {scored[0].reward}. Unless the "
        "task is solved, check the reward, give partial credit, or raise rollout.group_size"
    )
