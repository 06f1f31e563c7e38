"""The run folder. docs/run-folder.md describes its format."""

import fcntl
import json
import math
import os
import shutil
from collections.abc import Sequence, Sized
from dataclasses import fields, is_dataclass
from datetime import datetime
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import Any

from rlmesh.config.schema import Config
from rlmesh.config.task import Task
from rlmesh.contracts import Episode, Metrics
from rlmesh.errors import ConfigError

FORMAT_VERSION = 1
_BEFORE_TRAINING = {"config.json", "metrics.jsonl", "episodes.jsonl", "logs"}
_PACKAGES = (
    "rlmesh",
    "torch",
    "triton",
    "vllm",
    "torchmonarch",
    "torchstore",
    "transformers",
    "renderers",
)
_EPISODE_KEYS = (
    "task",
    "row",
    "group",
    "episode",
    "version",
    "completion",
    "finish",
    "rewards",
    "reward",
    "advantage",
)


def episode_lines(step: int, episodes: Sequence[Episode]) -> list[dict[str, Any]]:
    """One for each sequence. Only an episode's first has its messages."""
    lines = []
    for episode in episodes:
        shared = {"step": step} | {key: getattr(episode, key) for key in _EPISODE_KEYS}
        for number, sequence in enumerate(episode.sequences):
            lines.append(shared | {"sequence": number, **sequence._asdict()})
            if number == 0:
                lines[-1] |= {
                    "messages": episode.messages,
                    "prompt_messages": episode.prompt_messages,
                }
    return lines


def as_json(value: Any) -> Any:
    """A config as plain data. A function stands as its name, and a list of rows as their number."""
    if isinstance(value, Task):
        tables = {name: getattr(value, name) for name in ("data", "eval_data")}
        counted = {
            name: f"{len(rows)} rows"
            for name, rows in tables.items()
            if isinstance(rows, Sized) and not isinstance(rows, str)
        }
        return {f.name: as_json(counted.get(f.name, getattr(value, f.name))) for f in fields(value)}
    if is_dataclass(value):
        return {field.name: as_json(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    return (
        os.fspath(value)
        if isinstance(value, os.PathLike)
        else getattr(value, "__name__", repr(value))
    )


def check_unused(out: str | Path | None) -> None:
    """A folder may be used again if its run ended before a single step."""
    if out is None or not (path := Path(out).expanduser()).exists():
        return
    if path.is_dir():
        sizes = {file.name: file.stat().st_size for file in path.iterdir()}
        ours = sizes.keys() - {"report.html", "tensorboard", "wandb"} == _BEFORE_TRAINING
        if not sizes or (ours and not sizes["episodes.jsonl"]):
            return
    raise ConfigError(f"out={str(out)!r} exists and is not an empty folder; choose another")


class RunFolder:
    def __init__(self, config: Config) -> None:
        """Claim `config.out`, or a new folder under outputs/, and write config.json."""
        try:
            self.path = self._claim(config).resolve()
            (self.path / "logs").mkdir(exist_ok=True)
            self._lock = (self.path / "episodes.jsonl").open("a")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"out={str(config.out)!r} is in use by another run") from None
        except OSError as error:
            raise ConfigError(
                f"cannot create the run folder {error.filename}: {error.strerror}"
            ) from None
        record = {
            "format_version": FORMAT_VERSION,
            "config": as_json(config) | {"out": str(self.path)},
            "packages": {name: _version(name) for name in _PACKAGES},
        }
        (self.path / "config.json").write_text(json.dumps(record, indent=2) + "\n")
        (self.path / "metrics.jsonl").write_bytes(b"")
        self._last_line: tuple[Any, int] | None = None  # its step, and where it starts

    @staticmethod
    def _claim(config: Config) -> Path:
        if config.out is not None:
            (path := Path(config.out).expanduser()).mkdir(parents=True, exist_ok=True)
            return path
        stem = f"{config.name}-{datetime.now():%Y%m%d-%H%M%S}"
        paths = (Path("outputs", stem + (f"-{n}" if n > 1 else "")) for n in count(1))
        Path("outputs").mkdir(exist_ok=True)
        while True:
            try:
                (path := next(paths)).mkdir()
                return path
            except FileExistsError:
                continue

    def close(self) -> None:
        for name in (".model.new", ".adapter.new"):  # of an interrupted export
            shutil.rmtree(self.path / name, ignore_errors=True)
        self._lock.close()

    def write_metrics(self, metrics: Metrics) -> None:
        """Add a step's line, or rewrite it if it is the last one."""
        finite = {k: None if v is None or not math.isfinite(v) else v for k, v in metrics.items()}
        with (self.path / "metrics.jsonl").open("r+b") as file:
            if self._last_line is None or self._last_line[0] != metrics["step"]:
                self._last_line = metrics["step"], file.seek(0, os.SEEK_END)
            file.seek(self._last_line[1])
            file.write(json.dumps(finite).encode() + b"\n")
            file.truncate()

    def write_episodes(self, lines: Sequence[dict[str, Any]]) -> None:
        with (self.path / "episodes.jsonl").open("a") as file:
            file.write("".join(json.dumps(line, default=str) + "\n" for line in lines))


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
