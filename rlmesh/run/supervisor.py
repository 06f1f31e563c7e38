"""Keep a run going: start its meshes, and start them again after a fault or on a new layout."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import asdict
from typing import Any, TypeVar

from rlmesh.errors import ConfigError, Fault, RunError
from rlmesh.mesh.faults import RetriesUsedUp, RetryBudget, run_until_failure
from rlmesh.mesh.hosts import open_cluster
from rlmesh.mesh.standby import Standby
from rlmesh.report.metrics import elapsed_seconds
from rlmesh.report.recorder import Recorder
from rlmesh.rollout.manager import RolloutManager
from rlmesh.run.capacity import Capacity
from rlmesh.run.control import listening
from rlmesh.run.loop import Loop, Recipe
from rlmesh.run.plan import Plan
from rlmesh.run.resizer import Resizer
from rlmesh.run.saver import Saver
from rlmesh.run.scaler import Scaler
from rlmesh.serving.meshes import Meshes
from rlmesh.store.checkpoints import Checkpoint, DamagedCheckpointError
from rlmesh.types import Evaluation, PoolStatus, Progress
from rlmesh.workers.pool import Pool

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")


class Supervisor:
    """Owns a run's meshes, and replaces them after a fault.

    Work on the meshes goes through `run`, to whose caller a fault looks like a slow call. `loop`
    and `saver` belong to one set of meshes, and so are replaced with it.
    """

    loop: Loop
    saver: Saver

    def __init__(
        self,
        plan: Plan,
        recorder: Recorder,
        build_recipe: Callable[[Meshes, RolloutManager, float], Recipe],
    ) -> None:
        """Prepare a run without starting any mesh.

        `build_recipe` is called for each new set of meshes. Its last argument is the value of
        `time.perf_counter` at which the run began.
        """
        self.plan = plan
        self.config = plan.config
        self.recorder = recorder
        self.scaler = Scaler(plan, recorder)
        self.last_step = self.config.steps  # of the present call of `Experiment.train`
        self.saves_at_exit = True
        self._build_recipe = build_recipe
        self._folder = recorder.folder
        self._worker_pool = self._new_worker_pool()
        self._retries = RetryBudget(self.config.faults.retries)
        self._resources = AsyncExitStack()
        self._lock = asyncio.Lock()  # held by the call of `run` whose turn it is
        self._callers: set[asyncio.Task[object] | None] = set()  # the tasks that are in `run`
        self._meshes: Meshes | None = None
        self._standby = Standby()
        self._layout_reason = "resumed with the config's"  # why the next meshes' may be a new one
        self._resizer: Resizer | None = None
        self._needs_restart = False  # the meshes have failed, and that has been reported
        self._has_started = False
        self._furthest_step = 0  # that the run has reached, before any restart
        self._last_change_step = 0  # after which `change` was last called
        self._evaluated_steps: set[int] = set()

    @property
    def step(self) -> int:
        """How many steps have been trained. A restart takes this back to a checkpoint's."""
        return self.loop.progress.step

    @property
    def rollout_manager(self) -> RolloutManager:
        """The manager of the present meshes."""
        return self.loop.rollout_manager

    async def start(self) -> None:
        """Get the hosts, open the control channel, and wait until every mesh is up."""
        run_folder = self._folder.path
        resources = self._resources
        cluster = await resources.enter_async_context(
            open_cluster(self.config, run_folder / "logs")
        )
        self._capacity = Capacity(self.plan, cluster)
        self._resizer = Resizer(self._capacity, self.recorder, self._move)
        await resources.enter_async_context(listening(run_folder, self._handle_control_request))
        autoscaling = asyncio.create_task(self.scaler.autoscale())
        resources.callback(autoscaling.cancel)
        resources.push_async_callback(self.plan.judges.close)
        while not self._has_started:
            self._rebuild(self._folder.first_checkpoint)
            try:
                await self.run(lambda: asyncio.sleep(0))
                self._has_started = True
            except DamagedCheckpointError:
                await self._stop_meshes()
                await asyncio.to_thread(self._folder.resume_again)
        self._resizer.start()

    async def run(self, work: Callable[[], Awaitable[_Result]]) -> _Result:
        """Return the result of `work`, which is begun again after each fault.

        Calls take turns, so this first waits for any earlier one to return. After a fault it
        restarts the meshes from the newest state, trains any lost steps again, and only then
        repeats `work`. It raises RunError once `faults.retries` are used up. `wind_down` and
        `stop` cancel it.
        """
        async with self._turn():
            return await self._run_with_restarts(work, self.step)

    async def scale(self, name: str, target: int, wait: bool) -> PoolStatus:
        """Resize a pool, or give the trainer `target` data-parallel replicas between two steps."""
        self.scaler.check_request(name, target)
        if name != "trainer":
            return await self.scaler.scale(name, target, wait)
        assert self._resizer is not None
        await self._resizer.scale(target, wait)
        return self._resizer.status(self._is_up)

    async def train_up_to(self, step: int) -> None:
        """Train until that step is done. One that a fault came just after is not trained twice."""
        while self.step < step:
            await self.train_step()

    async def train_step(self) -> None:
        """Train the next step, and begin to save it."""
        loop = self.loop
        await loop.meshes.begin_warm_up()
        try:
            await loop.train_step(self.last_step)
        except Exception:
            await loop.reset_recipe()
            with suppress(OSError):  # so that the steps before the error can be read
                await self.recorder.flush()
            raise
        if self.step > self._furthest_step:
            self._furthest_step = self.step
            self._retries.reset(except_for=loop.meshes.roles_down())
        await self.saver.end_step()

    async def evaluate(self) -> Evaluation:
        """Evaluate the present weights on the held-out rows, and record the result."""
        if not self.plan.held_out:
            raise ConfigError("there is nothing to evaluate: the task has no eval_data")
        evaluation = await self.loop.evaluate()
        self._evaluated_steps.add(evaluation.step)
        await self.saver.checkpoint_if_best()
        return evaluation

    async def evaluate_if_due(self, is_last: bool = False) -> Evaluation | None:
        """Evaluate before the first step, after the last, and every `eval.every`, but not twice."""
        every = self.config.eval.every
        is_due = self.step in (0, self.config.steps) or (every and self.step % every == 0)
        if (is_due or is_last) and self.plan.held_out and not self.recorder.is_evaluated(self.step):
            return await self.evaluate()
        return None

    async def save(self) -> None:
        """Write a checkpoint, the model, any episodes that are still unwritten, and the report."""
        # The checkpoint comes first, as a folder with a model and no checkpoint does not resume.
        await self.saver.checkpoint()
        await self.saver.export()
        await self.recorder.flush()
        self.recorder.write_page()

    async def change(self, apply: Callable[[], None]) -> None:
        """Call `apply`, which changes the run's settings, between two steps.

        A checkpoint is written first, as the earlier steps could not be trained again afterwards.
        """
        await self.loop.reset_recipe()
        await self.saver.checkpoint()
        apply()
        self._last_change_step = self.step
        self._worker_pool.close()  # its workers would keep the modules that they have imported
        self._worker_pool = self._new_worker_pool()
        self.rollout_manager.pool = self._worker_pool

    async def wind_down(self) -> None:
        """Cancel the work in progress, and save the last whole step.

        A step that has begun its update holds the guard's lock, so this waits for it to finish.
        """
        if self._resizer is not None:
            self._resizer.cancel()
        if self._meshes is None or not self._meshes.is_up:
            await self._cancel_callers()  # or the next one would start these meshes a second time
            if self._has_started and self.saves_at_exit:
                self.saver.report_missing_export()
            return
        loop = self.loop
        async with self._meshes.guard.lock:
            await self._cancel_callers()
        await loop.reset_recipe()
        if self.saves_at_exit:
            await self.saver.save_at_exit()

    async def stop(self) -> None:
        """Cancel the work in progress, and stop every process. This begins no checkpoint."""
        if self._resizer is not None:
            self._resizer.cancel()
            await self._cancel_callers()
            await self._resizer.wait_until_ended()
        self._worker_pool.close()
        await self._standby.stop()
        await self._stop_meshes()
        await self._resources.aclose()

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        caller = asyncio.current_task()
        self._callers.add(caller)
        try:
            async with self._lock:
                yield
        finally:
            self._callers.discard(caller)

    async def _move(self, dp: int | None, reason: str) -> None:
        """Go on from the present step on all hosts that answer, with that `trainer.dp` if given.

        The state goes through a checkpoint. If the new trainer fails, the former one is put back.
        """
        capacity = self._capacity

        async def restart_with(dp: int) -> None:
            capacity.dp = dp
            self._needs_restart = True
            await self._run_with_restarts(lambda: asyncio.sleep(0), step)

        async with self._turn():
            former_dp = capacity.dp
            former_workers = capacity.cluster.workers
            if dp == former_dp or not (dp or capacity.is_short):
                return
            step = self.step
            self.saver.writes_checkpoints = True  # or this one would be left to resume from
            await self._run_with_restarts(lambda: self.saver.checkpoint(), step)
            if not self.saver.has_checkpoint:
                raise RunError(f"step {step} could not be saved")
            self._layout_reason = reason
            try:
                await restart_with(dp or former_dp)
            except RunError as error:
                capacity.leave_out_hosts_besides(former_workers)
                try:
                    await restart_with(former_dp)
                except RunError as second:
                    raise RunError(f"{error}; and on the former layout, {second}") from None
                raise

    async def _run_with_restarts(
        self, work: Callable[[], Awaitable[_Result]], step: int
    ) -> _Result:
        """Try `work` after `step` until it ends without a fault, or the retries are used up.

        If by then a host or a device turns out to be lost, the retries begin anew without it.
        """
        while True:
            try:
                return await self._run_until_out_of_retries(work, step)
            except RetriesUsedUp:
                capacity = self._capacity
                if not (await capacity.find_lost_hosts() or await capacity.find_lost_devices()):
                    raise
                self._retries.reset(except_for=())
                self._layout_reason = "a host or a device is lost"

    async def _run_until_out_of_retries(
        self, work: Callable[[], Awaitable[_Result]], step: int
    ) -> _Result:
        while True:
            assert self._meshes is not None
            try:
                if self._needs_restart or not self._meshes.guard.is_between_steps:
                    await self._restart()
                failure = self._meshes.failure
                if failure.done():
                    raise failure.result()
                return await run_until_failure(failure, self._catch_up_and_run(work, step))
            except Fault as fault:
                self._meshes.fail(fault)
                self._needs_restart = True
                self._retries.record("run", fault, "restarting from the last saved step")
            except DamagedCheckpointError as damage:
                self._folder.checkpoints.report(damage)
                if not self._has_started:
                    raise
                self._needs_restart = True
            except Exception as error:
                failure = self._meshes.failure
                if failure.done() and failure.result() is error:
                    self._needs_restart = True
                raise

    async def _catch_up_and_run(self, work: Callable[[], Awaitable[_Result]], step: int) -> _Result:
        """Start the meshes if they are new, repeat any lost steps up to `step`, and run `work`."""
        assert self._meshes is not None
        if not self._meshes.is_up:
            try:
                await self._meshes.start(self._checkpoint)
            except RunError as error:
                self._meshes.fail(error)
                raise
            self.saver.start()
            self.scaler.attach(self._meshes, self._capacity.is_short, self._layout_reason)
            self._layout_reason = "as the hosts allow"
            await self._standby.stop()
        while self.step < step:
            await self.train_step()
            if self.step in self._evaluated_steps:
                await self.evaluate()
        return await work()

    async def _handle_control_request(self, request: dict[str, Any]) -> list[dict[str, Any]]:
        """Resize a pool if `python -m rlmesh.scale` asks for it, and return each pool's state."""
        if request:
            await self.scale(**request)
        pools = self.scaler.status() if self._is_up else []
        assert self._resizer is not None
        return [asdict(pool) for pool in (*pools, self._resizer.status(self._is_up))]

    @property
    def _is_up(self) -> bool:
        return self._meshes is not None and self._meshes.is_up and not self._meshes.failure.done()

    async def _restart(self) -> None:
        """Replace the meshes, and go back to the newest saved step, or to step 0 if there is none.

        The roles besides the trainer keep their processes, where the new placement has them too.
        """
        assert self._meshes is not None
        capacity = self._capacity
        former = self._meshes
        await self.loop.reset_recipe()
        if await capacity.find_lost_hosts():
            self._layout_reason = "a host is lost"
            self._retries.reset(except_for=())
        await self.saver.checkpoint_from_copy()
        await former.go_on_standby()
        await self._stop_meshes()
        await capacity.plan_again()
        has_same_hosts = capacity.cluster.workers == former.cluster.workers
        await self._standby.stop(
            unless=lambda role: has_same_hosts and capacity.placement.keeps(role, former.placement)
        )
        try:
            checkpoint = await asyncio.to_thread(self._folder.checkpoints.newest)
        except ConfigError as error:
            raise RunError(f"the run cannot restart: {error}") from None
        step = checkpoint.progress.step if checkpoint else 0
        if step < self._last_change_step:
            raise RunError(
                f"the run cannot restart: it was changed after step {self._last_change_step}, and "
                "has no checkpoint since"
            )
        if step < self.step:
            logger.info(f"Going back from step {self.step} to step {step}, the last saved one.")
        self._rebuild(checkpoint)

    def _rebuild(self, checkpoint: Checkpoint | None) -> None:
        """Put the run back as it was at `checkpoint`, on new meshes that are not yet started."""
        plan = self.plan
        capacity = self._capacity
        self.recorder.rewind(checkpoint)
        self._checkpoint = checkpoint
        run_start_s = time.perf_counter() - elapsed_seconds(self.recorder.metrics)
        former_saver = self.saver if self._has_started else None
        self._meshes = Meshes(capacity.placement, capacity.cluster, self._retries, self._standby)
        rollout_manager = RolloutManager(
            self.config, plan.chat, plan.judges, self._meshes, self._worker_pool
        )
        progress = checkpoint.progress if checkpoint else Progress(0, (0,) * len(plan.train))
        recipe = self._build_recipe(self._meshes, rollout_manager, run_start_s)
        self.loop = Loop(plan, self._meshes, rollout_manager, recipe, self.recorder, progress)
        self.saver = Saver(self.loop, self._meshes, self.recorder, plan, former_saver)
        self._needs_restart = False
        if checkpoint is not None:
            for dataset in plan.train:
                dataset.split.trust_functions()

    async def _stop_meshes(self) -> None:
        if self._meshes is not None:
            await self.loop.reset_recipe()
            await self._meshes.stop()
            await self.saver.stop()

    async def _cancel_callers(self) -> None:
        """Cancel every call of `run`, and wait until they have ended."""
        callers = [task for task in self._callers if task is not None]
        for task in callers:
            task.cancel()
        await asyncio.gather(*callers, return_exceptions=True)

    def _new_worker_pool(self) -> Pool:
        return Pool(self.config.rollout.reward_timeout_s, self.config.rollout.reward_workers)
