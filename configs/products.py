"""Products of three-digit numbers, with a calculator to call."""

import random
import re
from typing import Any

import rlmesh


def multiply(a: int, b: int) -> int:
    """Multiply two numbers."""
    return a * b


def _rows(count: int, seed: int) -> list[dict[str, Any]]:
    rng = random.Random(seed)
    pairs = [(rng.randrange(100, 1000), rng.randrange(100, 1000)) for _ in range(count)]
    return [{"a": a, "b": b, "answer": str(a * b)} for a, b in pairs]


def _after_examples(row: dict[str, Any]) -> list[dict[str, Any]]:
    """So small a model needs two to find the form of a call."""
    messages: list[dict[str, Any]] = []
    for a, b in ((12, 34), (517, 286)):
        call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
        messages += [
            {"role": "user", "content": f"What is {a} * {b}?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": str(a * b)},
            {"role": "assistant", "content": f"It is {a * b}."},
        ]
    return [*messages, {"role": "user", "content": f"What is {row['a']} * {row['b']}?"}]


def right_call(episode: rlmesh.Episode, answer: str) -> float:
    """1 for a call that found the answer, and a little for any other."""
    results = [
        m["content"] for m in episode.messages[episode.prompt_messages :] if m["role"] == "tool"
    ]
    return 1.0 if answer in results else 0.3 * bool(results)


def right_answer(completion: str, answer: str) -> float:
    return float(re.findall(r"\d+", completion.replace(",", ""))[-1:] == [answer])


@rlmesh.register
def calculator() -> rlmesh.Config:
    """SmolLM2-135M learns to call a tool, and to pass its result on."""
    task = rlmesh.Task(
        _rows(1024, 0),
        reward=[right_answer, (right_call, 0.5)],
        eval_data=_rows(8, 1),
        prompt=_after_examples,
        tools=[multiply],
    )
    config = rlmesh.Config(model="HuggingFaceTB/SmolLM2-135M-Instruct", task=task, steps=4)
    config.rollout.prompts, config.rollout.max_tokens, config.rollout.max_context = 3, 40, 448
    config.rollout.max_turns = 2
    config.trainer.lr = 3e-5
    return config
