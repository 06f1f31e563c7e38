"""The logs of episodes: written beside the event loop, and read by seeking, as they are huge."""

import json
import os
import re
import sys
from base64 import b64encode
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import msgspec
import pydantic

from rlmesh.durable import sync
from rlmesh.samples import ArrayEpisode
from rlmesh.steps import EvaluatedSet
from rlmesh.types import Episode, Image

LINE_START = re.compile(rb'\{"step": ([0-9]+)')  # of each line of this log and of metrics.jsonl


class EpisodeLog:
    """Its lines are in the order of their steps. One thread writes them, in the order given."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self._writer = ThreadPoolExecutor(1)
        self._writes: deque[Future[None]] = deque(maxlen=2)
        self._error: OSError | None = None

    def append(self, step: int, episodes: Sequence[ArrayEpisode]) -> None:
        """Begin to write a step's episodes. `flush` or `catch_up` raises if that fails."""
        lines = _training_lines(step, deque(episodes))
        self._writes.append(self._writer.submit(self._write, lines))

    def write_evaluation(self, step: int, sets: Sequence[EvaluatedSet]) -> None:
        """Put an evaluation's episodes in place of any from `step` on, and wait for the disk."""
        self.cut_after(step - 1)
        if any(evaluated.episodes for evaluated in sets):
            self._writes.append(self._writer.submit(self._write, _evaluation_lines(step, sets)))
            self.flush()
            sync(self.file)

    def catch_up(self) -> None:
        """Wait until at most one step is unwritten, so that a slow disk cannot fill the memory."""
        self._wait(list(self._writes)[:-1])

    def flush(self) -> None:
        self._wait(list(self._writes))

    def close(self) -> None:
        self._writer.shutdown()

    def cut_after(self, step: int) -> None:
        """Drop the lines of later steps, and a last line that a kill has left unfinished."""
        wait(self._writes)
        self._writes.clear()
        self._error = None
        with suppress(FileNotFoundError), self.file.open("r+b") as file:
            file.truncate(_start_of(file, step + 1))

    def lines_of(self, step: int) -> Iterator[dict[str, Any]]:
        with self.file.open("rb") as file:
            file.seek(_start_of(file, step))
            for text in file:
                if found := LINE_START.match(text):
                    if int(found[1]) != step:
                        return
                    yield json.loads(text)

    def _wait(self, writes: list[Future[None]]) -> None:
        for write in writes:
            write.result()
        if self._error is not None:
            raise self._error

    def _write(self, lines: Iterable[bytes]) -> None:
        """Add the lines to the file. After a failure, nothing more is written."""
        if self._error is not None:
            return
        try:
            with self.file.open("ab") as file:
                file.writelines(lines)
        except OSError as error:
            self._error = error


def first_line(step: int, episode: Episode) -> dict[str, Any]:
    """Return an episode's first line without its tokens. It alone has the messages and images."""
    line = _line(step, episode, 0)
    line |= {"messages": episode.messages, "prompt_messages": episode.prompt_messages}
    if episode.result is not None:
        line["result"] = _as_json(episode.result)
    if episode.images:
        line["images"] = [_listed(image, episode.episode == 0) for image in episode.images]
    return line


def _as_json(result: Any) -> Any:
    """Return an episode's result as JSON data that is the same in every run.

    An unknown object is written as its type, since its text may hold its address.
    """

    def simpler(value: Any) -> Any:
        if isinstance(value, pydantic.BaseModel):
            return dict(value)
        return value.tolist() if hasattr(value, "tolist") else f"<{type(value).__name__}>"

    if isinstance(result, str):
        return result
    try:
        return json.loads(msgspec.json.encode(result, enc_hook=simpler, order="deterministic"))
    except (TypeError, ValueError, RecursionError):  # such as a tuple as a key, or a cycle
        return f"<{type(result).__name__}>"


def _line(step: int, episode: Episode, sequence: int) -> dict[str, Any]:
    return {
        "step": step,
        "task": episode.task,
        "row": episode.row,
        "group": episode.group,
        "episode": episode.episode,
        "version": episode.version,
        "completion": episode.completion,
        "finish": episode.finish,
        "rewards": episode.rewards,
        "verdicts": episode.verdicts,
        "extras": episode.extras,
        "errors": episode.errors,
        "reward": episode.reward,
        "advantage": episode.advantage,
        "sequence": sequence,
    }


def _training_lines(step: int, episodes: deque[ArrayEpisode]) -> Iterator[bytes]:
    """Yield the episodes' lines, and let each episode go once it is written."""
    while episodes:
        episode = episodes.popleft()
        for number, sample in enumerate(episode.samples):
            line = _line(step, episode, number) if number else first_line(step, episode)
            if episode.cuts:
                line["versions"] = [None if v < 0 else v for v in sample.versions.tolist()]
            yield _encoded(line, sample.tokens.tolist(), sample.logprobs.tolist())


def _evaluation_lines(step: int, sets: Sequence[EvaluatedSet]) -> Iterator[bytes]:
    for evaluated in sets:
        for episode in evaluated.episodes:
            assert episode.row is not None
            first = first_line(step, episode) | {"answers": evaluated.answers.get(episode.row, {})}
            for number, (tokens, logprobs) in enumerate(episode.sequences):
                line = _line(step, episode, number) if number else first
                yield _encoded(line | {"set": evaluated.name}, tokens, logprobs)


def _encoded(line: dict[str, Any], tokens: list[int], logprobs: list[float | None]) -> bytes:
    # msgspec writes numbers ten times as fast as json, and NaN as null. It refuses the lone
    # surrogates that the texts may hold.
    texts = json.dumps(line, default=str).encode()
    arrays = msgspec.json.encode({"tokens": tokens, "logprobs": logprobs})
    return b"%b, %b\n" % (texts[:-1], arrays[1:])


def _listed(image: Image, with_thumbnail: bool) -> dict[str, str]:
    line = {"name": image.name, "sha256": image.digest}
    return line | ({"thumbnail": b64encode(image.thumbnail).decode()} if with_thumbnail else {})


def _start_of(file: IO[bytes], step: int) -> int:
    """Return the offset of the first line of this step or a later one, or where whole lines end."""

    def first_line_from(offset: int) -> tuple[int, int]:
        """Return the step and the offset of the first line that begins at `offset` or later."""
        file.seek(max(offset - 1, 0))
        if offset:
            file.readline()
        while True:
            start = file.tell()
            text = file.readline()
            if not text.endswith(b"\n"):
                return sys.maxsize, start
            if found := LINE_START.match(text):
                return int(found[1]), start

    size = file.seek(0, os.SEEK_END)
    offset = bisect_left(range(size), step, key=lambda offset: first_line_from(offset)[0])
    return first_line_from(offset)[1]
