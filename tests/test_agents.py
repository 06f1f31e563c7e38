"""Agents and environments that were written for `openai`, `openai-agents` and `verifiers`."""

import asyncio
import json
import os
import subprocess
import sys
import zlib
from contextlib import closing
from pathlib import Path

import psutil
import pytest

import rlmesh
from rlmesh.config.schema import RolloutConfig
from rlmesh.rollout.episodes import RngStream, Rollout
from rlmesh.rollout.prompts import PromptDataset
from rlmesh.rollout.split import Split
from rlmesh.samples import with_lists
from rlmesh.workers.pool import Pool
from tests import tiny
from tests.environments import Shop
from tests.runs import assert_gone
from tests.test_endpoint import CALLS, policy
from tests.test_turns import chat_format, play, sampled_text

agents = pytest.importorskip("agents")
vf = pytest.importorskip("verifiers.v1")

SCRIPT = """
import sys
from openai import OpenAI

client = OpenAI()
messages = [{"role": "user", "content": sys.argv[1]}]
for _ in range(2):
    message = client.chat.completions.create(model="gpt", messages=messages).choices[0].message
    messages += [message, {"role": "user", "content": "Sure?"}]
print(ascii(message.content))
"""
OPEN = '<tool_call>{"name":"vault_open","arguments":{"door":3}}</tool_call><|end|>'


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    """No traces leave, and verifiers' harness runs with these packages and installs none."""
    agents.set_tracing_disabled(True)
    tasksets = str(Path(__file__).parent / "tasksets")
    monkeypatch.syspath_prepend(tasksets)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([tasksets, os.getenv("PYTHONPATH", "")]))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    async def prepare(runtime, script, *_, **__):
        await runtime.write("program.py", script.encode())
        return [sys.executable, "program.py"]

    runtimes = "verifiers.v1.runtimes.subprocess"
    monkeypatch.setattr(f"{runtimes}.SubprocessRuntime.prepare_uv_script", prepare)
    monkeypatch.setattr(f"{runtimes}.CACHE_DIR", tmp_path / "verifiers")


def environment(taskset):
    agent = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}}
    return vf.load_environment(vf.resolve_env_config({"taskset": {"id": taskset}, "agent": agent}))


def add(a: float, b: float) -> int:
    """Add two numbers."""
    return int(a + b)


def sdk_agent(stream=False, use_responses=True):
    agent = agents.Agent(name="Adder", instructions="Add", tools=[agents.function_tool(add)])

    async def run_agent(chat, prompt):
        provider = agents.OpenAIProvider(openai_client=chat.openai(), use_responses=use_responses)
        config = agents.RunConfig(model_provider=provider)
        if not stream:
            return (await agents.Runner.run(agent, prompt, run_config=config)).final_output
        result = agents.Runner.run_streamed(agent, prompt, run_config=config)
        async for _ in result.stream_events():
            pass
        return result.final_output

    return run_agent


async def voting(chat):
    client = chat.openai()

    async def ask(*messages, n=1):
        response = await client.chat.completions.create(model="gpt", messages=messages, n=n)
        return [choice.message.content for choice in response.choices]

    views = await asyncio.gather(
        *(ask({"role": "system", "content": role}, *chat.messages, n=2) for role in "AB")
    )
    return (await ask({"role": "user", "content": f"Choose: {views}"}))[0]


def script(chat, prompt):
    variables = {"OPENAI_BASE_URL": chat.base_url, "OPENAI_API_KEY": chat.api_key}
    command = [sys.executable, "-c", SCRIPT, prompt]
    return subprocess.check_output(command, env=os.environ | variables, text=True)


def checksum(completion):
    return zlib.crc32(completion.encode()) / 2**32


def code_points(text):
    return sum(map(ord, text)) % 101 / 101


@pytest.mark.parametrize("use_responses", [True, False])
@pytest.mark.parametrize("stream", [False, True])
def test_an_agent_of_the_sdk_calls_its_tools_in_one_sequence(tmp_path, stream, use_responses):
    chat, turns = chat_format(tmp_path), (f"<think>hm</think>Well{CALLS}", "13<|end|>")
    [episode] = play(chat, policy(chat, *turns), episode=sdk_agent(stream, use_responses))
    assert [sampled_text(chat, sequence) for sequence in episode.sequences] == ["".join(turns)]
    assert [m["content"] for m in episode.messages] == ["Add", "Hi", "Well", "3", "10", "13"]
    assert (episode.result, episode.prompt_messages) == ("13", 2)


def test_an_agent_of_the_sdk_takes_an_environments_methods_as_its_tools(tmp_path):
    async def clerk(chat, prompt, environment):
        tool = agents.function_tool(environment.buy)
        provider = agents.OpenAIProvider(openai_client=chat.openai())
        config = agents.RunConfig(model_provider=provider)
        await agents.Runner.run(agents.Agent(name="Clerk", tools=[tool]), prompt, run_config=config)
        return tool.description, tool.params_json_schema["required"], await environment.cart

    chat = chat_format(tmp_path)
    buy = '<tool_call>{"name":"buy","arguments":{"item":"tea"}}</tool_call><|end|>'
    rows = [{"prompt": "Hi", "folder": str(tmp_path)}]
    [episode] = play(chat, policy(chat, buy, "Done"), 1, rows, episode=clerk, environment=Shop)
    assert episode.result == ("Put an item in the cart.", ["item"], ["tea"])


def test_an_agent_that_the_sdk_stops_after_ten_turns_is_still_scored(tmp_path):
    chat = chat_format(tmp_path)
    [episode] = play(chat, policy(chat, CALLS), episode=sdk_agent())
    assert (episode.finish, episode.reward, len(episode.sequences)) == ("turns", 0, 1)


@pytest.mark.parametrize(("max_turns", "finish", "answer"), [(2, "stop", "Gold"), (1, "turns", "")])
def test_a_tool_environment_gives_its_own_rewards_also_at_the_limit(
    tmp_path, max_turns, finish, answer
):
    chat = chat_format(tmp_path)
    task = rlmesh.Task.from_verifiers(environment("vault_taskset"))
    split = Split.open(task, "task", held_out=False)
    config = RolloutConfig(max_context=4000, max_turns=max_turns, reward_timeout_s=300)
    groups = tiny.request_groups(policy(chat, OPEN, "Gold<|end|>"))
    others = set(psutil.Process().children(recursive=True))
    with closing(Pool(config.reward_timeout_s, 1)) as pool:
        rollout = Rollout(groups, {0: split}, chat, pool, config, 0, RngStream.TRAIN, 1.0)
        prompts = list(PromptDataset(split, 0, chat, 4000).in_order())
        [episode] = map(with_lists, asyncio.run(rollout.run(prompts, 1)))
    assert_gone(set(psutil.Process().children(recursive=True)) - others)
    [sequence] = episode.sequences
    assert sampled_text(chat, sequence) == OPEN + (answer and f"{answer}<|end|>")
    assert (episode.finish, episode.completion) == (finish, answer)
    assert episode.extras == {
        "rubric/found": bool(answer),
        "rubric/code_points": code_points(answer),
    }
    assert episode.reward == bool(answer) + 0.5 * code_points(answer)


def test_what_is_no_environment_or_has_no_end_is_refused():
    with pytest.raises(rlmesh.ConfigError, match="load_environment returns, not 'gsm8k'"):
        rlmesh.Task.from_verifiers("gsm8k")
    env = environment("letters_taskset")
    with pytest.raises(rlmesh.ConfigError, match=r"no end; give tasks=env\.taskset\.take"):
        rlmesh.Task.from_verifiers(env)
    with pytest.raises(rlmesh.ConfigError, match="eval_tasks must hold the environment's tasks"):
        rlmesh.Task.from_verifiers(env, tasks=env.taskset.take(1), eval_tasks=["Say"])


@pytest.mark.timeout(900)
@pytest.mark.processes
def test_existing_agents_and_environments_train_exactly_and_the_same_twice(model_folder, tmp_path):
    def train(out):
        rows = [{"prompt": "Add 1 and 2"}]
        functions = {"voting": voting, "script": script, "sdk": sdk_agent()}
        tasks = [rlmesh.Task(rows, checksum, episode=f, name=n) for n, f in functions.items()]
        for name in ("letters", "vault"):
            env = environment(f"{name}_taskset")
            tasks.append(rlmesh.Task.from_verifiers(env, tasks=env.taskset.take(1)))
            tasks[-1].name = name
        config = rlmesh.Config(model=model_folder(), task=tasks, out=out, steps=1, device="cpu")
        config.rollout.prompts, config.rollout.group_size = len(tasks), 2
        config.rollout.max_tokens, config.rollout.max_context = 6, 512
        config.rollout.reward_timeout_s = 300
        with rlmesh.Experiment(config) as experiment:
            [metrics] = experiment.train().metrics
        assert metrics["logprob_gap"] == 0.0
        assert metrics["grad_norm"] > 0
        return (out / "episodes.jsonl").read_text()

    log = train(tmp_path / "first")
    assert train(tmp_path / "second") == log
    lines = [json.loads(line) for line in log.splitlines()]
    sequences = {"voting": 5, "script": 1, "sdk": 1, "letters": 1, "vault": 1}
    for name, count in sequences.items():
        assert sum(line["task"] == name for line in lines) == 2 * count
    assert all(line["advantage"] for line in lines)
    weights = {"letters": 2.0, "vault": 0.5}
    for line in lines:
        if line["task"] in weights:
            assert line["reward"] == weights[line["task"]] * code_points(line["completion"])
