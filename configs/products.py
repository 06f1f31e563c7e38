"""A task with a tool: multiply three-digit numbers by calling a calculator."""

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
    """Return the question after two worked examples, from which a small model copies the call."""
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
    """Give 1 if a tool call returned the answer, and 0.3 for any other call."""
    turns = episode.messages[episode.prompt_messages :]
    results = [message["content"] for message in turns if message["role"] == "tool"]
    if answer in results:
        return 1.0
    return 0.3 if results else 0.0


def right_answer(completion: str, answer: str) -> float:
    """Give 1 if the last number of the completion is the answer."""
    numbers = re.findall(r"\d+", completion.replace(",", ""))
    return float(bool(numbers) and numbers[-1] == answer)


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
    config.rollout.prompts = 3
    config.rollout.max_tokens = 40
    config.rollout.max_context = 448
    config.rollout.max_turns = 2
    config.trainer.lr = 3e-5
    return config
