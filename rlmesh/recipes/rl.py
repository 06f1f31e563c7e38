"""Reinforcement learning: GRPO and its relatives, one step at a time."""

from rlmesh.algorithms.algorithm import Algorithm
from rlmesh.algorithms.schedule import learning_rate
from rlmesh.config.schema import Config
from rlmesh.recipes.minibatches import Minibatch, episodes_to_check, split_into_minibatches
from rlmesh.rollout.batches import BatchQueue
from rlmesh.session import Session
from rlmesh.steps import Batch, StepLog


async def rl_step(session: Session, batches: BatchQueue, config: Config, log: StepLog) -> None:
    """Train one step, and note in `log` what it finds."""
    algorithm = Algorithm.of(config.algorithm)
    log.lr = learning_rate(config.trainer, log.step, config.steps)

    # Sample a group of episodes for each prompt, and score them. With staleness, that began
    # some steps ago. The reference scores each group as it ends.
    batch = await batches.next(log)
    log.batch = batch

    # Compare each episode's reward with those of its group.
    for group in batch.groups_to_train:
        group[:] = algorithm.with_advantages(group)
    minibatches = split_into_minibatches(batch, config.algorithm)

    await train_on(session, batch, minibatches, config, log)


async def train_on(
    session: Session, batch: Batch, minibatches: list[Minibatch], config: Config, log: StepLog
) -> None:
    """Make an update for each of a batch's minibatches, and give the generators the result."""
    # The first forward pass checks its own samples against the generator. Check some others too.
    unchecked = episodes_to_check(batch, minibatches, config)
    log.parities.append(await session.check_parity_async(unchecked))

    with batch.stopwatch.phase("update"):
        # Off policy, later updates are clipped against the weights that the first one finds.
        if batch.is_off_policy and len(minibatches) * config.algorithm.epochs > 1:
            for minibatch in minibatches:
                minibatch.proximal_logprobs = await session.logprobs_async(minibatch.samples)

        for minibatch in minibatches * config.algorithm.epochs:
            result = await session.forward_backward_async(
                minibatch.samples,
                advantages=minibatch.advantages,
                batch=minibatch.all_samples,
                reference_logprobs=minibatch.reference_logprobs,
                proximal_logprobs=minibatch.proximal_logprobs,
                return_logprobs=False,
            )
            update = await session.optim_step_async(log.lr)
            log.updates.append((result, update))

    if log.has_updated:
        await batch.stopwatch.measure("sync", session.sync_weights_async())
