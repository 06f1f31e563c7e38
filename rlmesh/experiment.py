"""`Experiment`, which runs a recipe on a session and keeps a run folder for it."""

import asyncio
import logging
import weakref
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Self, TypeVar

from rlmesh.config.fields import check_range
from rlmesh.config.ranges import NonNegativeFloat, TemperatureOrGreedy
from rlmesh.config.schema import Config
from rlmesh.config.task import Data, EvalData, Reward
from rlmesh.config.validation import validated
from rlmesh.console import outlive_readers
from rlmesh.errors import ConfigError, RunError, suggest
from rlmesh.recipes.distill import distill_step, held_out_kl
from rlmesh.recipes.evaluate import Measure, evaluate
from rlmesh.recipes.rl import rl_step
from rlmesh.recipes.sft import held_out_loss, sft_step
from rlmesh.report import progress
from rlmesh.report.charts import curve_names, curves
from rlmesh.report.recorder import Recorder
from rlmesh.report.table import MetricsTable
from rlmesh.rollout.batches import BatchQueue
from rlmesh.rollout.demonstrations import DemonstrationQueue
from rlmesh.rollout.episodes import RngStream
from rlmesh.rollout.manager import RolloutManager
from rlmesh.rollout.mix import AllRowsRetired
from rlmesh.rollout.partial_batches import PartialBatchQueue
from rlmesh.rollout.prompts import PromptDataset
from rlmesh.run.changes import Change
from rlmesh.run.event_loop import EventLoopThread
from rlmesh.run.identity import identity
from rlmesh.run.lifetime import Lifetime, release_folder
from rlmesh.run.loop import Recipe
from rlmesh.run.plan import make_plan
from rlmesh.run.supervisor import Supervisor
from rlmesh.samples import ArrayEpisode, with_lists
from rlmesh.serving.meshes import Meshes
from rlmesh.session import Session
from rlmesh.types import Episode, Evaluation, Message, Metrics, PoolStatus, Training
from rlmesh.weights import store

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")
# Each recipe's step by `algorithm.name`, except for RL's.
_STEPS: dict[str, Any] = {"sft": sft_step, "distill": distill_step}
# What makes a recipe's held-out measure of a session and a config, by `algorithm.name`.
_MEASURES: dict[str, Callable[[Session, Config], Measure]] = {
    "sft": held_out_loss,
    "distill": held_out_kl,
}


class Experiment:
    """Starts the run that `config` describes, which stays up until `close` or the end of a `with`.

    Where `config.out` is the folder of that run, it goes on from its newest checkpoint. An
    earlier experiment of this process in that folder is closed first, and so is one that the
    program no longer holds.

    Raises ConfigError for a bad config or input, and RunError when a started run cannot go on.
    """

    def __init__(self, config: Config) -> None:
        outlive_readers()
        release_folder(validated(config).out)
        self._plan = make_plan(config)
        self._recorder = Recorder(self._plan.config, identity(self._plan))
        self._config = self._plan.config
        self._folder = self._recorder.folder
        self._is_out_of_rows = False  # a call of `train` has ended as every row was retired
        logger.info(f"Run folder: {self.out}\n{self._plan.placement.describe()}")
        if not store.is_installed():
            logger.info("TorchStore is not installed: the weights' handles go in actor messages.")
        # Nothing that this holds may refer back to it, or it would outlive the program's last use.
        build_recipe = partial(Experiment._build_recipe, weakref.proxy(self))
        supervisor = Supervisor(self._plan, self._recorder, build_recipe)
        self._supervisor = supervisor
        self._sample_draw_indices = count()
        self._events = EventLoopThread()
        self._lifetime = Lifetime(
            self,
            close=partial(_close, supervisor, self._events),
            folder=self.out,
            is_resumable=lambda: bool(supervisor.config.checkpoint_every) or not supervisor.step,
        )
        try:
            self._events.run(self._supervisor.start())
        except BaseException:
            self.close()
            raise
        # Only now is it certain from which checkpoint the run goes on.
        if self._folder.changed_lr is not None:
            self._config.trainer.lr = self._folder.changed_lr
        for dataset in self._plan.train:
            dataset.order.start = self._folder.start_of_rows(dataset.task_index)
        steps = self._config.steps
        if config.profile_step and not self.step < config.profile_step <= steps:
            logger.warning(
                f"profile_step={config.profile_step} is not among the steps to come: the run is "
                f"at step {self.step} of {steps}"
            )
        self._lifetime.begin(self)

    @property
    def out(self) -> Path:
        """The run folder."""
        return self._folder.path

    @property
    def step(self) -> int:
        """How many steps have been trained."""
        return self._supervisor.step

    @property
    def metrics(self) -> list[Metrics]:
        """The lines of metrics.jsonl. A notebook shows them as a table, and pandas takes them."""
        return MetricsTable(map(dict, self._recorder.metrics))

    def train(self, steps: int | None = None) -> Training:
        """Train `steps` more steps, by default up to `config.steps`, and return their metrics.

        It evaluates whenever that is due, and ends by writing a checkpoint and `model/`. It ends
        early, with a warning, if every row is retired.
        """
        if steps is not None and not (isinstance(steps, int) and steps >= 0):
            raise ConfigError(f"steps={steps!r} must be a whole number, at least 0")
        self._run(lambda: asyncio.sleep(0))  # wait for an interrupted step, which still counts
        supervisor = self._supervisor
        first_step = self.step
        evaluations = []
        supervisor.last_step = self._config.steps if steps is None else first_step + steps
        if first_step < supervisor.last_step:
            self._check_rows()
        if first_step > supervisor.last_step:
            self._warn_of_fewer_steps()
        bar = progress.progress_bar(first_step, supervisor.last_step)
        with self._lifetime.busy(), bar as update_bar:
            while True:
                evaluate_if_due = partial(supervisor.evaluate_if_due, is_last=self._is_out_of_rows)
                if evaluation := self._run(evaluate_if_due):
                    evaluations.append(evaluation)
                if self.step >= supervisor.last_step or self._is_out_of_rows:
                    break
                try:
                    self._run(partial(supervisor.train_up_to, self.step + 1))
                except AllRowsRetired as end:
                    logger.warning(f"training ends after step {self.step}, as {end}")
                    self._is_out_of_rows = True
                update_bar(self.step)
        self._run(supervisor.save)
        if num_unfinished := len(supervisor.loop.progress.unfinished):
            logger.info(f"{num_unfinished} groups are unfinished, and go on when training does.")
        lines = self._recorder.metrics
        num_steps = self.step - first_step
        return Training(metrics=lines[len(lines) - num_steps :], evaluations=evaluations)

    def evaluate(self, data: EvalData | None = None, *, task: str | None = None) -> Evaluation:
        """Score the held-out rows with the present weights. It changes nothing about training.

        Given `data`, in any form of `eval_data`, it scores all of those rows instead, and records
        nothing. In a mix, name the `task` whose prompt and rewards apply to them.
        """
        if data is None:
            if task is not None:
                raise ConfigError("evaluate's task needs data; without both, it scores every task")
            return self._run(self._supervisor.evaluate)
        self._check_open()
        datasets = self._plan.other_held_out(self._train_dataset(task).task_index, data)
        evaluation = self._run(lambda: self._supervisor.loop.evaluate_other(datasets))
        progress.show_evaluation(evaluation, title=f"given rows, after step {evaluation.step}")
        return evaluation

    def sample(
        self,
        prompt: str | list[Message],
        *,
        images: Any = None,
        temperature: float | None = None,
        task: str | None = None,
    ) -> Episode:
        """Answer a text or messages, with the system message and tools of `task` or the first.

        `images` are one image or a list, in any form that a row may have.
        """
        dataset = self._plan.train[0] if task is None else self._train_dataset(task)
        temperature = self._config.rollout.temperature if temperature is None else temperature
        check_range("temperature", temperature, TemperatureOrGreedy)
        rendered = dataset.prompt_from(prompt, images)
        if len(rendered.tokens) > dataset.max_length:
            raise ConfigError(
                f"the prompt has {len(rendered.tokens)} tokens; "
                f"rollout.max_context leaves {dataset.max_length}"
            )
        rendered = replace(rendered, draw_index=next(self._sample_draw_indices))

        def generate() -> Awaitable[list[ArrayEpisode]]:
            rollout_manager = self._supervisor.rollout_manager
            rollout = rollout_manager.rollout([dataset], RngStream.SAMPLE, temperature, self.step)
            return rollout.run([rendered], group_size=1)

        [episode] = self._run(generate)
        return with_lists(episode)

    def change(
        self,
        *,
        lr: float | None = None,
        reward: Reward | None = None,
        task: str | None = None,
        data: Data | None = None,
    ) -> None:
        """Go on with another `trainer.lr`, another reward or other rows. In a mix, name the `task`.

        Nothing changes unless all of it can. A resumed run keeps the learning rate. It takes its
        rewards from its config, and says so, and it needs the rows in its config or from this call.
        """
        check_range("lr", lr, NonNegativeFloat | None)
        change = Change(self._plan, None if lr is None else float(lr))
        if reward is not None or data is not None:
            change.prepare_task(self._train_dataset(task), reward, data)

        def apply() -> None:
            change.apply(self._recorder, self._supervisor.loop.progress)
            self._is_out_of_rows = False

        self._run(lambda: self._supervisor.change(apply))

    def scale(self, pool: str, replicas: int, *, wait: bool = True) -> PoolStatus:
        """Set the number of replicas of "generator", "trainer" or a judge. No result changes.

        The trainer's are its `dp`. It is started again between two steps, from a checkpoint.
        Another thread may call this while one trains. With `wait` it returns once new replicas
        serve and leaving ones have gone, and raises RunError if the pool had to stay as it was.
        """
        self._check_open()
        return self._events.run(self._supervisor.scale(pool, replicas, wait))

    def pools(self) -> list[PoolStatus]:
        """Return each pool's replicas, with their states and their queues."""

        async def status() -> list[PoolStatus]:
            return self._supervisor.scaler.status()

        self._check_open()
        return self._events.run(status())

    def close(self) -> None:
        """Save the steps that are not yet saved, and stop every process. Safe to repeat."""
        self._lifetime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _build_recipe(
        self, meshes: Meshes, rollout_manager: RolloutManager, run_start_s: float
    ) -> Recipe:
        """Return the config's recipe on a session of these meshes."""
        plan = self._plan
        session = Session._on(meshes, plan, self._events)
        batches: BatchQueue | DemonstrationQueue
        if plan.config.algorithm.name == "sft":
            batches = DemonstrationQueue(plan.train, plan.config, run_start_s)
        else:
            reference_logprobs = partial(session.logprobs_async, reference=True)
            queue = PartialBatchQueue if plan.config.rollout.tokens_per_version else BatchQueue
            batches = queue(rollout_manager, plan.train, reference_logprobs, run_start_s)

        step = _STEPS.get(plan.config.algorithm.name, rl_step)
        make_measure = _MEASURES.get(plan.config.algorithm.name)
        measure = None if make_measure is None else make_measure(session, plan.config)

        async def reset() -> None:
            session._drop_gradient()
            await batches.drop()

        return Recipe(
            step=partial(step, session, batches, plan.config),
            sync_weights=session.sync_weights_async,
            evaluate=partial(evaluate, rollout_manager, measure=measure),
            reset=reset,
        )

    def _check_rows(self) -> None:
        """Raise an error if it is known that the next step has no rows, or the wrong ones."""
        for reason in self._folder.missing_rows.values():
            raise ConfigError(reason)
        if self._is_out_of_rows:
            raise RunError("every row is retired; give the run others with change(data=)")

    def _warn_of_fewer_steps(self) -> None:
        kept = ", ".join(map(str, self._folder.checkpoints.steps())) or "none"
        logger.warning(
            f"the run has done {self.step} steps, more than steps={self._config.steps}, so nothing "
            f"is trained and model/ is of step {self.step}. For the model of a kept checkpoint "
            f"({kept}), run: python -m rlmesh.export {self.out} --step N --to DIR"
        )

    def _run(self, work: Callable[[], Awaitable[_Result]]) -> _Result:
        """Block until the supervisor has run `work` on the driver's event loop."""
        self._check_open()
        return self._events.run(self._supervisor.run(work))

    def _check_open(self) -> None:
        if self._lifetime.is_closed:
            raise RunError("this experiment is closed")

    def _repr_html_(self) -> str:
        """Return the run's main curves, which a notebook shows."""
        runs = {self.out.name: self._recorder.metrics}
        main_names, _ = curve_names(runs)
        return f"<p>Step {self.step}</p>{curves(runs, main_names)}"

    def _train_dataset(self, name: str | None) -> PromptDataset:
        """Return the training prompts of the named task. A run's only task needs no name."""
        tasks = {dataset.task_name: dataset for dataset in self._plan.train}
        if name is None and len(tasks) == 1:
            return self._plan.train[0]
        if name not in tasks:
            raise ConfigError(
                f"task={name!r} is none of the run's; {suggest(str(name), filter(None, tasks))}"
            )
        return tasks[name]


def _close(supervisor: Supervisor, events: EventLoopThread) -> None:
    with ExitStack() as cleanup:  # each callback runs whatever fails, the last one first
        cleanup.callback(supervisor.recorder.close)
        cleanup.callback(events.stop)
        cleanup.callback(lambda: events.run(supervisor.stop()))
        events.run(supervisor.wind_down())
