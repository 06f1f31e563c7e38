"""The turns that an episode's clients got. They form a tree, as calls extend earlier ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlmesh.rollout.endpoint.calls import arguments_text
from rlmesh.samples import Sample, sample_of
from rlmesh.types import Image, Message, RequestOutput, Sampling


@dataclass(frozen=True, eq=False, kw_only=True)
class Context:
    """What the policy is asked to answer."""

    messages: list[Message]  # in which the policy's own turns stand as they were sampled
    parent: "Turn | None"  # the last of those turns
    earlier: "Turn | None"  # the same, unless the chat format has rewritten the history
    new_tokens: np.ndarray  # the ids that follow those of `earlier`
    num_tokens: int
    images: tuple[Image, ...]

    def tokens(self) -> np.ndarray:
        pieces = [self.new_tokens]
        turn = self.earlier
        while turn is not None:
            pieces += [turn.sampled, turn.context.new_tokens]
            turn = turn.context.earlier
        return np.concatenate(pieces[::-1], dtype=np.int32)


@dataclass(eq=False, kw_only=True)
class Turn:
    """One answer of the policy."""

    context: Context
    message: Message
    sampled: np.ndarray
    output: RequestOutput | None = None  # None for a turn of `chat.send`, which records its own
    stop: tuple[str, ...] = ()
    key: str = ""  # a digest of what decided its random numbers
    repeat: int = 0  # how many identical calls came before its own
    choice: int = 0  # of its call's `n`
    depth: int = 1  # the policy's turns in its conversation, as far as this one
    num_sampled: int = 0  # the tokens of those turns
    has_filled_context: bool = False  # a call that went on from it was too long

    @property
    def is_cut_off(self) -> bool:
        return self.output is not None and self.output.finish == "length"

    def tool_calls(self) -> list[dict[str, Any]]:
        """Return its calls as a client gets them, with ids that are the same in every run."""
        functions = [call["function"] for call in self.message.get("tool_calls", ())]
        return [
            {
                "id": f"call_{self.key}{number}",
                "type": "function",
                "function": function | {"arguments": arguments_text(function["arguments"])},
            }
            for number, function in enumerate(functions)
        ]

    def num_prompt_messages(self) -> int:
        """Return how many messages come before the first sampled turn of its conversation."""
        context = self.context
        while context.parent is not None:
            context = context.parent.context
        return len(context.messages)


def in_order(turns: Sequence[Turn], result: Any) -> list[Turn]:
    """Sort turns, whenever they were sampled, so that the episode's final answer is the last.

    That is the one whose text the episode function has returned, or else the one with the most
    turns before it, and then the one with the longest prompt.
    """
    returned = result.strip() if isinstance(result, str) else None

    def rank(turn: Turn) -> tuple[Any, ...]:
        is_returned = turn.message["content"].strip() == returned
        is_sent = turn.output is None
        size = (turn.depth, is_sent, turn.context.num_tokens)
        return (is_returned, *size, turn.repeat, -turn.choice, turn.key)

    return sorted(turns, key=rank)


def samples_of(turns: Sequence[Turn], sampling: Sampling) -> list[Sample]:
    """Return sequences in which each of the turns is trained on once. The last ends in the last.

    Where conversations branch, one sequence trains on their common turns, and the others have them
    as their prompt. `turns` are `in_order`.
    """
    untrained = {turn for turn in turns if turn.output is not None}
    samples = []
    for last in reversed(turns):
        sample = None
        for turn in reversed(list(_take_chain(last, untrained))):
            assert turn.output is not None
            context = turn.context
            sample = sample_of(context.tokens(), turn.output, sampling, context.images, sample)
        if sample is not None:
            samples.append(sample)
    return samples[::-1]


def _take_chain(turn: Turn | None, untrained: set[Turn]) -> Iterator[Turn]:
    """Yield the turn and those that it extends, as far as they are in the set, and remove them."""
    while turn is not None and turn in untrained:
        untrained.remove(turn)
        yield turn
        turn = turn.context.earlier
