"""The folder checkpoints/: add one atomically, keep the last few, find the newest whole one."""

import json
import logging
import re
import shutil
import uuid
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlmesh.durable import replace_text, set_aside, sync
from rlmesh.errors import ConfigError
from rlmesh.types import Metrics, Progress

logger = logging.getLogger(__name__)


FORMAT_VERSION = 1
Files = dict[str, list[int]]  # by name: the size and the CRC-32


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    progress: Progress
    updates: int  # Adam's steps
    versions: list[int]  # those before the masters' own that it holds
    identity: dict[str, Any]  # of its run
    metrics: Metrics  # its step's line


class _DamagedError(Exception):
    pass


def checksum(file: Path) -> list[int]:
    size = crc = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 24):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return [size, crc]


def check_format(path: Path, version: Any) -> None:
    if version != FORMAT_VERSION:
        raise ConfigError(
            f"{path} has format version {version!r:.20}, and this rlmesh reads {FORMAT_VERSION}; "
            "upgrade rlmesh"
        )


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self.folder = run / "checkpoints"

    def paths(self) -> list[Path]:
        """Oldest first."""
        found = (p for p in self.folder.glob("step-*") if re.fullmatch(r"step-[0-9]+", p.name))
        return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))

    def newest(self) -> Checkpoint | None:
        """Every byte is checked. Damaged ones are set aside if an older one can stand in."""
        damaged: dict[Path, _DamagedError] = {}
        for path in reversed(self.paths()):
            try:
                checkpoint = _read(path)
                if path.name != f"step-{checkpoint.progress.step}":
                    raise _DamagedError("state.json has changed")
            except _DamagedError as damage:
                damaged[path] = damage
                continue
            for other, why in damaged.items():
                aside = set_aside(other, "damaged")
                logger.warning(
                    f"{other} is damaged ({why}) and is now {aside.name}; using {path.name}"
                )
            return checkpoint
        if damaged:
            causes = "; ".join(f"{path.name}: {why}" for path, why in damaged.items())
            raise ConfigError(f"every checkpoint in {self.folder} is damaged ({causes})")
        return None

    def draft(self) -> Path:
        """A hidden folder to write in. A killed run's ranks may still be writing in theirs."""
        (path := self.folder / f".draft-{uuid.uuid4().hex}").mkdir(parents=True)
        return path

    def drop_drafts(self) -> None:
        for path in self.folder.glob(".draft-*"):
            shutil.rmtree(path, ignore_errors=True)

    def commit(self, draft: Checkpoint, files: Files, num_kept: int) -> None:
        write_state(draft, files)
        draft.path.rename(self.folder / f"step-{draft.progress.step}")
        sync(self.folder)
        for old in self.paths()[:-num_kept]:  # hidden first, so that none is ever half there
            old.rename(self.folder / f".draft-{uuid.uuid4().hex}")
        self.drop_drafts()


def write_state(draft: Checkpoint, files: Files) -> None:
    """Complete a folder whose tensors have been written."""
    state = {
        **draft.progress._asdict(),
        "updates": draft.updates,
        "versions": draft.versions,
        "identity": draft.identity,
        "metrics": draft.metrics,
        "files": files,
    }
    record = {"format_version": FORMAT_VERSION, "state": state, "crc32": _crc(state)}
    replace_text(draft.path / "state.json", json.dumps(record, indent=1) + "\n")
    sync(draft.path)


def read_checkpoint(path: Path) -> Checkpoint:
    """Open a checkpoint of any name, with every byte checked, or raise ConfigError."""
    try:
        return _read(path)
    except _DamagedError as damage:
        raise ConfigError(f"{path} is no checkpoint, or a damaged one: {damage}") from None


def _crc(state: Any) -> int:
    return zlib.crc32(json.dumps(state, sort_keys=True).encode())


def _read(path: Path) -> Checkpoint:
    try:
        record = json.loads((path / "state.json").read_bytes())
        check_format(path, record["format_version"])
        state = record["state"]
        if record["crc32"] != _crc(state):
            raise _DamagedError("state.json has changed")
        present = {file.name: file for file in path.glob("*.safetensors") if file.is_file()}
        if odd := present.keys() ^ state["files"].keys():
            raise _DamagedError(f"{min(odd)} is {'foreign' if min(odd) in present else 'missing'}")
        with ThreadPoolExecutor() as threads:
            for name, found in zip(present, threads.map(checksum, present.values()), strict=True):
                if found != state["files"][name]:
                    raise _DamagedError(f"{name} has changed")
        progress = Progress(state["step"], tuple(state["position"]), state["idle_steps"])
        rest = (state[key] for key in ("updates", "versions", "identity", "metrics"))
        return Checkpoint(path, progress, *rest)
    except ConfigError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _DamagedError(f"{type(error).__name__}: {error}") from None
