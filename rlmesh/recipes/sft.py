"""Supervised fine-tuning: the cross-entropy of the assistant's tokens in given conversations."""

import numpy as np

from rlmesh.algorithms.schedule import learning_rate
from rlmesh.config.schema import Config
from rlmesh.recipes.evaluate import Measure
from rlmesh.rollout.demonstrations import Demonstration, DemonstrationQueue
from rlmesh.rollout.prompts import Prompt
from rlmesh.samples import ArrayEpisode
from rlmesh.session import Session
from rlmesh.steps import StepLog


async def sft_step(
    session: Session, batches: DemonstrationQueue, config: Config, log: StepLog
) -> None:
    """Train one step, and note in `log` what it finds."""
    log.lr = learning_rate(config.trainer, log.step, config.steps)
    batch = await batches.next(log)
    log.batch = batch
    samples = [sample for episode in batch.episodes for sample in episode.samples]

    # The algorithm's loss is the mean of -log p over the tokens that the samples mark.
    with batch.stopwatch.phase("update"):
        result = await session.forward_backward_async(samples)
        update = await session.optim_step_async(log.lr)
        log.updates.append((result, update))

    # The episodes are logged with the trainer's log-probs in place of the marks.
    for sample, logprobs in zip(samples, result.logprobs, strict=True):
        sample.logprobs[:] = logprobs

    if log.has_updated:
        await batch.stopwatch.measure("sync", session.sync_weights_async())


def held_out_loss(session: Session, config: Config) -> Measure:
    """Return the measure of the same loss on held-out rows. A row without an answer has none."""

    async def per_token(prompts: list[Prompt], episodes: list[ArrayEpisode]) -> list[np.ndarray]:
        rows = [prompt.samples if isinstance(prompt, Demonstration) else [] for prompt in prompts]
        logprobs = iter(await session.logprobs_async([sample for row in rows for sample in row]))
        return [-np.concatenate([[], *(next(logprobs) for _ in row)]) for row in rows]

    return Measure("loss", needs_samples=False, per_token=per_token)
