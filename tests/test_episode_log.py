"""episodes.jsonl, which is written on a thread and searched by bisection."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlmesh.store.episode_log import EpisodeLog
from scripts.driver import lines
from tests import tiny


@given(
    counts=st.lists(st.integers(0, 4), max_size=6),
    kept=st.integers(0, 7),
    unfinished=st.sampled_from([b"", b'{"st', b'{"step": 1, "tokens": [1,']),
)
def test_a_cut_keeps_exactly_the_whole_lines_up_to_its_step(
    tmp_path_factory, counts, kept, unfinished
):
    (file := tmp_path_factory.mktemp("log") / "episodes.jsonl").touch()
    with closing(EpisodeLog(file)) as log:
        for step, count in enumerate(counts, start=1):
            text = '\n{"step": 0}'
            log.append(
                step, [tiny.array_episode([1] * (n + 2), completion=text) for n in range(count)]
            )
        log.flush()
        written = lines(file)
        file.write_bytes(file.read_bytes() + unfinished)
        log.cut_after(kept)
        assert len(written) == sum(counts)
        assert lines(file) == [line for line in written if line["step"] <= kept]
        assert list(log.lines_of(kept)) == [line for line in written if line["step"] == kept]


def test_a_logprob_reads_back_with_its_bits(tmp_path):
    episode = tiny.array_episode(range(200), completion="\ud83d")
    logprobs = episode.samples[0].logprobs
    logprobs[1:] = -np.exp(np.linspace(-80, 5, 199))
    with closing(EpisodeLog(tmp_path / "episodes.jsonl")) as log:
        log.append(1, [episode])
    [line] = lines(log.file)
    assert line["logprobs"] == [None, *logprobs[1:].tolist()]
    assert (line["tokens"], line["completion"]) == (list(range(200)), "\ud83d")


def test_a_write_that_fails_on_its_thread_is_raised():
    with closing(EpisodeLog(Path("/dev/full"))) as log:
        log.append(1, [tiny.array_episode([1, 2])])
        with pytest.raises(OSError, match="No space left"):
            log.flush()
