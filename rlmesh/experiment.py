"""A live run: start the meshes, drive the loop, stop. Scripts and notebooks hold one of these."""

import asyncio
import atexit
import contextlib
import threading
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Self, TypeVar

from rlmesh.config.schema import Config
from rlmesh.config.task import Reward
from rlmesh.config.validation import GREEDY_OR_TEMPERATURE, NOT_NEGATIVE, check_range
from rlmesh.contracts import Episode, Evaluation, Message, Metrics, Training
from rlmesh.errors import ConfigError, RunError, suggest
from rlmesh.loop import Loop
from rlmesh.mesh.meshes import Meshes
from rlmesh.plan import make_plan
from rlmesh.report import progress
from rlmesh.report.charts import curve_names, curves
from rlmesh.report.recorder import Recorder
from rlmesh.report.table import MetricsTable
from rlmesh.tasks.prompts import Prompt, Prompts, as_messages, render
from rlmesh.tasks.rollout import Stream
from rlmesh.weights import store

_EPISODE_THREADS = 1024  # for asyncio.to_thread in episode functions; each starts when needed
_Result = TypeVar("_Result")


class Experiment:
    """Starts the run that `config` describes, which stays up until `close` or the end of a `with`.

    Raises ConfigError for a bad config or input, and RunError when a started run cannot go on.
    """

    def __init__(self, config: Config) -> None:
        self._plan = make_plan(config)
        self._recorder = Recorder(self._plan.config)
        progress.say(f"Run folder: {self.out}\n{self._plan.placement.describe()}")
        if not store.is_installed():
            progress.say("TorchStore is not installed: the weights' handles go in actor messages.")
        self._meshes = Meshes(self._plan.placement, self._plan.config.cluster, self.out / "logs")
        self._loop = Loop(self._plan, self._meshes)
        self._exported_step = 0
        self._sample_draws = count()

        # Work runs on a thread of its own, so the caller may have an event loop, as Jupyter does,
        # and an interrupt leaves no half step: the step ends, and the next call waits for it.
        self._events = asyncio.new_event_loop()
        self._events.set_default_executor(ThreadPoolExecutor(_EPISODE_THREADS))
        self._thread = threading.Thread(target=self._events.run_forever, daemon=True)
        self._thread.start()
        self._turn = asyncio.Lock()
        self._closed = False
        try:
            with progress.chatter_to(self.out / "logs/driver.log"):
                self._run(self._meshes.start())
        except BaseException:
            self.close()
            raise
        atexit.register(self.close)  # after Monarch's own handler, so that it runs before it

    @property
    def out(self) -> Path:
        """The run folder."""
        return self._recorder.folder.path

    @property
    def step(self) -> int:
        """How many steps have been trained."""
        return self._loop.step

    @property
    def metrics(self) -> list[Metrics]:
        """The lines of metrics.jsonl. A notebook shows them as a table, and pandas takes them."""
        return MetricsTable(map(dict, self._recorder.metrics))

    def train(self, steps: int | None = None) -> Training:
        """Train `steps` more steps, by default up to `config.steps`, and write `model/`."""
        config = self._plan.config
        if steps is not None and not (isinstance(steps, int) and steps >= 0):
            raise ConfigError(f"steps={steps!r} must be a whole number, at least 0")
        self._run(asyncio.sleep(0))  # an interrupted step still counts
        last_step = config.steps if steps is None else self.step + steps
        training = Training(metrics=[], evaluations=[])
        with progress.live(self.step, last_step) as show:
            while True:
                every = config.eval.every
                due = self.step in (0, config.steps) or (every and self.step % every == 0)
                if due and self._plan.held_out and not self._recorder.is_evaluated(self.step):
                    training.evaluations.append(self.evaluate())
                if self.step >= last_step:
                    break
                self._run(self._loop.train_step(partial(self._recorder.step, last_step=last_step)))
                training.metrics.append(self._recorder.metrics[-1])
                show(self.step)
        self._run(self._export())
        self._recorder.write_page()
        return training

    def evaluate(self) -> Evaluation:
        """Score the held-out rows with the present weights. It changes nothing about training."""
        return self._run(self._evaluate())

    def sample(
        self,
        prompt: str | list[Message],
        *,
        temperature: float | None = None,
        task: str | None = None,
    ) -> Episode:
        """Answer a text or messages, with the system message and tools of `task` or the first."""
        source = self._plan.train[0] if task is None else self._task(task)
        temperature = self._plan.config.rollout.temperature if temperature is None else temperature
        check_range("temperature", temperature, GREEDY_OR_TEMPERATURE)
        messages = as_messages(prompt, source.split.task.system, "the prompt")
        tokens = render(messages, self._plan.chat, source.split, "the prompt")
        if len(tokens) > source.max_length:
            raise ConfigError(
                f"the prompt has {len(tokens)} tokens; "
                f"rollout.max_context leaves {source.max_length}"
            )
        drawn = Prompt(source.task, None, next(self._sample_draws), messages, tokens)
        rollout = self._loop.rollout([source], Stream.SAMPLE, temperature)
        return self._run(rollout.episodes([drawn], 1))[0]

    def change(
        self, *, lr: float | None = None, reward: Reward | None = None, task: str | None = None
    ) -> None:
        """Go on with another `trainer.lr`, or another reward. In a mix, name its `task`."""
        check_range("lr", lr, NOT_NEGATIVE)
        self._run(asyncio.sleep(0))  # an interrupted step ends as it began
        if reward is not None:
            source = self._task(task)
            shares_it = source.split.task.eval_reward is None
            held_out = [p for p in self._plan.held_out if p.task == source.task and shares_it]
            for prompts, split in [(p, p.split.with_reward(reward)) for p in (source, *held_out)]:
                prompts.split = split
            self._loop.restart_workers()  # which would keep the modules they have imported
        if lr is not None:
            self._plan.config.trainer.lr = lr

    def close(self) -> None:
        """Write `model/` if training has gone past it, and stop every process. Safe to repeat."""
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self.close)
        try:
            asyncio.run_coroutine_threadsafe(self._save(), self._events).result()
        finally:
            asyncio.run_coroutine_threadsafe(self._stop(), self._events).result()
            self._events.call_soon_threadsafe(self._events.stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _run(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        async def in_turn() -> _Result:
            with contextlib.closing(work):
                async with self._turn:
                    return await work

        if self._closed:
            work.close()
            raise RunError("this experiment is closed")
        return asyncio.run_coroutine_threadsafe(in_turn(), self._events).result()

    def _repr_html_(self) -> str:
        """A notebook draws the run's curves."""
        runs = {self.out.name: self._recorder.metrics}
        return f"<p>Step {self.step}</p>{curves(runs, curve_names(runs)[0])}"

    def _task(self, name: str | None) -> Prompts:
        tasks = {prompts.split.task.name: prompts for prompts in self._plan.train}
        if name is None and len(tasks) == 1:
            return self._plan.train[0]
        if name not in tasks:
            raise ConfigError(
                f"task={name!r} is none of the run's; {suggest(str(name), filter(None, tasks))}"
            )
        return tasks[name]

    async def _evaluate(self) -> Evaluation:
        if not self._plan.held_out:
            raise ConfigError("there is nothing to evaluate: the task has no eval_data")
        evaluation = await self._loop.evaluate()
        self._recorder.evaluation(evaluation)
        return evaluation

    async def _export(self) -> None:
        if self._exported_step != self.step or not (self.out / "model").exists():
            template = self._plan.config.chat.template
            await self._meshes.export(self.out / "model", None if template == "auto" else template)
            self._exported_step = self.step

    async def _save(self) -> None:
        """A step that has begun its update is finished first, and any other work is dropped."""
        async with self._loop.committing:
            await _cancel_other_tasks()
        if self._exported_step != self.step:
            progress.say(f"Writing the model of step {self.step}. Ctrl-C now would discard it.")
            try:
                await self._export()
            except RunError as error:
                progress.warn(f"the model could not be written: {error}")

    async def _stop(self) -> None:
        await _cancel_other_tasks()
        self._loop.pool.close()
        await self._meshes.stop()
        self._recorder.close()


async def _cancel_other_tasks() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
