"""The folders that a session writes: its state, in the format of a checkpoint, and its model."""

import asyncio
import shutil
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from rlmesh.config.record import differences
from rlmesh.durable import sync
from rlmesh.errors import ConfigError, RunError
from rlmesh.models.hf.export import is_export
from rlmesh.models.hf.weights import CONFIG_FILES, INDEX_FILE
from rlmesh.serving.trainer import TrainerMesh
from rlmesh.store.checkpoints import STREAKS_FILES, Checkpoint, read_checkpoint, write_state
from rlmesh.types import Progress

# What a folder of each kind may have that the next one need not, and must not inherit.
_STATE_FILES = ("shard-*.safetensors", STREAKS_FILES)
_EXPORT_FILES = (*CONFIG_FILES, "model*.safetensors", INDEX_FILE, "adapter")


async def save_state(
    trainer: TrainerMesh, folder: Path, progress: Progress, identity: dict[str, Any]
) -> None:
    """Write the trainer's state to `folder`, which must be new, empty or an earlier state."""
    is_state = (folder / "state.json").is_file() and any(folder.glob(_STATE_FILES[0]))
    _check_replaceable(folder, is_state, "a saved state")
    async with _draft_of(folder, _STATE_FILES) as draft:
        await trainer.refresh()
        num_updates, files = await trainer.save(draft, [])
        checkpoint = Checkpoint(draft, progress, num_updates, [], identity, {})
        await asyncio.to_thread(write_state, checkpoint, files)


async def export_model(folder: Path, write: Callable[[Path], Awaitable[None]]) -> None:
    """Have `write` export a model for `folder`, which must be new, empty or an earlier export."""
    _check_replaceable(folder, is_export(folder), "an earlier export")
    async with _draft_of(folder, _EXPORT_FILES) as draft:
        await write(draft)


async def read_state(trainer: TrainerMesh, folder: Path, identity: dict[str, Any]) -> Checkpoint:
    """Open a saved state or a run's checkpoint, if it is of the same model. The seed may differ."""
    checkpoint = await asyncio.to_thread(read_checkpoint, folder, is_partial=True)
    without_seed = {key: value for key, value in identity.items() if key != "seed"}
    for name, (saved, present) in differences(checkpoint.identity, without_seed).items():
        raise ConfigError(
            f"{folder} was saved with {name}={saved!r}, and this session has {present!r}"
        )
    await trainer.check(checkpoint)
    return checkpoint


def _check_replaceable(folder: Path, is_ours: bool, kind: str) -> None:
    """Raise ConfigError unless `folder` is absent, empty or an earlier one of `kind`."""
    if folder.exists() and not is_ours and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{folder} exists, and is neither an empty folder nor {kind}")


@asynccontextmanager
async def _draft_of(folder: Path, own_files: Sequence[str]) -> AsyncIterator[Path]:
    """Yield an empty folder to write in, which takes the place of `folder` if nothing fails."""
    draft = folder.with_name(f".{folder.name}.{uuid.uuid4().hex}")
    try:
        draft.mkdir(parents=True)
        yield draft
        await asyncio.to_thread(_replace, folder, draft, own_files)
    except OSError as error:
        raise RunError(f"cannot write {folder}: {error}") from None
    finally:
        for leftover in (draft, draft.with_name(f".{draft.name}.new")):  # the latter an export's
            shutil.rmtree(leftover, ignore_errors=True)


def _replace(folder: Path, draft: Path, own_files: Sequence[str]) -> None:
    """Rename `draft` to `folder`, and keep what a user has added to an earlier `folder`.

    That is whatever matches no pattern of `own_files`, and has no namesake in `draft`.
    """
    earlier = draft.with_name(f"{draft.name}.old")
    if folder.exists():
        folder.rename(earlier)
    draft.rename(folder)
    if earlier.exists():
        for entry in list(earlier.iterdir()):
            if not any(map(entry.match, own_files)) and not (folder / entry.name).exists():
                entry.rename(folder / entry.name)
    sync(folder)
    sync(folder.parent)
    shutil.rmtree(earlier, ignore_errors=True)
