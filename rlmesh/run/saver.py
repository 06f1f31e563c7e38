"""Write a run's checkpoints, which happens in the background, and export its model."""

import asyncio
import logging
from contextlib import suppress

from rlmesh.durable import sync
from rlmesh.errors import RunError
from rlmesh.models.hf.export import set_aside_if_later
from rlmesh.report.recorder import Recorder
from rlmesh.run.loop import Loop
from rlmesh.run.plan import Plan
from rlmesh.serving.meshes import Meshes
from rlmesh.store.best import best_step
from rlmesh.store.checkpoints import Checkpoint, Files
from rlmesh.store.folder import with_finite_values

logger = logging.getLogger(__name__)

_IDLE_TRAINER_TIMEOUT_S = 3


class Saver:
    """Saves the state of one set of meshes into the run folder."""

    def __init__(self, loop: Loop, meshes: Meshes, recorder: Recorder, plan: Plan) -> None:
        self._loop = loop
        self._recorder = recorder
        self._plan = plan
        self._config = plan.config
        self._folder = recorder.folder
        self._trainer = meshes.trainer
        self._versions = meshes.versions
        self._guard = meshes.guard
        self._first_step = self._step
        self._checkpointed_step = self._step
        self._exported_step: int | None = None
        self._writing: asyncio.Task[None] | None = None

    async def begin_checkpoint(self) -> None:
        """Begin to write a checkpoint of the present step, unless it has one already.

        This waits for the previous checkpoint. It takes the guard's lock, which makes the next
        update wait until the trainer has written its tensors.
        """
        await self.wait_for_checkpoint()
        if self._config.checkpoint_every and self._checkpointed_step != self._step:
            await self._guard.lock.acquire()
            self._writing = asyncio.create_task(self._write_checkpoint())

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
            self._exported_step = step

    async def save_at_exit(self) -> None:
        """Write a checkpoint and the model as far as that is still possible, and say what is not.

        The export needs an idle trainer. If the step has a checkpoint, from which the model can be
        written later, this waits for the trainer only briefly.
        """
        step = self._step
        last_export = self._first_step if self._exported_step is None else self._exported_step
        is_exported = step == last_export
        if self._guard.is_between_steps:
            if not is_exported:
                logger.info(f"Saving step {step}. Ctrl-C now would exit at once.")
            await self.checkpoint()
        is_saved = self._checkpointed_step == step
        if self._config.checkpoint_every and not is_saved:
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

    @property
    def _step(self) -> int:
        return self._loop.progress.step

    async def _write_checkpoint(self) -> None:
        """Write a checkpoint, and release the guard's lock as soon as the tensors are written.

        A checkpoint that cannot be written costs only a warning.
        """
        checkpoints = self._folder.checkpoints
        progress = self._loop.progress
        metrics = with_finite_values(self._recorder.metrics[-1])
        earlier_versions = [version for version in self._versions.kept if version < progress.step]
        try:
            try:
                draft = checkpoints.new_draft()
                num_updates, files = await self._trainer.save(draft, earlier_versions)
            finally:
                self._guard.lock.release()
            checkpoint = Checkpoint(
                draft, progress, num_updates, earlier_versions, self._folder.identity, metrics
            )
            await asyncio.to_thread(self._commit, checkpoint, files)
            self._checkpointed_step = progress.step
            await asyncio.to_thread(self._prune, self._best_step(progress.step))
        except OSError as error:
            logger.warning(f"the checkpoint of step {progress.step} could not be written: {error}")
            await asyncio.to_thread(checkpoints.drop_drafts)
        except RunError:
            pass  # the trainer has failed, which the supervisor sees too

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
