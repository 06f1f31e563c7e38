"""What outlasts a run's processes: checkpoints, written beside training, and the model."""

import asyncio
import logging
from contextlib import suppress

from rlmesh.errors import RunError
from rlmesh.models.hf.export import set_aside_if_later
from rlmesh.run.loop import Loop
from rlmesh.store.checkpoints import Checkpoint, Files
from rlmesh.store.folder import finite

logger = logging.getLogger(__name__)


_EXPORT_PATIENCE_S = 3


class Saver:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._config = loop.plan.config
        self._folder = loop.recorder.folder
        self._trainer = loop.meshes.trainer
        self._guard = loop.meshes.guard
        self._first_step = self._checkpointed = loop.progress.step
        self._exported: int | None = None
        self._writing: asyncio.Task[None] | None = None

    async def begin_checkpoint(self) -> None:
        """Of the present step, unless it has one. The next update waits until it is written."""
        await self.settle()
        if self._config.checkpoint_every and self._checkpointed != self._loop.progress.step:
            await self._guard.lock.acquire()
            self._writing = asyncio.create_task(self._write())

    async def settle(self) -> None:
        """Wait for the checkpoint that is being written."""
        if self._writing is not None:
            await asyncio.shield(self._writing)

    async def checkpoint(self) -> None:
        await self.begin_checkpoint()
        await self.settle()

    async def export(self) -> None:
        step = self._loop.progress.step
        model = self._folder.path / "model"
        if self._exported != step or not model.exists():
            set_aside_if_later(model, step)
            await self._trainer.export(model, self._loop.plan.export_options(step))
            self._exported = step

    async def save_at_exit(self) -> None:
        """The model needs an idle trainer. Given a checkpoint, it waits for that only briefly."""
        step, trainer = self._loop.progress.step, self._trainer.mesh.processes
        is_exported = step == (self._first_step if self._exported is None else self._exported)
        if self._guard.is_between_steps:
            if not is_exported:
                logger.info(f"Saving step {step}. Ctrl-C now would exit at once.")
            await self.checkpoint()
        is_saved = self._checkpointed == step
        if self._config.checkpoint_every and not is_saved:
            logger.warning(
                f"the steps after {self._checkpointed} could not be saved in a checkpoint"
            )
        elif is_saved and not is_exported:
            logger.info(f"Step {step} is saved. To go on, run again with --out {self._folder.path}")
        if is_exported or not self._guard.is_between_steps or trainer.failure.done():
            return
        if trainer.calls and is_saved:
            await asyncio.wait(trainer.calls, timeout=_EXPORT_PATIENCE_S)
        if trainer.calls and is_saved:
            return logger.info(
                f"The trainer is busy; to write model/, run again with --steps {step}."
            )
        try:
            await self.export()
        except RunError as error:
            logger.warning(f"the model could not be written: {error}")

    async def _write(self) -> None:
        """A checkpoint that fails costs a warning. A lost trainer is for others to notice."""
        loop, checkpoints, progress = self._loop, self._folder.checkpoints, self._loop.progress
        line = finite(loop.recorder.metrics[-1])
        earlier = [version for version in loop.meshes.versions.kept if version < progress.step]
        with suppress(RunError):
            try:
                try:
                    updates, files = await self._trainer.save(draft := checkpoints.draft(), earlier)
                finally:
                    self._guard.lock.release()
                written = Checkpoint(draft, progress, updates, earlier, self._folder.identity, line)
                await asyncio.to_thread(self._commit, written, files)
                self._checkpointed = progress.step
            except OSError as error:
                logger.warning(
                    f"the checkpoint of step {progress.step} could not be written: {error}"
                )
                await asyncio.to_thread(checkpoints.drop_drafts)

    def _commit(self, written: Checkpoint, files: Files) -> None:
        self._folder.sync()  # a checkpoint must never be ahead of the logs
        self._folder.checkpoints.commit(written, files, self._config.checkpoints_kept)
