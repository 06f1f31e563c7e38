"""Save and load a session's state, in the format of a run's checkpoints."""

import asyncio
import shutil
import uuid
from pathlib import Path
from typing import Any

from rlmesh.config.record import differences
from rlmesh.durable import sync
from rlmesh.errors import ConfigError, RunError
from rlmesh.serving.trainer import TrainerMesh
from rlmesh.store.checkpoints import Checkpoint, read_checkpoint, write_state
from rlmesh.types import Progress


async def save_state(
    trainer: TrainerMesh, folder: Path, progress: Progress, identity: dict[str, Any]
) -> None:
    """Write the trainer's state to `folder`, whole or not at all.

    A folder that exists must be empty or hold an earlier state, which is then replaced.
    """
    check_replaceable(folder, (folder / "state.json").is_file(), "a saved state")
    draft = folder.with_name(f".{folder.name}.{uuid.uuid4().hex}")
    replaced = draft.with_name(f"{draft.name}.old")
    try:
        draft.mkdir(parents=True)
        await trainer.refresh()
        num_updates, files = await trainer.save(draft, [])
        checkpoint = Checkpoint(draft, progress, num_updates, [], identity, {})
        await asyncio.to_thread(write_state, checkpoint, files)
        if folder.exists():
            folder.rename(replaced)
        draft.rename(folder)
        sync(folder.parent)
        await asyncio.to_thread(shutil.rmtree, replaced, ignore_errors=True)
    except OSError as error:
        raise RunError(f"cannot write {folder}: {error}") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


async def read_state(folder: Path, identity: dict[str, Any]) -> Checkpoint:
    """Open a saved state or a run's checkpoint, if it is of the same model. The seed may differ."""
    checkpoint = await asyncio.to_thread(read_checkpoint, folder)
    without_seed = {key: value for key, value in identity.items() if key != "seed"}
    for name, (saved, present) in differences(checkpoint.identity, without_seed).items():
        raise ConfigError(
            f"{folder} was saved with {name}={saved!r}, and this session has {present!r}"
        )
    return checkpoint


def check_replaceable(folder: Path, is_ours: bool, kind: str) -> None:
    """Raise ConfigError if writing `folder` would destroy anything but an earlier one of `kind`."""
    if folder.exists() and not is_ours and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{folder} exists, and is neither an empty folder nor {kind}")
