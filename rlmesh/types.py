"""The records that are sent between the driver and the meshes, and those that users get back."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np

Row = dict[str, Any]
Message = dict[str, Any]
Metrics = dict[str, float | int | None]
Finish = Literal["stop", "length", "turns", "error"]

WEIGHTS_DIGEST = "weights_digest"  # the one metric that is a checksum, and so is never drawn


def normalize_name(name: object) -> str:
    """Normalize a column's name: ignore case, and treat spaces, hyphens and underscores alike."""
    return _normalized(str(name))


@lru_cache(1024)  # every episode's rewards look columns up
def _normalized(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


class Columns(dict[str, Any]):
    """A row, in which `row["final_answer"]` also finds the column " Final Answer"."""

    def spelling(self, name: str) -> str:
        """Return the row's own spelling of a column's name, or `name` if it has none or several."""
        if name in self.keys():
            return name
        matches = [key for key in self if normalize_name(key) == normalize_name(name)]
        return matches[0] if len(matches) == 1 else name

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(self.spelling(name))

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(self.spelling(name))

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(self.spelling(name), default)


@dataclass(frozen=True)
class Sampling:
    """The distribution a token is drawn from. Temperature 0 is greedy; top-k 0 keeps all."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0

    @property
    def truncates(self) -> bool:
        """Whether top-k or top-p removes any tokens from the distribution."""
        return self.top_k > 0 or self.top_p < 1.0

    @property
    def scale(self) -> float:
        """The factor for the logits: the inverse of the temperature, or 1 for greedy decoding."""
        return 1.0 / (self.temperature or 1.0)


@dataclass(frozen=True, kw_only=True)
class Image:
    """An image in a prompt."""

    name: str  # its path or URL, or "image" where the row holds the image itself
    digest: str  # SHA-256 of `data`
    data: bytes = field(repr=False)  # its file, which each rank decodes
    tokens: tuple[int, ...] = field(repr=False)  # the ids that stand for it in the prompt
    token: int = field(repr=False)  # the id among those that its features replace
    grid: tuple[int, int] | None = field(repr=False)  # the features' rows and columns, for M-RoPE
    thumbnail: bytes = field(repr=False)  # a JPEG file


@dataclass(frozen=True)
class Request:
    """One turn for the generator to sample. It and the weights determine the output."""

    prompt: np.ndarray | list[int]
    max_tokens: int
    sampling: Sampling
    noise_key: tuple[int, ...]  # the seed, RNG stream, prompt's draw index, episode and turn
    end_tokens: tuple[int, ...] = ()
    stop_texts: tuple[str, ...] = ()
    images: tuple[Image, ...] = ()
    # How many of the prompt's last tokens this turn sampled before it was cut. The noise goes on
    # after them, and a stop text may begin in them.
    resumed_tokens: int = 0
    earlier_tokens: int = 0  # sampled in its conversation's earlier turns; they decide the cuts


@dataclass(frozen=True)
class RequestOutput:
    """The generator's answer to a request. An end token is the last of `tokens`."""

    tokens: np.ndarray  # int32
    logprobs: np.ndarray  # fp32, one for each token
    logit_checksums: np.ndarray  # uint16, of all the logits that each token was drawn from
    finish: Finish
    version: int  # of its first token
    num_drafted: int = 0  # these two alone depend on the other requests
    num_accepted: int = 0
    cuts: tuple[tuple[int, int], ...] = ()  # each later version's first index, and that version


@dataclass(frozen=True)
class Trajectory:
    """One sequence, as the trainer and the reference get it. Every array is as long as `tokens`."""

    tokens: np.ndarray  # prompt included
    logprobs: np.ndarray  # the generator's, in fp32; NaN at the tokens that are not trained on
    advantages: float | np.ndarray = 0.0
    reference_logprobs: np.ndarray | None = None
    proximal_logprobs: np.ndarray | None = None  # the trainer's as the step began, if it has moved
    other_tokens: int = 0  # sampled in its episode's other sequences
    is_sampled: bool = True  # if not, `logprobs` only marks the tokens, and their ratio is 1
    is_off_policy: bool = False  # sampled with weights from before its step, or not exactly
    images: tuple[Image, ...] = ()  # all before the first sampled token

    @property
    def sampled(self) -> np.ndarray:
        """The positions that are trained on, ascending and above 0."""
        return np.flatnonzero(~np.isnan(self.logprobs))

    @cached_property
    def num_sampled(self) -> int:
        return len(self.sampled)

    @cached_property
    def last_sampled(self) -> int:
        return int(self.sampled[-1])

    @property
    def num_bytes(self) -> int:
        """The size of its arrays and image files, which is about what sending it costs."""
        arrays = (value for value in vars(self).values() if isinstance(value, np.ndarray))
        return sum(array.nbytes for array in arrays) + sum(len(image.data) for image in self.images)


class BatchSize(NamedTuple):
    """What a loss is averaged over, including any episodes that were omitted as adding nothing."""

    episodes: int
    sampled_tokens: int
    max_tokens: int  # `rollout.max_tokens`


class TokenScores(NamedTuple):
    """What a forward pass found for the sampled tokens of one trajectory."""

    logprobs: np.ndarray  # fp32
    logit_checksums: np.ndarray  # uint16


@dataclass(frozen=True)
class MicrobatchResult:
    """What one rank found in a forward and backward pass. The gradient stays in the trainer."""

    scores: list[TokenScores]  # for each trajectory, and only on the first rank of a TP group
    # Scalars, not arrays: an array would keep the whole message that it came in alive.
    loss: np.floating  # its share of the batch's, in the precision that is summed in
    kl: np.floating
    entropy: float  # the sum over its tokens, of this rank's part of the vocabulary
    num_clipped: int


@dataclass(frozen=True, kw_only=True)
class Parity:
    """How the trainer's numbers for some samples compare with the generator's."""

    logprob_gap: float  # the largest absolute difference of a token's log-probs
    mismatched_tokens: int  # those at which any logit differs, however little it matters
    checked_tokens: int


@dataclass(frozen=True, kw_only=True)
class ForwardBackwardResult:
    """What one call of `Session.forward_backward` found."""

    loss: float  # the KL term included
    logprobs: list[np.ndarray] = field(repr=False)  # the trainer's, aligned with each sample
    parity: Parity | None  # of the samples that the trainer's present weights drew, if any did
    kl: float | None  # before it is weighted
    entropy: float  # the mean over the trained tokens
    clipped: float  # the share of those whose ratio is outside the clip range
    num_tokens: int  # that were trained on
    flops: int  # of one forward and one backward pass, each prompt counted once

    @property
    def logprob_gap(self) -> float | None:
        return None if self.parity is None else self.parity.logprob_gap


@dataclass(frozen=True, kw_only=True)
class OptimStepResult:
    """What one call of `Session.optim_step` did."""

    grad_norm: float  # before clipping
    applied: bool  # false if the gradient was not finite, and so was dropped


class Streaks(NamedTuple):
    """How near each row of a task is to retiring. `rlmesh.rollout.retiring` reads and writes it."""

    task: int  # its index in the mix
    key: str  # a digest of the rows and the rule that they were counted with
    values: np.ndarray  # [rows], int32; never written to


class DrawnGroup(NamedTuple):
    """All that is needed to play a group of a partial rollout again."""

    version: int  # of the weights that it began under
    place: int  # among the groups that were drawn with it
    task: int  # its index in the mix
    start_of_rows: int  # the task's position at which the rows that `row` counts in began
    row: int
    rng_stream: int
    draw_index: int


class Progress(NamedTuple):
    """The state that the training loop carries from one step to the next."""

    step: int  # steps done, and so the version of the weights
    position: tuple[int, ...]  # how many rows have been drawn from each task
    idle_steps: int = 0  # in a row, without an update
    streaks: tuple[Streaks, ...] = ()  # of the tasks that retire rows
    unfinished: tuple[DrawnGroup, ...] = ()  # the groups that a later step will train on


class TokenSequence(NamedTuple):
    """The tokens of consecutive turns, between which the template did not rewrite the history."""

    tokens: list[int]  # prompt included
    logprobs: list[float | None]  # as long as `tokens`; None where not sampled


@dataclass(frozen=True, kw_only=True)
class Episode:
    """One conversation with the policy, and its scores once it has them."""

    task: str | None  # its name
    row: int | None  # index in the task's data; None for `Experiment.sample`
    group: int  # which prompt of the batch
    episode: int  # which sample of the group
    version: int | None  # the weights it began under: those after this step
    messages: list[Message]  # the prompt, then all turns
    prompt_messages: int  # how many of those are the prompt's
    sequences: list[TokenSequence] = field(repr=False)  # several if a template rewrote the history
    completion: str  # the last turn's text
    finish: Finish
    raw_completion: str = field(default="", repr=False)  # that turn as sampled, with its reasoning
    images: tuple[Image, ...] = ()  # of the prompt, whose messages have an <image> for each
    result: Any = None  # what the task's episode function returned
    rewards: dict[str, float | None] = field(default_factory=dict)
    verdicts: dict[str, str] = field(default_factory=dict)  # of judges, by their rewards' names
    # What the rewards' dicts hold besides their scores, under "REWARD/KEY".
    extras: dict[str, float | str] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)  # of the rewards that failed, by name
    reward: float | None = None
    advantage: float | None = None
    # Of a partial rollout: each (sequence, position, version) from which later weights sampled.
    cuts: tuple[tuple[int, int, int], ...] = ()

    @property
    def tokens(self) -> list[int]:
        """The token ids of the last sequence, prompt included."""
        return self.sequences[-1].tokens

    @property
    def logprobs(self) -> list[float | None]:
        """The generator's log-prob of each of `tokens`, or None where it was not sampled."""
        return self.sequences[-1].logprobs

    @property
    def versions(self) -> list[list[int | None]]:
        """For each of `sequences`, the version that sampled each token, or None where none did."""
        versions = [[self.version] * len(tokens) for tokens, _ in self.sequences]
        for sequence, position, version in self.cuts:
            versions[sequence][position:] = [version] * (len(versions[sequence]) - position)
        return [
            [None if p is None else version for version, p in zip(own, logprobs, strict=True)]
            for own, (_, logprobs) in zip(versions, self.sequences, strict=True)
        ]

    @property
    def sampled_tokens(self) -> int:
        """How many tokens were sampled, in all of its sequences."""
        return sum(len(logprobs) - logprobs.count(None) for _, logprobs in self.sequences)


@dataclass(frozen=True, kw_only=True)
class Group:
    """The episodes of one prompt. An advantage function gets them scored, and a reward before."""

    episodes: list[Episode]

    def __iter__(self) -> Iterator[Episode]:
        return iter(self.episodes)

    def __len__(self) -> int:
        return len(self.episodes)

    def __getitem__(self, index: int) -> Episode:
        return self.episodes[index]

    @property
    def rewards(self) -> list[float]:
        """The total reward of each episode that has one."""
        return [episode.reward for episode in self.episodes if episode.reward is not None]


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The scores of the held-out rows, answered with the weights after `step`."""

    step: int
    reward: float | None  # the mean over episodes that were not left out
    rewards: dict[str, float | None]  # each function's own, unweighted; empty for a mix
    pass_at: dict[int, float | None]  # by k: the chance that one of k samples of a row passes
    tasks: dict[str, "Evaluation"]  # for a mix, whose own figures are their weighted means
    episodes: list[Episode] = field(repr=False)
    passed: int = 0  # episodes
    deciding_rewards: tuple[str, ...] = ()  # those that must give 1 to pass; none if the total does
    # Where there are several rewards: `pass_at` as each that is no penalty would have it alone.
    pass_at_by_reward: dict[str, dict[int, float | None]] = field(default_factory=dict)
    skipped_prompts: int = 0  # rows that were too long, or had a bad image
    loss: float | None = None  # of SFT: the mean cross-entropy of the assistant's tokens
    kl: float | None = None  # of distillation: the mean reverse KL of the sampled tokens
    # The standard errors of those means over rows. They are None with fewer than two rows.
    reward_stderr: float | None = None
    pass_at_stderr: dict[int, float | None] = field(default_factory=dict)
    loss_stderr: float | None = None
    kl_stderr: float | None = None
    # Where a task has named sets of rows. Its own figures are then the means of theirs.
    sets: dict[str, "Evaluation"] = field(default_factory=dict)

    @property
    def left_out(self) -> int:
        """How many episodes got no reward, and so count in neither `reward` nor `pass_at`.

        Rows that have no reward function leave nothing out, and their `pass_at` is empty.
        """
        if parts := self.tasks or self.sets:
            return sum(part.left_out for part in parts.values())
        return sum(episode.reward is None for episode in self.episodes) if self.pass_at else 0


@dataclass(frozen=True, kw_only=True)
class Training:
    """What one call of `Experiment.train` did."""

    metrics: list[Metrics]  # the line of metrics.jsonl for each of its steps
    evaluations: list[Evaluation]


@dataclass(frozen=True, kw_only=True)
class ReplicaStatus:
    """The state of one replica of a pool."""

    name: str
    state: Literal["starting", "serving", "restarting", "draining"]
    devices: str
    episodes: int  # that it has been given and not finished; for a judge, questions


@dataclass(frozen=True, kw_only=True)
class PoolStatus:
    """The state of a pool: the policy's generators, or one judge's replicas."""

    name: str
    target: int  # the number of replicas that it is to have
    replicas: list[ReplicaStatus]  # oldest first
    waiting: int  # episodes that no replica has room for
