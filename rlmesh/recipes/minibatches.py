"""Which of a batch's episodes each update trains on, and which others are checked for parity."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlmesh.algorithms.algorithm import Algorithm
from rlmesh.config.schema import AlgorithmConfig, Config
from rlmesh.config.validation import uses_reference
from rlmesh.samples import ArrayEpisode, Sample
from rlmesh.steps import Batch


@dataclass
class Minibatch:
    """The arguments of one `forward_backward`."""

    episodes: list[ArrayEpisode]  # that are trained on
    samples: list[Sample]  # their sequences
    advantages: Sequence[float | np.ndarray]  # for each sample, or for each of its tokens
    all_samples: list[Sample]  # that the loss is a mean over, with those that add nothing to it
    reference_logprobs: list[np.ndarray] | None
    proximal_logprobs: list[np.ndarray] | None = None


def split_into_minibatches(batch: Batch, config: AlgorithmConfig) -> list[Minibatch]:
    """Split the episodes that have an advantage into up to `minibatches` parts of whole groups.

    A part is dropped if `mask_truncated` leaves nothing of it.
    """
    groups = [[e for e in group if e.advantage is not None] for group in batch.groups]
    groups = [group for group in groups if group]
    minibatches = []
    for part in np.array_split(np.arange(len(groups)), config.minibatches):
        episodes = [episode for number in part for episode in groups[number]]
        if _unmasked(episodes, config):
            minibatches.append(_minibatch(episodes, batch, config))
    return minibatches


def episodes_to_check(
    batch: Batch, minibatches: Sequence[Minibatch], config: Config
) -> list[Sample]:
    """Return the samples of a few episodes that no on-policy forward pass will see.

    Of the stale episodes those are any `rollout.rescore`, and at least one. Of the fresh ones they
    are one from each later minibatch, and one of those that are not trained on.
    """
    sampled = [episode for episode in batch.episodes if episode.sampled_tokens]
    rng = np.random.default_rng([config.seed, batch.step])

    def is_stale(episode: ArrayEpisode) -> bool:
        return batch.is_stale and episode.version != batch.step - 1

    stale = list(filter(is_stale, sampled))
    order = rng.permutation(len(stale))[: max(config.rollout.rescore, 1)]
    chosen = [stale[number] for number in sorted(order)]

    trained = {id(episode) for minibatch in minibatches for episode in minibatch.episodes}
    kinds = [minibatch.episodes for minibatch in minibatches[1:]]
    kinds.append([episode for episode in sampled if id(episode) not in trained])
    for episodes in kinds:
        if fresh := [episode for episode in episodes if not is_stale(episode)]:
            chosen.append(fresh[rng.integers(len(fresh))])
    return [sample for episode in chosen for sample in episode.samples]


def _unmasked(episodes: list[ArrayEpisode], config: AlgorithmConfig) -> list[ArrayEpisode]:
    return [e for e in episodes if not (config.mask_truncated and e.finish == "length")]


def _minibatch(given: list[ArrayEpisode], batch: Batch, config: AlgorithmConfig) -> Minibatch:
    episodes = _unmasked(given, config)
    # A masked episode still counts as an episode, but as one without tokens.
    counted = episodes if Algorithm.of(config).mean_over == "tokens" else given
    all_samples = [sample for episode in counted for sample in episode.samples]
    if not uses_reference(config) and not config.entropy and config.loss is None:
        episodes = [episode for episode in episodes if episode.advantage] or episodes[:1]
    places = Batch.sequences(episodes)
    references = None
    if uses_reference(config):
        references = [batch.reference_logprobs[e.group, e.episode, n] for e, n in places]
    return Minibatch(
        episodes=episodes,
        samples=[episode.samples[number] for episode, number in places],
        advantages=[episode.advantage or 0.0 for episode, _ in places],
        all_samples=all_samples,
        reference_logprobs=references,
    )
