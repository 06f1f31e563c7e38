"""A recipe, run on a session, with a run folder. Scripts and notebooks hold one of these."""

import asyncio
import atexit
import logging
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Self, TypeVar

from rlmesh.config.schema import Config
from rlmesh.config.task import Reward
from rlmesh.config.validation import GREEDY_OR_TEMPERATURE, NOT_NEGATIVE, check_range
from rlmesh.console import outlive_readers
from rlmesh.errors import ConfigError, RunError, suggest
from rlmesh.recipes.evaluate import evaluate
from rlmesh.recipes.rl import rl_step
from rlmesh.report import progress
from rlmesh.report.charts import curve_names, curves
from rlmesh.report.recorder import Recorder
from rlmesh.report.table import MetricsTable
from rlmesh.rollout.batches import BatchQueue
from rlmesh.rollout.episodes import RngStream
from rlmesh.rollout.manager import RolloutManager
from rlmesh.rollout.prompts import PromptDataset
from rlmesh.run.event_loop import EventLoopThread
from rlmesh.run.identity import identity, reward_names
from rlmesh.run.loop import Recipe
from rlmesh.run.plan import make_plan
from rlmesh.run.supervisor import Supervisor
from rlmesh.samples import ArrayEpisode, with_lists
from rlmesh.session import Session
from rlmesh.types import Episode, Evaluation, Message, Metrics, PoolStatus, Training
from rlmesh.weights import store

logger = logging.getLogger(__name__)


_Result = TypeVar("_Result")


class Experiment:
    """Starts the run that `config` describes, which stays up until `close` or the end of a `with`.

    Where `config.out` is the folder of that run, it goes on from its newest checkpoint.
    Raises ConfigError for a bad config or input, and RunError when a started run cannot go on.
    """

    def __init__(self, config: Config) -> None:
        outlive_readers()
        self._plan = make_plan(config)
        self._recorder = Recorder(self._plan.config, identity(self._plan))
        if self._recorder.folder.changed_lr is not None:
            self._plan.config.trainer.lr = self._recorder.folder.changed_lr
        logger.info(f"Run folder: {self.out}\n{self._plan.placement.describe()}")
        if not store.is_installed():
            logger.info("TorchStore is not installed: the weights' handles go in actor messages.")
        self._supervisor = Supervisor(self._plan, self._recorder, self._build_recipe)
        self._sample_draws = count()
        self._events = EventLoopThread()
        self._closed = False
        try:
            self._events.run(self._supervisor.start())
        except BaseException:
            self.close()
            raise
        if config.profile_step and not self.step < config.profile_step <= config.steps:
            logger.warning(
                f"profile_step={config.profile_step} is not among the steps to come: the run is "
                f"at step {self.step} of {config.steps}"
            )
        atexit.register(self.close)  # after Monarch's own handler, so that it runs before it

    @property
    def out(self) -> Path:
        """The run folder."""
        return self._recorder.folder.path

    @property
    def step(self) -> int:
        """How many steps have been trained."""
        return self._supervisor.loop.progress.step

    @property
    def metrics(self) -> list[Metrics]:
        """The lines of metrics.jsonl. A notebook shows them as a table, and pandas takes them."""
        return MetricsTable(map(dict, self._recorder.metrics))

    def train(self, steps: int | None = None) -> Training:
        """Train `steps` more steps, by default up to `config.steps`; checkpoint; write `model/`."""
        if steps is not None and not (isinstance(steps, int) and steps >= 0):
            raise ConfigError(f"steps={steps!r} must be a whole number, at least 0")
        self._do(lambda: asyncio.sleep(0))  # an interrupted step still counts
        supervisor, first_step, evaluations = self._supervisor, self.step, []
        supervisor.last_step = self._plan.config.steps if steps is None else first_step + steps
        with progress.live(first_step, supervisor.last_step) as show:
            while True:
                if evaluation := self._do(supervisor.evaluate_if_due):
                    evaluations.append(evaluation)
                if self.step >= supervisor.last_step:
                    break
                self._do(supervisor.train_step)
                show(self.step)
        self._do(supervisor.save)
        lines = self._recorder.metrics
        return Training(
            metrics=lines[len(lines) - (self.step - first_step) :], evaluations=evaluations
        )

    def evaluate(self) -> Evaluation:
        """Score the held-out rows with the present weights. It changes nothing about training."""
        return self._do(self._supervisor.evaluate)

    def sample(
        self,
        prompt: str | list[Message],
        *,
        images: Any = None,
        temperature: float | None = None,
        task: str | None = None,
    ) -> Episode:
        """Answer a text or messages, with the system message and tools of `task` or the first.

        `images` are one picture or a list, in any form that a row may have.
        """
        source = self._plan.train[0] if task is None else self._task(task)
        temperature = self._plan.config.rollout.temperature if temperature is None else temperature
        check_range("temperature", temperature, GREEDY_OR_TEMPERATURE)
        drawn = source.given(prompt, images)
        if len(drawn.tokens) > source.max_length:
            raise ConfigError(
                f"the prompt has {len(drawn.tokens)} tokens; "
                f"rollout.max_context leaves {source.max_length}"
            )
        drawn = replace(drawn, draw_index=next(self._sample_draws))

        def answer() -> Awaitable[list[ArrayEpisode]]:
            rollout_manager = self._supervisor.loop.rollout_manager
            rollout = rollout_manager.rollout([source], RngStream.SAMPLE, temperature, self.step)
            return rollout.run([drawn], 1)

        return with_lists(self._do(answer)[0])

    def change(
        self, *, lr: float | None = None, reward: Reward | None = None, task: str | None = None
    ) -> None:
        """Go on with another `trainer.lr`, or another reward. In a mix, name its `task`.

        A resumed run keeps the learning rate. It takes its rewards from its config, and says so.
        """
        check_range("lr", lr, NOT_NEGATIVE)
        new_lr = None if lr is None else float(lr)
        splits = []
        number = 0
        names = None
        if reward is not None:
            source = self._task(task)
            shares_it = source.split.task.eval_reward is None
            held_out = [p for p in self._plan.held_out if p.task == source.task and shares_it]
            splits = [(p, p.split.with_reward(reward)) for p in (source, *held_out)]
            self._plan.judges.check([split for _, split in splits])
            number = source.task
            names = reward_names(splits[0][1])

        def apply() -> None:
            try:
                self._recorder.folder.write_change(self.step, new_lr, number, names)
            except OSError as error:
                raise RunError(f"nothing was changed, as it cannot be recorded: {error}") from None
            for prompts, split in splits:
                prompts.split = split
            if splits:
                self._recorder.constant_rewards.forget(splits[0][1].task.name)
            if new_lr is not None:
                self._plan.config.trainer.lr = new_lr

        self._do(lambda: self._supervisor.change(apply))

    def scale(self, pool: str, replicas: int, *, wait: bool = True) -> PoolStatus:
        """Give "generator", or the judge of that name, so many replicas. No result changes.

        Another thread may call this while one trains. With `wait` it returns once new replicas
        serve and leaving ones have gone, and raises RunError if the pool had to stay as it was.
        """
        self._check_open()
        return self._events.run(self._supervisor.scaler.scale(pool, replicas, wait))

    def pools(self) -> list[PoolStatus]:
        """Each pool's replicas, their states and their queues."""

        async def status() -> list[PoolStatus]:
            return self._supervisor.scaler.status()

        self._check_open()
        return self._events.run(status())

    def close(self) -> None:
        """Save the steps that are not yet saved, and stop every process. Safe to repeat."""
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self.close)
        with ExitStack() as last:
            last.callback(self._recorder.close)
            last.callback(self._events.stop)
            last.callback(lambda: self._events.run(self._supervisor.stop()))
            self._events.run(self._supervisor.wind_down())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _build_recipe(self, rollout_manager: RolloutManager, began: float) -> Recipe:
        """Put the RL recipe on a new set of meshes."""
        plan = self._plan
        session = Session._on(rollout_manager.meshes, plan, self._events)
        reference = partial(session.logprobs_async, reference=True)
        batches = BatchQueue(rollout_manager, plan.train, reference, began)

        async def reset() -> None:
            session._drop_gradient()
            await batches.drop()

        return Recipe(
            step=partial(rl_step, session, batches, plan.config),
            sync_weights=session.sync_weights_async,
            evaluate=partial(evaluate, rollout_manager, plan.held_out),
            reset=reset,
        )

    def _do(self, work: Callable[[], Awaitable[_Result]]) -> _Result:
        self._check_open()
        return self._events.run(self._supervisor.do(work))

    def _check_open(self) -> None:
        if self._closed:
            raise RunError("this experiment is closed")

    def _repr_html_(self) -> str:
        """A notebook draws the run's curves."""
        runs = {self.out.name: self._recorder.metrics}
        return f"<p>Step {self.step}</p>{curves(runs, curve_names(runs)[0])}"

    def _task(self, name: str | None) -> PromptDataset:
        tasks = {prompts.split.task.name: prompts for prompts in self._plan.train}
        if name is None and len(tasks) == 1:
            return self._plan.train[0]
        if name not in tasks:
            raise ConfigError(
                f"task={name!r} is none of the run's; {suggest(str(name), filter(None, tasks))}"
            )
        return tasks[name]
