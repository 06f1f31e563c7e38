"""A model that grades completions."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Literal

from rlmesh.config.ranges import (
    NonNegativeInt,
    PositiveFiniteFloat,
    PositiveInt,
    TemperatureOrGreedy,
)


@dataclass(slots=True)
class Judge:
    """A reward from a model's verdict. It goes wherever a reward function does.

    Args:
        model: A hub name or a folder, or with `endpoint` that server's name for the model.
        template: The question, with `{completion}` and any `{column}`. `{{` and `}}` are braces.
        parse: Turns the verdict's text into a number. If it raises, or returns anything else, the
            episode is left out and counted.
        name: The name of its reward and of its pool of replicas. By default it is its key in a dict
            of rewards, or "judge".
        system: A system message.
        max_tokens: The most tokens in a verdict, including any reasoning before it.
        temperature: 0 is greedy. At any other, the same question still gets the same verdict.
        max_context: The most tokens in a question and its verdict together. By default it is enough
            for the policy's longest episode.
        chat_args: Arguments for the model's chat template, such as Qwen3's `enable_thinking`. An
            endpoint gets them as `chat_template_kwargs`.
        replicas: How many replicas start with the run, each with `tp` ranks.
        max_replicas: Lets the autoscaler grow the pool up to this many replicas.
        endpoint: The base URL of an OpenAI-compatible server to ask, instead of running the model.
        api_key_env: The environment variable that holds its key, or None if it needs none.
        concurrency: The most requests to the endpoint at one time.
        timeout_s: The time limit of one attempt.
        retries: How often a request is repeated after a time-out, a status of 429 or 5xx, or an
            empty answer that was not cut off.
    """

    model: str | Path
    template: str
    parse: Callable[[str], Any]
    _: KW_ONLY
    name: str | None = None
    system: str | None = None
    max_tokens: PositiveInt = 64
    temperature: TemperatureOrGreedy = 0.0

    max_context: PositiveInt | None = None
    chat_args: dict[str, Any] = field(default_factory=dict)
    precision: Literal["bf16", "fp8"] = "bf16"
    tp: PositiveInt = 1
    ep: PositiveInt | None = None
    replicas: PositiveInt = 1
    max_replicas: int | None = None

    endpoint: str | None = None
    api_key_env: str | None = "OPENAI_API_KEY"
    concurrency: PositiveInt = 32
    timeout_s: PositiveFiniteFloat = 60.0
    retries: NonNegativeInt = 5
