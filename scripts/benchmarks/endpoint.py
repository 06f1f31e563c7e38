"""The same episodes through `chat.send` and through an OpenAI client, a thousand at once."""

import time

import rlmesh
from benchmarks.bench import Bench
from benchmarks.work import text_length

_GROUP_SIZE = 8
_PROMPTS = 125
_NEW_TOKENS = 32
_AGAIN = "Say that in other words."
_TARGET = 0.8


async def sending(chat: rlmesh.Conversation) -> None:
    await chat.send()
    await chat.send(_AGAIN)


async def calling(chat: rlmesh.Conversation) -> None:
    create = chat.openai().chat.completions.create
    messages: list = chat.messages
    response = await create(model="policy", messages=messages)
    messages += [response.choices[0].message, {"role": "user", "content": _AGAIN}]
    await create(model="policy", messages=messages)


class Episodes:
    """Evaluations, which sample and score as a step does, and do not train."""

    def __init__(self, config: rlmesh.Config) -> None:
        self.experiment = rlmesh.Experiment(config)

    def run(self) -> float:
        """Return the tokens sampled in a second."""
        started = time.perf_counter()
        evaluation = self.experiment.evaluate()
        seconds = time.perf_counter() - started
        assert not evaluation.left_out
        return sum(episode.sampled_tokens for episode in evaluation.episodes) / seconds


def endpoint(bench: Bench) -> None:
    """Two turns of the quickstart's model. The best of the repeats counts."""

    rows = [{"prompt": f"Tell a long story about the number {n}."} for n in range(_PROMPTS)]
    rates = []
    for function in (sending, calling):
        config = bench.quickstart()
        config.task = rlmesh.Task(rows, text_length, eval_data=rows, episode=function)
        config.algorithm.kl = 0
        config.rollout.prompts = _PROMPTS
        config.rollout.group_size = _GROUP_SIZE
        config.rollout.max_tokens = _NEW_TOKENS
        config.rollout.max_turns = 2
        config.eval.samples = _GROUP_SIZE
        config.eval.temperature = 1.0
        with bench.start(function.__name__, "endpoint.Episodes", config) as side:
            rates.append(max(side.call("run") for _ in range(bench.repeats)))
    direct, served = rates
    bench.report(
        f"{_PROMPTS * _GROUP_SIZE:,} episodes at once through the endpoint",
        "chat.send",
        f"{served:,.0f} tokens/s | {direct:,.0f} tokens/s",
        f"{served / direct:.2f}x",
        f"{_TARGET}x",
        served >= _TARGET * direct,
    )
