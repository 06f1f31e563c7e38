"""The services that rollouts use: the generators, the judges and the reward workers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from rlmesh.chat.format import ChatFormat
from rlmesh.config.schema import Config
from rlmesh.rollout.episodes import RngStream, Rollout
from rlmesh.rollout.judges import Judges
from rlmesh.rollout.prompts import PromptDataset
from rlmesh.serving.generators import GeneratorMeshes
from rlmesh.workers.pool import Pool


@dataclass
class RolloutManager:
    """Creates rollouts on one set of meshes. A restart of the meshes makes a new manager."""

    config: Config
    chat: ChatFormat
    judges: Judges
    meshes: GeneratorMeshes
    pool: Pool  # the processes that run rewards and tools

    @property
    def oldest_version(self) -> int:
        """The oldest version of the weights that the generators can still sample with."""
        return min(self.meshes.versions.kept)

    def rollout(
        self,
        tasks: Sequence[PromptDataset],
        rng_stream: RngStream,
        temperature: float,
        version: int,
    ) -> Rollout:
        """Return a rollout that samples these tasks' prompts with one version of the weights."""
        return Rollout(
            open_group=partial(self.meshes.open_group, version),
            splits={dataset.task_index: dataset.split for dataset in tasks},
            chat=self.chat,
            pool=self.pool,
            config=self.config.rollout,
            seed=self.config.seed,
            rng_stream=rng_stream,
            temperature=temperature,
            ask_judge=partial(self.judges.ask, self.meshes.open_question),
            max_steps=self.config.steps,
        )
