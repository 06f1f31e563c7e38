"""Sampled sequences as arrays: the public `Sample`, and episodes that are made of samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlmesh.errors import ConfigError
from rlmesh.types import Episode, Finish, Image, RequestOutput, Sampling, TokenSequence


@dataclass(frozen=True, kw_only=True)
class Origin:
    """How the generator drew a sample, which the trainer needs to repeat its numbers."""

    sampling: Sampling
    tokens: np.ndarray  # as the generator left them: the sample's own array, unless it is replaced
    first_sampled: int  # the position of the first token that was drawn
    logit_checksums: np.ndarray  # uint16, as long as `tokens`
    images: tuple[Image, ...] = ()
    other_tokens: int = 0  # sampled in the other sequences of its episode
    label: str = ""  # names it in errors
    cuts: tuple[tuple[int, int], ...] = ()  # each later version's first position, and that version

    def drawn_positions(self, tokens: np.ndarray) -> range:
        """Return the positions in `tokens` that this record covers. They end at the first edit."""
        length = min(len(tokens), len(self.tokens))
        differs = tokens[:length] != self.tokens[:length]
        return range(self.first_sampled, int(differs.argmax()) if differs.any() else length)


@dataclass(frozen=True, eq=False)
class Sample:
    """A prompt and its continuation. The tokens whose log-prob is not NaN are trained on.

    Args:
        tokens: The token ids, prompt included. They become an array of int32.
        logprobs: As many log-probs as tokens, and NaN where a token was not sampled. They become
            an array of fp32. Set one to NaN to leave its token out of the loss.
        text: The sampled text, without the end token and anything from a stop text on.
        finish: "stop" at an end token or a stop text, and "length" at `max_tokens`.
        version: The weights that sampled it, or in a partial rollout its first token. With None,
            the sample is taken for given data: `logprobs` only marks the tokens to train, and
            their importance ratio is 1.
        origin: The generator's own record, which `dataclasses.replace` carries along.
    """

    tokens: np.ndarray
    logprobs: np.ndarray = field(repr=False)
    text: str = ""
    finish: Finish = "stop"
    version: int | None = None
    origin: Origin | None = field(default=None, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        tokens = token_array(self.tokens, "a sample's tokens")
        try:
            logprobs = np.asarray(self.logprobs, np.float32)  # None becomes NaN
        except (TypeError, ValueError) as error:
            raise ConfigError(f"a sample's logprobs must be numbers: {error}") from None
        if logprobs.shape != tokens.shape:
            raise ConfigError(
                f"a sample has {len(tokens)} tokens and {logprobs.size} logprobs; give one for "
                "each token, and NaN for those of the prompt"
            )
        if not np.isnan(logprobs[0]):
            raise ConfigError("nothing predicts a sample's first token, so its logprob must be NaN")
        object.__setattr__(self, "tokens", tokens)
        object.__setattr__(self, "logprobs", logprobs)

    @staticmethod
    def from_tokens(prompt: ArrayLike, completion: ArrayLike) -> "Sample":
        """Make a sample of your own tokens, in which those of `completion` are trained on."""
        first = token_array(prompt, "prompt")
        second = token_array(completion, "completion")
        logprobs = np.concatenate([np.full(len(first), np.nan), np.zeros(len(second))])
        return Sample(np.concatenate([first, second]), logprobs)

    @property
    def mask(self) -> np.ndarray:
        """True at each token that is trained on."""
        return ~np.isnan(self.logprobs)

    @property
    def versions(self) -> np.ndarray:
        """The version that sampled each trained token, and -1 at the others."""
        versions = np.full(len(self.tokens), -1, np.int32)
        for position, version in version_starts(self):
            versions[position:] = version
        versions[~self.mask] = -1
        return versions

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Sample)
            and (self.text, self.finish, self.version) == (other.text, other.finish, other.version)
            and np.array_equal(self.tokens, other.tokens)
            and np.array_equal(self.logprobs, other.logprobs, equal_nan=True)
        )


def version_starts(sample: Sample) -> list[tuple[int, int]]:
    """Return the position from which each version sampled, and that version, oldest first."""
    if sample.version is None:
        return []
    return [(0, sample.version), *(sample.origin.cuts if sample.origin else ())]


def split_by_version(sample: Sample) -> list[Sample]:
    """Return a sample for each version that drew this one, with that version's log-probs alone."""
    if sample.origin is None or len(version_starts(sample)) <= 1:
        return [sample]
    origin = replace(sample.origin, cuts=())
    versions = sample.versions
    return [
        replace(
            sample,
            logprobs=np.where(versions == version, sample.logprobs, np.float32("nan")),
            version=version,
            origin=origin,
        )
        for _, version in version_starts(sample)
    ]


def token_array(tokens: Any, name: str) -> np.ndarray:
    """Return token ids as int32, or raise ConfigError. `name` says whose they are."""
    try:
        array = np.asarray(tokens)
    except ValueError:
        array = np.empty(0)
    if array.ndim != 1 or not array.size or array.dtype.kind not in "iu":
        hint = "; session.encode turns text into those" if isinstance(tokens, str) else ""
        raise ConfigError(f"{name} must be one or more token ids, not {tokens!r:.60}{hint}")
    if array.dtype != np.int32 and np.abs(array).max() > np.iinfo(np.int32).max:
        raise ConfigError(f"{name} must be token ids, and {np.abs(array).max()} is none")
    return array.astype(np.int32, copy=False)


def sample_of(
    prompt: np.ndarray,
    output: RequestOutput,
    sampling: Sampling,
    images: tuple[Image, ...] = (),
    earlier: Sample | None = None,
) -> Sample:
    """Join a prompt and the generator's output. The prompt may begin with an `earlier` sample."""
    logprobs = np.concatenate([np.full(len(prompt), np.nan, np.float32), output.logprobs])
    checksums = np.concatenate([np.zeros(len(prompt), np.uint16), output.logit_checksums])
    first_sampled = len(prompt)
    starts = [(len(prompt) + index, v) for index, v in ((0, output.version), *output.cuts)]
    if earlier is not None and earlier.origin is not None:
        first_sampled = earlier.origin.first_sampled
        logprobs[: len(earlier.tokens)] = earlier.logprobs
        checksums[: len(earlier.tokens)] = earlier.origin.logit_checksums
        starts = version_starts(earlier) + starts
    tokens = np.concatenate([prompt, output.tokens], dtype=np.int32)
    origin = Origin(
        sampling=sampling,
        tokens=tokens,
        first_sampled=first_sampled,
        logit_checksums=checksums,
        images=images,
        cuts=tuple(start for before, start in pairwise(starts) if start[1] != before[1]),
    )
    return Sample(tokens, logprobs, "", output.finish, starts[0][1], origin=origin)


def untruncated(sample: Sample) -> Sample:
    """Return a sample that the trainer scores at this one's temperature, without top-k or top-p."""
    assert sample.origin is not None
    sampling = Sampling(sample.origin.sampling.temperature)
    return replace(sample, origin=replace(sample.origin, sampling=sampling))


def is_left_out(episode: Episode) -> bool:
    """Tell whether an episode or a reward of it has failed. To have no reward is no failure."""
    has_failed = episode.finish == "error" or not episode.sampled_tokens
    return episode.reward is None and (has_failed or bool(episode.rewards))


@dataclass(frozen=True, kw_only=True)
class ArrayEpisode(Episode):
    """An episode as the driver holds it, with its tokens in `samples` and no `sequences`.

    Lists would take seven times the memory, and for the same reason `raw_completion` is decoded
    only when it is needed. Users' code gets `with_lists` of it, and so does a process that
    unpickles it.
    """

    sequences: list[TokenSequence] = field(default_factory=list, repr=False)
    samples: Sequence[Sample] = field(repr=False)
    num_sampled: int
    num_drafted: int = field(default=0, compare=False)  # these two may depend on timing
    num_accepted: int = field(default=0, compare=False)
    decode_last_turn: Callable[[], str] = field(default=str, repr=False, compare=False)

    @property
    def tokens(self) -> list[int]:
        return self.samples[-1].tokens.tolist()

    @property
    def sampled_tokens(self) -> int:
        return self.num_sampled

    def __reduce__(self) -> tuple[Any, ...]:
        values = {f.name: getattr(self, f.name) for f in fields(Episode)}
        values["raw_completion"] = self.decode_last_turn()
        return _episode_with_lists, (values, self.samples)


def raw_completion_of(episode: Episode) -> str:
    """Return the episode's last turn as it was sampled, in whichever form the episode is."""
    if isinstance(episode, ArrayEpisode):
        return episode.decode_last_turn()
    return episode.raw_completion


def with_lists(episode: Episode) -> Episode:
    """Return the episode in its public form."""
    if not isinstance(episode, ArrayEpisode):
        return episode
    build, arguments = episode.__reduce__()
    return build(*arguments)


def _episode_with_lists(values: dict[str, Any], samples: Sequence[Sample]) -> Episode:
    sequences = []
    for sample in samples:
        # An episode reports a greedy token as certain.
        is_greedy = sample.origin is not None and sample.origin.sampling.temperature == 0
        logprobs = np.zeros_like(sample.logprobs) if is_greedy else sample.logprobs
        listed = np.where(sample.mask, logprobs, np.array(None)).tolist()
        sequences.append(TokenSequence(sample.tokens.tolist(), listed))
    values["sequences"] = sequences
    return Episode(**values)
