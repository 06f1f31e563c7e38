"""The folder checkpoints/: add one atomically, keep the last few, find the newest whole one."""

import json
import logging
import re
import shutil
import uuid
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import accumulate, compress
from pathlib import Path
from typing import Any

import numpy as np

from rlmesh.durable import replace_text, set_aside, sync
from rlmesh.errors import ConfigError, describe_error
from rlmesh.types import DrawnGroup, Metrics, Progress, Streaks

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
STREAKS_FILES = "streaks-*.npz"
Files = dict[str, list[int]]  # each file's size and CRC-32, by its name
_OPENING_BYTES = 1 << 30  # of a checkpoint, the most that a driver reads itself


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's folder, and what its state.json says."""

    path: Path
    progress: Progress
    updates: int  # how many optimizer steps were made
    versions: list[int]  # the earlier versions of the weights that it also holds, for staleness
    identity: dict[str, Any]  # of its run
    metrics: Metrics  # its step's line
    # The files of which only the size has been checked. The trainer's ranks must read them.
    unchecked: Files = field(default_factory=dict)


class _DamagedError(Exception):
    """A checkpoint's files are not as they were written."""


class DamagedCheckpointError(ConfigError):
    """A folder that was opened as a checkpoint is none, or is not as it was written."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)
        self.path = path
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.path} is no checkpoint, or a damaged one: {self.cause}"


def checksum(file: Path) -> list[int]:
    """Return a file's size and CRC-32."""
    size = 0
    crc = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 24):
            size += len(block)
            crc = zlib.crc32(block, crc)
    return [size, crc]


def changed_files(folder: Path, files: Files) -> list[str]:
    """Read the files, and return the names of those that differ or cannot be read."""

    def has_changed(name: str) -> bool:
        try:
            return checksum(folder / name) != files[name]
        except OSError:
            return True

    with ThreadPoolExecutor() as threads:
        return list(compress(files, threads.map(has_changed, files)))


def check_format(path: Path, version: Any) -> None:
    """Raise ConfigError unless this rlmesh can read that version of the format."""
    if version != FORMAT_VERSION:
        raise ConfigError(
            f"{path} has format version {version!r:.20}, and this rlmesh reads {FORMAT_VERSION}; "
            "upgrade rlmesh"
        )


class Checkpoints:
    """The checkpoints of one run folder."""

    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / "checkpoints"
        self._reported: dict[Path, str] = {}  # the damage of those that are not yet set aside

    def paths(self) -> list[Path]:
        """Return the checkpoints' folders, oldest first, without checking them."""
        found = (p for p in self.folder.glob("step-*") if re.fullmatch(r"step-[0-9]+", p.name))
        return sorted(found, key=_step_of)

    def steps(self) -> list[int]:
        """Return the checkpoints' steps, oldest first, without checking them."""
        return list(map(_step_of, self.paths()))

    def newest(self) -> Checkpoint | None:
        """Return the newest undamaged checkpoint, or None if there is no checkpoint at all.

        A large one has `unchecked` files. Newer ones that are damaged are renamed, with a warning.
        If all are damaged, this changes nothing and raises ConfigError.
        """
        damaged: dict[Path, _DamagedError] = {}
        for path in reversed(self.paths()):
            try:
                if path in self._reported:
                    raise _DamagedError(self._reported[path])
                checkpoint = _read(path, is_partial=True)
                if path.name != f"step-{checkpoint.progress.step}":
                    raise _DamagedError("state.json has changed")
            except _DamagedError as damage:
                damaged[path] = damage
                continue
            for other, cause in damaged.items():
                aside = set_aside(other, "damaged")
                self._reported.pop(other, None)
                logger.warning(
                    f"{other} is damaged ({cause}) and is now {aside.name}; using {path.name}"
                )
            return checkpoint
        if damaged:
            causes = "; ".join(f"{path.name}: {cause}" for path, cause in damaged.items())
            raise ConfigError(f"every checkpoint in {self.folder} is damaged ({causes})")
        return None

    def report(self, damage: DamagedCheckpointError) -> None:
        """Have `newest` pass over a checkpoint whose `unchecked` files have proved damaged."""
        self._reported[damage.path] = damage.cause

    def new_draft(self) -> Path:
        """Create a hidden folder to write a checkpoint in, and return it.

        Its name is random, as the ranks of a killed run may still be writing in theirs.
        """
        path = self.folder / f".draft-{uuid.uuid4().hex}"
        path.mkdir(parents=True)
        return path

    def drop_drafts(self) -> None:
        """Delete every hidden folder of an unfinished or a discarded checkpoint."""
        for path in self.folder.glob(".draft-*"):
            shutil.rmtree(path, ignore_errors=True)

    def commit(self, draft: Checkpoint, files: Files) -> None:
        """Make a draft a checkpoint in one rename."""
        write_state(draft, files)
        draft.path.rename(self.folder / f"step-{draft.progress.step}")
        sync(self.folder)

    def prune(self, num_kept: int, also_kept: int | None = None) -> None:
        """Delete all but the last `num_kept` checkpoints and that of the step `also_kept`."""
        for old in self.paths()[:-num_kept]:
            if _step_of(old) != also_kept:  # hidden first, so that none is ever half there
                old.rename(self.folder / f".draft-{uuid.uuid4().hex}")
        self.drop_drafts()


def write_state(draft: Checkpoint, files: Files) -> None:
    """Add the streaks and state.json to a folder with the tensors, and wait for the disk."""
    all_streaks = draft.progress.streaks
    for streaks in all_streaks:
        file = _streaks_file(draft.path, streaks.task)
        np.savez(file, values=streaks.values)
        sync(file)
        files = files | {file.name: checksum(file)}
    state = {
        **draft.progress._asdict(),
        "streaks": [{"task": streaks.task, "key": streaks.key} for streaks in all_streaks],
        "unfinished": [group._asdict() for group in draft.progress.unfinished],
        "updates": draft.updates,
        "versions": draft.versions,
        "identity": draft.identity,
        "metrics": draft.metrics,
        "files": files,
    }
    record = {"format_version": FORMAT_VERSION, "state": state, "crc32": _crc(state)}
    replace_text(draft.path / "state.json", json.dumps(record, indent=1) + "\n")
    sync(draft.path)


def read_checkpoint(path: Path, is_partial: bool = False) -> Checkpoint:
    """Open a checkpoint of any name, or raise ConfigError.

    Every byte is checked, unless `is_partial` lets a large one have `unchecked` files.
    """
    try:
        return _read(path, is_partial)
    except _DamagedError as damage:
        raise DamagedCheckpointError(path, str(damage)) from None


def _step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def _streaks_file(folder: Path, task: int) -> Path:
    return folder / STREAKS_FILES.replace("*", str(task))


def _read_streaks(folder: Path, task: int, key: str) -> Streaks:
    with np.load(_streaks_file(folder, task)) as arrays:
        return Streaks(task, key, arrays["values"])


def _crc(state: Any) -> int:
    return zlib.crc32(json.dumps(state, sort_keys=True).encode())


def _left_to_ranks(files: Files) -> Files:
    """Return the files of tensors that come after the first `_OPENING_BYTES`."""
    names = sorted(name for name in files if name.endswith(".safetensors"))
    ends = accumulate(files[name][0] for name in names)
    return {
        name: files[name] for name, end in zip(names, ends, strict=True) if end > _OPENING_BYTES
    }


def _read(path: Path, is_partial: bool) -> Checkpoint:
    """Read a checkpoint's state, and check its files against it, or raise _DamagedError."""
    try:
        record = json.loads((path / "state.json").read_bytes())
        check_format(path, record["format_version"])
        state = record["state"]
        if record["crc32"] != _crc(state):
            raise _DamagedError("state.json has changed")
        listed = (*path.glob("*.safetensors"), *path.glob(STREAKS_FILES))
        present = {file.name: file for file in listed if file.is_file()}
        files = state["files"]
        if mismatched := present.keys() ^ files.keys():
            name = min(mismatched)
            raise _DamagedError(f"{name} is {'foreign' if name in present else 'missing'}")
        unchecked = _left_to_ranks(files) if is_partial else {}
        resized = [name for name, file in present.items() if file.stat().st_size != files[name][0]]
        own_files = {name: files[name] for name in files if name not in unchecked}
        if changed := resized or changed_files(path, own_files):
            raise _DamagedError(f"{changed[0]} has changed")
        streaks = tuple(_read_streaks(path, **one) for one in state.get("streaks", ()))
        unfinished = tuple(DrawnGroup(**one) for one in state.get("unfinished", ()))
        position = tuple(state["position"])
        progress = Progress(state["step"], position, state["idle_steps"], streaks, unfinished)
        return Checkpoint(
            path=path,
            progress=progress,
            updates=state["updates"],
            versions=state["versions"],
            identity=state["identity"],
            metrics=state["metrics"],
            unchecked=unchecked,
        )
    except ConfigError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _DamagedError(describe_error(error)) from None
