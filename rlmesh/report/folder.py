"""The run folder. docs/run-folder.md describes its format."""

import fcntl
import json
import math
import os
import re
import shutil
from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from datetime import datetime
from importlib import metadata
from itertools import count, groupby
from pathlib import Path
from typing import IO, Any

from rlmesh.config.record import as_json, differences
from rlmesh.config.schema import Config
from rlmesh.contracts import Episode, Image, Metrics
from rlmesh.errors import ConfigError
from rlmesh.report.checkpoints import FORMAT_VERSION, Checkpoint, Checkpoints, check_format
from rlmesh.report.durable import replace_text, sync
from rlmesh.report.progress import say, warn

_BEFORE_TRAINING = {
    *("config.json", "metrics.jsonl", "episodes.jsonl", "scaling.jsonl", "report.html"),
    *(".config.json.new", ".report.html.new", "logs", "tensorboard", "wandb"),
}
_STEP = re.compile(rb'\{"step": ([0-9]+)')  # how each line of both logs begins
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
    "verdicts",
    "reward",
    "advantage",
)


def episode_lines(step: int, episodes: Sequence[Episode]) -> list[dict[str, Any]]:
    """One for each sequence. Only an episode's first has its messages and images."""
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
            if number == 0 and episode.images:
                lines[-1]["images"] = [_listed(i, episode.episode == 0) for i in episode.images]
    return lines


def _listed(image: Image, with_thumbnail: bool) -> dict[str, str]:
    line = {"name": image.name, "sha256": image.digest}
    return line | ({"thumbnail": b64encode(image.thumbnail).decode()} if with_thumbnail else {})


def check_out(out: str | Path | None) -> None:
    """It must be new, empty, or the folder of a run that has ended. This changes nothing."""
    if out is None or not (path := Path(out).expanduser()).exists():
        return
    if path.is_dir() and not any(path.iterdir()):
        return
    if not (path / "episodes.jsonl").is_file() and not Checkpoints(path).paths():
        raise ConfigError(f"out={str(out)!r} exists and is not an empty folder or a run's")
    with suppress(FileNotFoundError), (path / "episodes.jsonl").open("rb") as file:
        _lock(file, out, fcntl.LOCK_SH)


def _lock(file: IO[bytes], out: str | Path | None, kind: int) -> None:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ConfigError(f"out={str(out)!r} is in use by another run") from None


class RunFolder:
    def __init__(self, config: Config, identity: dict[str, Any]) -> None:
        """Claim `config.out`, or a new folder under outputs/. One that is refused is unchanged."""
        self.identity, self._last_line = identity, (-1, 0)  # its step, and where it starts
        with ExitStack() as stack:
            try:
                self.path = self._claim(config).resolve()
                self._held = stack.enter_context((self.path / "episodes.jsonl").open("ab"))
                _lock(self._held, config.out, fcntl.LOCK_EX)
                self.checkpoints = Checkpoints(self.path)
                earlier, self.first_checkpoint = self._earlier_run()
                self._write_config(config, earlier)
                (self.path / "logs").mkdir(exist_ok=True)
                (self.path / "metrics.jsonl").open("a" if self.first_checkpoint else "w").close()
            except OSError as error:
                raise ConfigError(
                    f"cannot create the run folder {error.filename}: {error.strerror}"
                ) from None
            stack.pop_all()
        self._tidy()

    def close(self) -> None:
        self._tidy()
        self._held.close()

    def rewind(self, step: int, on_step: Callable[[int, Iterator[Any]], None]) -> list[Metrics]:
        """Cut both logs after `step`. `on_step` is shown each step's episodes that stay."""
        with (self.path / "episodes.jsonl").open("r+b") as file:
            for number, lines in groupby(_up_to(step, file), key=lambda line: line[0]):
                with suppress(ValueError, LookupError, TypeError, AttributeError):
                    on_step(number, (json.loads(text) for _, text in lines))
        metrics, self._last_line = [], (-1, 0)
        with (self.path / "metrics.jsonl").open("r+b") as file:
            for number, text in _up_to(step, file):
                with suppress(ValueError):
                    metrics.append(json.loads(text))
                    self._last_line = number, file.tell() - len(text)
        return metrics

    def write_metrics(self, metrics: Metrics) -> None:
        """Add a step's line, or rewrite it if it is the last one."""
        with (self.path / "metrics.jsonl").open("r+b") as file:
            if self._last_line[0] != metrics["step"]:
                self._last_line = int(metrics["step"] or 0), file.seek(0, os.SEEK_END)
            file.seek(self._last_line[1])
            file.write(json.dumps(finite(metrics)).encode() + b"\n")
            file.truncate()

    def write_episodes(self, lines: Sequence[dict[str, Any]]) -> None:
        with (self.path / "episodes.jsonl").open("a") as file:
            file.write("".join(json.dumps(line, default=str) + "\n" for line in lines))

    def write_scaling(self, event: dict[str, Any]) -> None:
        with (self.path / "scaling.jsonl").open("a") as file:
            file.write(json.dumps(event) + "\n")

    def sync(self) -> None:
        for name in ("episodes.jsonl", "metrics.jsonl", "."):
            sync(self.path / name)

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

    def _earlier_run(self) -> tuple[dict[str, Any] | None, Checkpoint | None]:
        """Its config.json and its newest checkpoint. One that trained nothing does not count."""
        file, has_episodes = self.path / "config.json", self._held.tell() > 0
        is_untrained = (
            not has_episodes and {p.name for p in self.path.iterdir()} <= _BEFORE_TRAINING
        )
        if is_untrained and not file.exists():
            return None, None
        try:
            record = json.loads(file.read_bytes())
            version, identity = record["format_version"], dict(record["identity"])
            record["resumes"] = list(record["resumes"])
        except (OSError, ValueError, KeyError, TypeError):
            raise ConfigError(f"{self.path} is no run's folder, or {file} is damaged") from None
        check_format(self.path, version)
        if is_untrained:
            return None, None
        self._check_identity(identity, self.path)
        for name in ("model", "adapter"):  # an export was killed between its two renames
            if (old := self.path / f".{name}.old").exists() and not (self.path / name).exists():
                old.rename(self.path / name)
        if checkpoint := self.checkpoints.newest():
            self._check_identity(checkpoint.identity, checkpoint.path)
        elif has_episodes and (self.path / "model").exists():
            raise ConfigError(
                f"{self.path} has a trained model and no checkpoint to go on from; choose another "
                f"out, with model={str(self.path / 'model')!r} to start from those weights"
            )
        elif has_episodes:
            warn(f"{self.path} has no checkpoint yet, so its run starts again")
        return record, checkpoint

    def _check_identity(self, theirs: dict[str, Any], where: Path) -> None:
        for name, (old, new) in differences(theirs, self.identity).items():
            raise ConfigError(
                f"{where} belongs to another run: its {name} is {old!r:.80}, and this one's is "
                f"{new!r:.80}; put that back to resume, or choose another out"
            )

    def _write_config(self, config: Config, earlier: dict[str, Any] | None) -> None:
        record = {
            "format_version": FORMAT_VERSION,
            "config": as_json(config) | {"out": str(self.path)},
            "packages": package_versions(),
            "identity": self.identity,
            "resumes": [],
        }
        if earlier is not None:
            step = self.first_checkpoint.progress.step if self.first_checkpoint else 0
            changed = differences(earlier.get("config"), record["config"])
            changed |= differences(earlier.get("packages"), record["packages"], "packages")
            record["resumes"] = [*earlier["resumes"], {"step": step, "changed": changed}]
            listed = [f"{name}={new} (was {old})" for name, (old, new) in changed.items()]
            say(", with ".join(filter(None, [f"Resuming after step {step}", ", ".join(listed)])))
        replace_text(self.path / "config.json", json.dumps(record, indent=2) + "\n")

    def _tidy(self) -> None:
        """Remove what was left half written."""
        self.checkpoints.drop_drafts()
        for name in (".model.new", ".adapter.new"):
            shutil.rmtree(self.path / name, ignore_errors=True)


def finite(metrics: Metrics) -> Metrics:
    return {k: None if v is None or not math.isfinite(v) else v for k, v in metrics.items()}


def _up_to(step: int, file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """A log's whole lines up to `step`, with their steps. At its end it cuts off the rest."""
    end = 0
    for text in file:
        found = _STEP.match(text)
        if not text.endswith(b"\n") or (found and int(found[1]) > step):
            break
        end += len(text)
        if found:
            yield int(found[1]), text
    file.truncate(end)


def package_versions() -> dict[str, str | None]:
    return {name: _version(name) for name in _PACKAGES}


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
