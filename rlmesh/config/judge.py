"""A model that grades completions."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Literal


@dataclass(slots=True)
class Judge:
    """A reward from a model's verdict. It goes wherever a reward function does.

    Args:
        model: A hub name or a folder, or with `endpoint` that server's name for the model.
        template: The question, with `{completion}` and any `{column}`. `{{` and `}}` are braces.
        parse: From the verdict's text to a number. If it raises, or returns anything else, the
            episode is left out and counted.
        name: Of its pool and its reward. By default its key in a dict of rewards, or "judge".
        system: A system message.
        max_tokens: Of a verdict, with any reasoning before it.
        temperature: 0 is greedy. At any other, one question still always gets one verdict.
        max_context: Of a question with its verdict. By default enough for the policy's longest.
        chat_args: For the model's chat template, such as Qwen3's `enable_thinking`. An endpoint
            gets them as `chat_template_kwargs`.
        replicas: Those that start with the run, each of `tp` ranks.
        max_replicas: Lets the autoscaler grow the pool up to this.
        endpoint: The base URL of an OpenAI-compatible server to ask, instead of running the model.
        api_key_env: The environment variable that holds its key, or None if it needs none.
        concurrency: Requests to it at one time.
        timeout_s: Of one attempt.
        retries: After a time-out, a status of 429 or 5xx, or an empty answer that was not cut off.
    """

    model: str | Path
    template: str
    parse: Callable[[str], Any]
    _: KW_ONLY
    name: str | None = None
    system: str | None = None
    max_tokens: int = 64
    temperature: float = 0.0

    max_context: int | None = None
    chat_args: dict[str, Any] = field(default_factory=dict)
    precision: Literal["bf16", "fp8"] = "bf16"
    tp: int = 1
    ep: int | None = None
    replicas: int = 1
    max_replicas: int | None = None

    endpoint: str | None = None
    api_key_env: str | None = "OPENAI_API_KEY"
    concurrency: int = 32
    timeout_s: float = 60.0
    retries: int = 5
