"""Everything that episodes are played with: the generators, the judges and the reward workers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from rlmesh.chat.format import ChatFormat
from rlmesh.config.schema import Config
from rlmesh.rollout.episodes import RngStream, Rollout
from rlmesh.rollout.judges import Judges
from rlmesh.rollout.prompts import PromptDataset
from rlmesh.serving.meshes import Meshes
from rlmesh.workers.pool import Pool


@dataclass
class RolloutManager:
    config: Config
    chat: ChatFormat
    judges: Judges
    meshes: Meshes
    pool: Pool

    @property
    def oldest_version(self) -> int:
        return min(self.meshes.versions.kept)

    def rollout(
        self, tasks: Sequence[PromptDataset], stream: RngStream, temperature: float, version: int
    ) -> Rollout:
        """Return the means to play these tasks' prompts with one version of the weights."""
        return Rollout(
            open_group=partial(self.meshes.open_group, version),
            splits={prompts.task: prompts.split for prompts in tasks},
            chat=self.chat,
            pool=self.pool,
            config=self.config.rollout,
            seed=self.config.seed,
            stream=stream,
            temperature=temperature,
            ask=partial(self.judges.ask, self.meshes.open_question),
        )
