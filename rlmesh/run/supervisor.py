"""Keep a run going: start its meshes, and after a fault start them again from a checkpoint."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict
from typing import Any, TypeVar

from rlmesh.errors import ConfigError, Fault, RunError
from rlmesh.mesh.faults import RetryBudget, run_until_failure
from rlmesh.mesh.hosts import open_cluster
from rlmesh.report.metrics import elapsed
from rlmesh.report.recorder import Recorder
from rlmesh.rollout.manager import RolloutManager
from rlmesh.run.control import listening
from rlmesh.run.loop import Loop, Recipe
from rlmesh.run.plan import Plan
from rlmesh.run.saver import Saver
from rlmesh.run.scaler import Scaler
from rlmesh.serving.meshes import Meshes
from rlmesh.store.checkpoints import Checkpoint
from rlmesh.types import Evaluation, Progress
from rlmesh.workers.pool import Pool

_Result = TypeVar("_Result")


class Supervisor:
    """To those who call `do`, a fault looks like a slow call."""

    loop: Loop
    saver: Saver

    def __init__(
        self,
        plan: Plan,
        recorder: Recorder,
        build_recipe: Callable[[RolloutManager, float], Recipe],
    ) -> None:
        """`build_recipe` is called for each new set of meshes, and told when the run began."""
        self._build_recipe = build_recipe
        self.plan, self.config, self.recorder = plan, plan.config, recorder
        self.last_step = self.config.steps  # of the present call of `train`
        self._pool, self._retries = self._new_pool(), RetryBudget(self.config.faults.retries)
        self._opened, self._turn = AsyncExitStack(), asyncio.Lock()
        self.scaler = Scaler(plan, recorder)
        self._callers: set[asyncio.Task[object] | None] = set()
        self._meshes: Meshes | None = None
        self._furthest_step = self._changed_at = 0
        self._evaluated: set[int] = set()
        self._is_broken = False  # the meshes are lost, and that has been reported

    async def start(self) -> None:
        logs = self.recorder.folder.path / "logs"
        self._cluster = await self._opened.enter_async_context(open_cluster(self.config, logs))
        await self._opened.enter_async_context(listening(logs.parent, self._answer))
        self._opened.callback(asyncio.create_task(self.scaler.autoscale()).cancel)
        self._opened.push_async_callback(self.plan.judges.close)
        self._rebuild(self.recorder.folder.first_checkpoint)
        await self.do(lambda: asyncio.sleep(0))

    async def do(self, work: Callable[[], Awaitable[_Result]]) -> _Result:
        """One at a time. After a restart it first trains the lost steps again."""

        async def caught_up(step: int) -> _Result:
            assert self._meshes is not None
            if not self._meshes.is_up:
                try:
                    await self._meshes.start(self._checkpoint)
                except RunError as error:
                    self._meshes.fail(error)
                    raise
                self.scaler.attach(self._meshes)
            while self.loop.progress.step < step:
                await self.train_step()
                if self.loop.progress.step in self._evaluated:
                    await self.evaluate()
            return await work()

        self._callers.add(caller := asyncio.current_task())
        try:
            async with self._turn:
                step = self.loop.progress.step
                while True:
                    assert self._meshes is not None
                    try:
                        if self._is_broken or not self._meshes.guard.is_between_steps:
                            await self._restart()
                        if self._meshes.failure.done():
                            raise self._meshes.failure.result()
                        return await run_until_failure(self._meshes.failure, caught_up(step))
                    except Fault as fault:
                        self._meshes.fail(fault)
                        self._is_broken = True
                        self._retries.record("run", fault, "restarting from the last checkpoint")
                    except Exception as error:
                        failure = self._meshes.failure
                        self._is_broken |= failure.done() and failure.result() is error
                        raise
        finally:
            self._callers.discard(caller)

    async def train_step(self) -> None:
        loop = self.loop
        try:
            await loop.train_step(self.last_step)
        except Exception:
            await loop.recipe.reset()
            with suppress(OSError):  # so that the steps before the error can be read
                await asyncio.to_thread(self.recorder.folder.episodes.flush)
            raise
        if loop.progress.step > self._furthest_step:
            self._furthest_step = loop.progress.step
            self._retries.reset(except_for=loop.meshes.roles_down())
        if (every := self.config.checkpoint_every) and loop.progress.step % every == 0:
            await self.saver.begin_checkpoint()

    async def evaluate(self) -> Evaluation:
        if not self.plan.held_out:
            raise ConfigError("there is nothing to evaluate: the task has no eval_data")
        evaluation = await self.loop.evaluate()
        self.recorder.evaluation(evaluation)
        self._evaluated.add(evaluation.step)
        return evaluation

    async def evaluate_if_due(self) -> Evaluation | None:
        step, every = self.loop.progress.step, self.config.eval.every
        is_due = step in (0, self.config.steps) or (every and step % every == 0)
        if is_due and self.plan.held_out and not self.recorder.is_evaluated(step):
            return await self.evaluate()
        return None

    async def save(self) -> None:
        """In this order, as a folder with a model and no checkpoint does not resume."""
        await self.saver.checkpoint()
        await self.saver.export()
        await asyncio.to_thread(self.recorder.folder.episodes.flush)
        self.recorder.write_page()

    async def change(self, apply: Callable[[], None]) -> None:
        """The steps before a change of settings could not be trained again, so they are saved."""
        await self.loop.recipe.reset()
        await self.saver.checkpoint()
        apply()
        self._changed_at = self.loop.progress.step
        self._pool.close()  # its workers would keep the modules that they have imported
        self._pool = self.loop.rollout_manager.pool = self._new_pool()

    async def wind_down(self) -> None:
        """A step that has begun its update is finished and saved. Any other work is dropped."""
        if self._meshes is None or not self._meshes.is_up:
            return
        loop = self.loop
        async with self._meshes.guard.lock:
            await self._cancel_callers()
        await loop.recipe.reset()
        await self.saver.save_at_exit()

    async def stop(self) -> None:
        await self._cancel_callers()
        self._pool.close()
        await self._stop_meshes()
        await self._opened.aclose()

    async def _answer(self, change: dict[str, Any]) -> list[dict[str, Any]]:
        """For `python -m rlmesh.scale`."""
        if change:
            await self.scaler.scale(**change)
        return [asdict(pool) for pool in self.scaler.status()]

    async def _restart(self) -> None:
        await self._stop_meshes()
        try:
            checkpoint = await asyncio.to_thread(self.recorder.folder.checkpoints.newest)
        except ConfigError as error:
            raise RunError(f"the run cannot restart: {error}") from None
        if (checkpoint.progress.step if checkpoint else 0) < self._changed_at:
            raise RunError(
                f"the run cannot restart: it was changed after step {self._changed_at}, and has "
                "no checkpoint since"
            )
        self._rebuild(checkpoint)

    def _rebuild(self, checkpoint: Checkpoint | None) -> None:
        """All as it was at `checkpoint`, with meshes that are yet to be started."""
        self.recorder.rewind(checkpoint)
        self._checkpoint, began = checkpoint, time.perf_counter() - elapsed(self.recorder.metrics)
        self._meshes = Meshes(self.plan.placement, self._cluster, self._retries)
        rollout_manager = RolloutManager(
            self.config, self.plan.chat, self.plan.judges, self._meshes, self._pool
        )
        progress = checkpoint.progress if checkpoint else Progress(0, (0,) * len(self.plan.train))
        recipe = self._build_recipe(rollout_manager, began)
        self.loop = Loop(self.plan, rollout_manager, recipe, self.recorder, progress)
        self.saver, self._is_broken = Saver(self.loop), False
        for prompts in self.plan.train if checkpoint else ():
            prompts.split.trust_functions()

    async def _stop_meshes(self) -> None:
        if self._meshes is not None:
            await self.loop.recipe.reset()
            await self._meshes.stop()
            await self.saver.settle()

    async def _cancel_callers(self) -> None:
        callers = [task for task in self._callers if task is not None]
        for task in callers:
            task.cancel()
        await asyncio.gather(*callers, return_exceptions=True)

    def _new_pool(self) -> Pool:
        return Pool(self.config.rollout.reward_timeout_s, self.config.rollout.reward_workers)
