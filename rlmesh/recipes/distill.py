"""On-policy distillation: the student samples, and the teacher grades each of its tokens."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rlmesh.algorithms.algorithm import Algorithm
from rlmesh.algorithms.schedule import learning_rate
from rlmesh.config.schema import Config
from rlmesh.recipes.evaluate import Measure
from rlmesh.recipes.minibatches import split_into_minibatches
from rlmesh.recipes.rl import train_on
from rlmesh.rollout.batches import BatchQueue
from rlmesh.rollout.prompts import Prompt
from rlmesh.samples import ArrayEpisode, Sample, is_left_out, untruncated
from rlmesh.session import Session
from rlmesh.steps import StepLog


async def distill_step(session: Session, batches: BatchQueue, config: Config, log: StepLog) -> None:
    """Train one step, and note in `log` what it finds."""
    algorithm = Algorithm.of(config.algorithm)
    log.lr = learning_rate(config.trainer, log.step, config.steps)

    # The student samples, and the teacher, which is the reference, scores every token.
    batch = await batches.next(log)
    log.batch = batch

    # An episode's advantage is that of its reward within its group, or 0 if its task has none.
    for group in batch.groups_to_train:
        group[:] = [e if is_left_out(e) else replace(e, advantage=0.0) for e in group]
        group[:] = algorithm.with_advantages(group)
    minibatches = split_into_minibatches(batch, config.algorithm)

    # Each token adds to that the teacher's log-prob minus the student's.
    kls: list[np.ndarray] = []
    with batch.stopwatch.phase("update"):
        for minibatch in minibatches:
            teacher = minibatch.reference_logprobs
            assert teacher is not None
            student = await _student_logprobs(session, minibatch.samples, batch.is_off_policy)
            kl = list(map(np.subtract, student, teacher))
            minibatch.advantages = list(map(np.subtract, minibatch.advantages, kl))
            kls += kl
    if kls:
        log.kl = float(np.nanmean(np.concatenate(kls), dtype=np.float64))

    await train_on(session, batch, minibatches, config, log)


def held_out_kl(session: Session, config: Config) -> Measure:
    """Return the reverse KL of the tokens that the student samples for held-out rows."""

    async def per_token(_: list[Prompt], episodes: list[ArrayEpisode]) -> list[np.ndarray]:
        samples = [sample for episode in episodes for sample in episode.samples]
        teacher = await session.logprobs_async(samples, reference=True)
        student = await _student_logprobs(session, samples, is_off_policy=not config.exact)
        kls = map(np.subtract, student, teacher)
        return [np.concatenate([next(kls) for _ in episode.samples]) for episode in episodes]

    return Measure("kl", needs_samples=True, per_token=per_token)


async def _student_logprobs(
    session: Session, samples: Sequence[Sample], is_off_policy: bool
) -> list[np.ndarray]:
    """Return the present student's log-probs without top-k and top-p, as the teacher's are.

    Those are the generator's own, unless it truncated them or had other weights.
    """
    if is_off_policy or any(s.origin and s.origin.sampling.truncates for s in samples):
        return await session.logprobs_async(list(map(untruncated, samples)))
    return [sample.logprobs for sample in samples]
