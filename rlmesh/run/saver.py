"""Save a run's state, in the background, to checkpoints and host memory, and export its model."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rlmesh.durable import sync
from rlmesh.errors import RunError
from rlmesh.models.hf.export import set_aside_if_later
from rlmesh.report.recorder import Recorder
from rlmesh.run.loop import Loop
from rlmesh.run.plan import Plan
from rlmesh.serving.meshes import Meshes
from rlmesh.serving.state_copy import StateCopy
from rlmesh.store.best import best_step
from rlmesh.store.checkpoints import Checkpoint, Files
from rlmesh.store.folder import with_finite_values
from rlmesh.types import Progress

logger = logging.getLogger(__name__)

_Draft = tuple[Checkpoint, Files]

_IDLE_TRAINER_TIMEOUT_S = 3
# A step gets no copy in memory while copies have held up the trainer for longer than this.
_COPY_ALLOWANCE_S = 1.0
_COPY_ALLOWANCE_SHARE = 0.02  # of the time since the meshes were made


class Saver:
    """Saves the state of one set of meshes into the run folder."""

    def __init__(
        self, loop: Loop, meshes: Meshes, recorder: Recorder, plan: Plan, former: "Saver | None"
    ) -> None:
        """`former` is the saver of the meshes that these replace."""
        self._loop = loop
        self._recorder = recorder
        self._plan = plan
        self._config = plan.config
        self._folder = recorder.folder
        self._trainer = meshes.trainer
        self._versions = meshes.versions
        self._guard = meshes.guard
        self.writes_checkpoints: bool = (
            former.writes_checkpoints if former else bool(self._config.checkpoint_every)
        )
        # The steps up to this one need no export at the exit.
        self._last_export: int = former._last_export if former else self._step
        self._checkpointed_step = self._step
        self._exported_step: int | None = None
        self._writing: asyncio.Task[None] | None = None
        self._state_copy = None
        if self._config.faults.state_copy and self._config.checkpoint_every:
            self._state_copy = StateCopy(meshes.placement, meshes.cluster, meshes.trainer)
        self._copying: asyncio.Task[None] | None = None
        self._copied: Checkpoint | None = None  # what the copy holds; it has no path
        self._created_s = time.perf_counter()
        self._waited_for_copies_s = 0.0
        self._waited_before_copy_s: float | None = None  # the guard's, if this step began with one

    @property
    def has_checkpoint(self) -> bool:
        """Whether a restart would go on from the present step."""
        return self._checkpointed_step == self._step

    def start(self) -> None:
        """Call this once the meshes are up."""
        if self._state_copy is not None:
            self._state_copy.prepare()

    async def stop(self) -> None:
        """Give up the copy in memory, and wait for the checkpoint that is being written."""
        if self._state_copy is not None:
            await self._state_copy.stop()
        await self.wait_for_checkpoint()

    async def end_step(self) -> None:
        """Begin to copy the step's state to host memory, and to write its checkpoint if one is due.

        The next update waits for both.
        """
        if self._waited_before_copy_s is not None:
            self._waited_for_copies_s += self._guard.waited_s - self._waited_before_copy_s
        self._waited_before_copy_s = None
        elapsed_s = time.perf_counter() - self._created_s
        may_wait = self._waited_for_copies_s < _COPY_ALLOWANCE_S + _COPY_ALLOWANCE_SHARE * elapsed_s
        if self._state_copy is not None and self._state_copy.is_ready and may_wait:
            await self._guard.lock.acquire()
            self._copying = asyncio.create_task(self._copy(self._state_copy, self._present_state()))
            self._waited_before_copy_s = self._guard.waited_s
        every = self._config.checkpoint_every
        if every and self._step % every == 0:
            self._waited_before_copy_s = None  # it will be waiting for the disk
            await self.begin_checkpoint()

    async def checkpoint_from_copy(self) -> None:
        """Write the copy in memory as a checkpoint, if it is newer than the last one."""
        state_copy = self._state_copy
        if state_copy is None or not state_copy.is_reachable:
            return
        if self._copying is not None:
            await asyncio.shield(self._copying)
        await self.wait_for_checkpoint()
        copied = self._copied
        if copied is None or copied.progress.step <= self._checkpointed_step:
            return

        async def save() -> _Draft:
            draft = self._folder.checkpoints.new_draft()
            return replace(copied, path=draft), await state_copy.save(draft, copied.versions)

        self._writing = asyncio.create_task(self._write_checkpoint(copied.progress, save))
        await self.wait_for_checkpoint()

    async def begin_checkpoint(self) -> None:
        """Begin to write a checkpoint of the present step, unless it has one already.

        This waits for the previous checkpoint. It takes the guard's lock, which makes the next
        update wait until the trainer has written its tensors.
        """
        await self.wait_for_checkpoint()
        if self.has_checkpoint or not self.writes_checkpoints:
            return
        state = self._present_state()
        await self._guard.lock.acquire()

        async def save() -> _Draft:
            try:
                draft = self._folder.checkpoints.new_draft()
                num_updates, files = await self._trainer.save(draft, state.versions)
            finally:
                self._guard.lock.release()
            return replace(state, path=draft, updates=num_updates), files

        self._writing = asyncio.create_task(self._write_checkpoint(state.progress, save))

    async def wait_for_checkpoint(self) -> None:
        """Wait for the checkpoint that is being written. Cancelling the wait does not stop it."""
        if self._writing is not None:
            await asyncio.shield(self._writing)

    async def checkpoint(self) -> None:
        """Write a checkpoint of the present step, unless it has one, and wait for it."""
        await self.begin_checkpoint()
        await self.wait_for_checkpoint()

    async def checkpoint_if_best(self) -> None:
        """With `eval.keep_best`, write a checkpoint if no kept step has as good a score."""
        if not self._config.eval.keep_best:
            return
        await self.wait_for_checkpoint()
        checkpoints = self._folder.checkpoints
        if self._best_step(self._step) != self._step:
            return
        await self.checkpoint()
        if self._step in checkpoints.steps():
            logger.info(f"Step {self._step} is the best so far, and its checkpoint is kept.")
            # The former best is still there if the checkpoint was written before the evaluation.
            with suppress(OSError):  # the next checkpoint will say so
                await asyncio.to_thread(self._prune, self._step)

    async def export(self) -> None:
        """Write the present weights to model/, unless they are there already."""
        step = self._step
        model_folder = self._folder.path / "model"
        if self._exported_step != step or not model_folder.exists():
            set_aside_if_later(model_folder, step)
            await self._trainer.export(model_folder, self._plan.export_options(step))
            self._exported_step = self._last_export = step

    async def save_at_exit(self) -> None:
        """Write a checkpoint and the model as far as that is still possible, and say what is not.

        The export needs an idle trainer. If the step has a checkpoint, from which the model can be
        written later, this waits for the trainer only briefly.
        """
        step = self._step
        is_exported = step <= self._last_export
        if self._guard.is_between_steps:
            if not is_exported:
                logger.info(f"Saving step {step}. Ctrl-C now would exit at once.")
            await self.checkpoint()
        if not self.has_checkpoint:
            await self.checkpoint_from_copy()
        is_saved = self.has_checkpoint
        if self.writes_checkpoints and not is_saved:
            logger.warning(
                f"the steps after {self._checkpointed_step} could not be saved in a checkpoint"
            )
        elif is_saved and not is_exported:
            logger.info(f"Step {step} is saved. To go on, run again with --out {self._folder.path}")

        if is_exported or not self._guard.is_between_steps or self._trainer.has_failed:
            return
        if is_saved and not await self._trainer.wait_until_idle(_IDLE_TRAINER_TIMEOUT_S):
            logger.info(f"The trainer is busy; to write model/, run again with --steps {step}.")
            return
        try:
            await self.export()
        except RunError as error:
            logger.warning(f"the model could not be written: {error}")

    def report_missing_export(self) -> None:
        """Say how to get the model, for a run that ends while its meshes are being replaced."""
        if self._step > self._last_export:
            logger.info(
                f"Step {self._step} is saved, but the trainer is not up; to write model/, run "
                f"again with --out {self._folder.path} --steps {self._step}."
            )

    @property
    def _step(self) -> int:
        return self._loop.progress.step

    def _present_state(self) -> Checkpoint:
        """Describe the present step, except for its folder and the trainer's count of updates."""
        progress = self._loop.progress
        metrics = with_finite_values(self._recorder.metrics[-1])
        earlier_versions = [version for version in self._versions.kept if version < progress.step]
        return Checkpoint(Path(), progress, 0, earlier_versions, self._folder.identity, metrics)

    async def _copy(self, state_copy: StateCopy, state: Checkpoint) -> None:
        try:
            self._copied = replace(state, updates=await state_copy.update(state.versions))
        except RunError:
            pass  # the trainer has failed, which the supervisor sees too
        finally:
            self._guard.lock.release()

    async def _write_checkpoint(
        self, progress: Progress, save: Callable[[], Awaitable[_Draft]]
    ) -> None:
        """Write a checkpoint, whose tensors `save` writes. If that fails, it costs a warning."""
        checkpoints = self._folder.checkpoints
        try:
            await asyncio.to_thread(self._commit, *await save())
            self._checkpointed_step = progress.step
            await asyncio.to_thread(self._prune, self._best_step(progress.step))
        except OSError as error:
            logger.warning(f"the checkpoint of step {progress.step} could not be written: {error}")
            await asyncio.to_thread(checkpoints.drop_drafts)
        except RunError:
            pass  # the trainer or a keeper has failed, which is reported elsewhere

    def _commit(self, checkpoint: Checkpoint, files: Files) -> None:
        self._folder.sync()  # a checkpoint must never be ahead of the logs
        self._folder.checkpoints.commit(checkpoint, files)

    def _prune(self, best: int | None) -> None:
        sync(self._folder.path / "metrics.jsonl")  # with the scores by which the former best may go
        self._folder.checkpoints.prune(self._config.checkpoints_kept, also_kept=best)

    def _best_step(self, new_step: int) -> int | None:
        """Return the best of the checkpoints' steps and `new_step`, if that one is to be kept."""
        if not self._config.eval.keep_best:
            return None
        return best_step(self._recorder.metrics, {*self._folder.checkpoints.steps(), new_step})
