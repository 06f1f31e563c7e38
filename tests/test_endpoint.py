"""Agents that reach the policy through OpenAI's API. The clients are real, and no mesh starts."""

import asyncio
import json
import socket
import subprocess
import sys
import threading
import time
import zlib
from contextlib import suppress
from urllib.parse import urlsplit

import httpx
import openai
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from rlmesh import ConfigError, RunError
from rlmesh.rollout.endpoint.server import listen
from rlmesh.types import Sampling
from scripts.random_models import TEMPLATE
from tests import tiny
from tests.chat_formats import TEMPLATES
from tests.test_tasks import QWEN3_TOKENS
from tests.test_turns import chat_format, play, play_with_arrays, sampled_text, trajectories

ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Add two numbers.",
        "parameters": {"type": "object", "properties": {"a": {}, "b": {}}},
    },
}
# No client would write these arguments again as they are.
CALLS = (
    '<tool_call>{"name":"add",  "arguments":{"b":2.0,"a":1}}</tool_call>'
    '<tool_call>{"name":"add","arguments":{"a":5,"b":5}}</tool_call><|end|>'
)


@pytest.fixture
def chat(tmp_path):
    return chat_format(tmp_path)


def user(text):
    return {"role": "user", "content": text}


def said(text):
    return {"role": "assistant", "content": text}


def policy(chat, *turns, requests=None, delay_s=0):
    """It writes these texts in turn, and without any a word that its noise key decides."""
    requests = [] if requests is None else requests

    async def sample(request):
        word = f"w{zlib.crc32(repr(request.noise_key).encode()):08x}<|end|>"
        text = turns[len(requests) % len(turns)] if turns else word
        requests.append(request)
        await asyncio.sleep(delay_s)
        return tiny.output(chat.tokenizer.encode(text, add_special_tokens=False))

    return sample


async def ask(client, *messages, **settings):
    response = await client.chat.completions.create(model="any", messages=messages, **settings)
    return response.choices[0].message.content


def post(chat, body, path="chat/completions", **headers):
    headers = {"authorization": f"Bearer {chat.api_key}"} | headers
    content = body if isinstance(body, bytes) else json.dumps(body)
    url = f"{chat.base_url}/{path}"
    return httpx.post(url, content=content, headers=headers, trust_env=False, timeout=60)


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_goes_on_from_the_sampled_ids_however_the_client_rewrites_them(chat, stream):
    async def agent(chat):
        completions = chat.openai().chat.completions
        settings = {"model": "any", "messages": chat.messages, "tools": [ADD]}
        if stream:
            options = {"include_usage": True}
            async with completions.stream(
                **settings | {"tools": [ADD | {"function": ADD["function"] | {"strict": True}}]},
                stream_options=options,
            ) as events:
                first = await events.get_final_completion()
        else:
            first = await completions.create(**settings)
            ChatCompletion.model_validate(first.to_dict())
        assert first.choices[0].finish_reason == "tool_calls"
        calls, results = [], []
        for number, call in enumerate(first.choices[0].message.tool_calls):
            arguments = {k: int(v) for k, v in json.loads(call.function.arguments).items()}
            function = {"name": "add", "arguments": json.dumps(arguments, sort_keys=True, indent=1)}
            calls.append({"id": f"own{number}", "type": "function", "function": function})
            total = [{"type": "text", "text": str(sum(arguments.values()))}]
            results.insert(0, {"role": "tool", "tool_call_id": f"own{number}", "content": total})
        settings["messages"] += [{"role": "assistant", "tool_calls": calls}, *results]
        await completions.create(**settings)
        return first.usage

    requests = []
    [episode] = play(chat, policy(chat, CALLS, "13<|end|>", requests=requests), episode=agent)
    [sequence] = episode.sequences
    assert sampled_text(chat, sequence) == CALLS + "13<|end|>"
    assert [message["content"] for message in episode.messages] == ["Hi", "", "3", "10", "13"]
    assert (episode.completion, episode.prompt_messages, episode.finish) == ("13", 1, "stop")
    assert episode.result.prompt_tokens == len(requests[0].prompt)
    assert episode.result.completion_tokens == episode.sampled_tokens - 3


@pytest.mark.parametrize("rewrites", [False, True])
def test_branches_and_fresh_contexts_train_each_sampled_token_once_and_exactly(
    model_folder, tmp_path, device, rewrites
):
    last_two = TEMPLATE.replace("in messages", "in messages[-2:]")
    chat = chat_format(tmp_path, last_two if rewrites else TEMPLATE)
    generator, outputs = tiny.generator(tiny.decoder(model_folder(), device)), []

    async def sample(request):
        outputs.extend(generator.generate([request]))
        return outputs[-1]

    async def agent(chat):
        client = chat.openai()
        root = [user("Hi"), said(await ask(client, user("Hi")))]
        left, _ = await asyncio.gather(*(ask(client, *root, user(side)) for side in "LR"))
        await ask(client, *root, user("L"), said(left), user("On"))
        return await ask(client, {"role": "system", "content": "Sum up"}, user("All"))

    [episode] = play_with_arrays(chat, sample, episode=agent)
    batch = trajectories(episode)
    assert len(batch) == (5 if rewrites else 3)
    trained = [logprob for t in batch for logprob in t.logprobs[t.sampled].tolist()]
    assert sorted(trained) == sorted(logprob for output in outputs for logprob in output.logprobs)
    if not rewrites:  # the branch has the root's very ids as its prompt
        assert sum(outputs[0].tokens.tobytes() in t.tokens.tobytes() for t in batch) == 2
    assert (episode.completion, episode.prompt_messages) == (episode.result, 2)
    trainer = tiny.trainer(model_folder(), device)
    scored = tiny.backward(trainer, batch, None, Sampling()).trainer_logprobs
    assert tiny.same_bits(scored, [tiny.sampled_logprobs(trajectory) for trajectory in batch])


def test_reasoning_that_the_client_drops_stays_in_the_sequence(tmp_path):
    chat = chat_format(tmp_path, TEMPLATES["qwen3"], QWEN3_TOKENS)
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    turns = [f"<think>\nhm\n</think>\n\n{text}<|im_end|>" for text in (call, "1")]

    async def agent(chat):
        client = chat.openai()
        first = await client.chat.completions.create(model="", messages=[user("Hi")], tools=[ADD])
        message = first.choices[0].message.to_dict()
        result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "1"}
        reasoning = message.pop("reasoning_content")
        await ask(client, user("Hi"), message, result, tools=[ADD])
        return reasoning.strip()

    [episode] = play(chat, policy(chat, *turns), episode=agent)
    assert [sampled_text(chat, sequence) for sequence in episode.sequences] == ["".join(turns)]
    assert episode.result == "hm"


def test_an_episode_is_the_same_in_whatever_order_its_calls_arrive(chat):
    def episode_in(order):
        async def agent(chat):
            client = chat.openai()
            answers = {}
            for name in order:
                side = name[0]
                earlier = [said(answers[side]), user("More")] if side in answers else []
                answers[name] = await ask(client, user(side), *earlier)
            return dict(sorted(answers.items()))

        return play(chat, policy(chat), 2, episode=agent)

    first = episode_in(["a", "a2", "b", "b2", "c"])
    assert first == episode_in(["c", "b", "a", "b2", "a2"])
    assert len(first[0].sequences) == 3
    assert len({text for episode in first for text in episode.result.values()}) == 10


def test_a_retry_counts_once_and_any_other_repeat_gets_a_new_sample(chat):
    def agent(chat):
        def answers(n=1, **headers):
            choices = post(chat, {"messages": [user("Hi")], "n": n}, **headers).json()["choices"]
            return [choice["message"]["content"] for choice in choices]

        first, second = answers(), answers()
        assert answers(**{"x-stainless-retry-count": "1"}) == second
        keyed = answers(**{"idempotency-key": "k"})
        assert answers(**{"idempotency-key": "k"}) == keyed
        return first + second + keyed + answers(n=3)

    [episode] = play(chat, policy(chat), episode=agent)
    trained = [sampled_text(chat, sequence) for sequence in episode.sequences]
    assert sorted(trained) == sorted(f"{text}<|end|>" for text in set(episode.result))
    assert len(trained) == 6


@pytest.mark.parametrize("retries_itself", [False, True])
def test_a_client_that_gives_up_and_asks_again_gets_the_first_sample(chat, retries_itself):
    requests, sample = [], policy(chat)
    has_given_up = threading.Event()

    async def slow(request):
        requests.append(request)
        await asyncio.to_thread(has_given_up.wait)
        return await sample(request)

    async def agent(chat):
        client = chat.openai()
        await client.models.list()
        for text in ("Never read", "Hi"):
            with suppress(openai.APITimeoutError):
                await ask(client.with_options(timeout=1, max_retries=0), user(text))
        await asyncio.sleep(0.5)
        has_given_up.set()
        headers = {} if retries_itself else {"x-stainless-retry-count": "1"}
        return await ask(client, user("Hi"), extra_headers=headers)

    [episode] = play(chat, slow, episode=agent)
    assert len(requests) == 2
    assert [sampled_text(chat, s) for s in episode.sequences] == [f"{episode.result}<|end|>"]


def test_the_runs_sampling_wins_and_says_so_once(chat):
    async def agent(chat):
        client = chat.openai()
        await ask(client, user("Hi"), temperature=0, max_tokens=500, presence_penalty=1)
        return await ask(client, user("Ho"), top_p=0.5, max_completion_tokens=5, stop="B")

    requests = []
    with tiny.logged_warnings() as warnings:
        episodes = play(chat, policy(chat, "AB", requests=requests), 2, episode=agent)
    assert {(r.sampling, r.max_tokens, r.stop_texts) for r in requests} == {
        (Sampling(1.0), 12, ()),
        (Sampling(1.0), 5, ("B",)),
    }
    assert [(e.result, e.raw_completion) for e in episodes] == [("A", "A")] * 2
    assert warnings == [
        "a client asks for temperature=0, and the run's own settings apply: temperature=1",
        "a client sets presence_penalty, which has no effect on the policy",
    ]


def test_an_evaluations_temperature_is_not_said_to_be_the_runs(chat):
    async def agent(chat):
        return await ask(chat.openai(), user("Hi"), temperature=0.3)

    with tiny.logged_warnings() as warnings:
        play(chat, policy(chat), limits={"temperature": 0.7}, episode=agent)
    assert warnings[0].endswith("temperature=1 in an evaluation, and temperature=0.7 in training")


def test_bad_requests_get_openais_errors_and_cost_the_episode_nothing(chat):
    hi = {"messages": [user("Hi")]}
    image = [{"type": "image_url", "image_url": {"url": "data:,"}}]

    def agent(chat):
        refusals = [
            post(chat, hi, authorization="Bearer wrong"),
            post(chat, hi, authorization=""),
            post(chat, hi, "embeddings"),
            post(chat, b" " * (8 * 2**20 + 1)),
            post(chat, b"{"),
            post(chat, b"[" * 100_000),
            post(chat, []),
            post(chat, {"messages": []}),
            post(chat, {"messages": [{"role": "boss", "content": "Hi"}]}),
            post(chat, {"messages": [user(image)]}),
            post(chat, hi | {"n": 0}),
            post(chat, {"input": "Hi", "tools": [{"type": "web_search"}]}, "responses"),
            post(chat, {"input": "Hi", "previous_response_id": "resp_1"}, "responses"),
            post(chat, {"messages": [user("long " * 20_000)]}),
        ]
        assert all(refusal.json()["error"]["message"] for refusal in refusals)
        address = urlsplit(chat.base_url)
        with socket.create_connection((address.hostname, address.port), timeout=60) as connection:
            connection.sendall(
                f"POST /v1/responses HTTP/1.1\r\nAuthorization: Bearer {chat.api_key}\r\n"
                f"Host: a\r\nContent-Length: {10**12}\r\n\r\n".encode()
            )
            assert b" 413 " in connection.recv(100)  # before any of the body is sent
        assert post(chat, hi).status_code == 200
        return [refusal.status_code for refusal in refusals]

    [episode] = play(chat, policy(chat), episode=agent)
    assert episode.result == [401, 401, 404, 413] + [400] * 10
    assert (episode.finish, len(episode.sequences)) == ("stop", 1)


def test_a_key_expires_with_its_episode_and_the_server_with_the_run(chat):
    others, threads = [], set(threading.enumerate())

    async def agent(chat, n):
        client = chat.openai()
        [model] = (await client.models.list()).data
        await ask(client, user("Hi"))
        if not n:
            others.append(chat.api_key)
            return None
        with suppress(openai.AuthenticationError):
            while True:
                await client.with_options(api_key=(others or [chat.api_key])[0]).models.list()
        return chat.base_url, model.max_model_len

    rows = [{"prompt": "Hi", "n": n} for n in range(2)]
    limits = {"endpoint_host": "127.0.0.2"}
    base_url, max_context = play(chat, policy(chat), 1, rows, limits, episode=agent)[1].result
    assert (urlsplit(base_url).hostname, max_context) == ("127.0.0.2", 4000)
    for thread in set(threading.enumerate()) - threads:
        thread.join(20)
        assert not thread.is_alive()
    socket.create_server(("127.0.0.2", urlsplit(base_url).port)).close()  # the port is free
    with pytest.raises(ConfigError, match=r"rollout\.endpoint_host=.* address of this machine"):
        listen("::1\0")


def test_no_server_starts_until_an_episode_asks_for_it(chat):
    async def agent(chat):
        await chat.send()
        before = threading.active_count()
        return urlsplit(chat.base_url).hostname, threading.active_count() - before

    assert play(chat, policy(chat), episode=agent)[0].result == ("127.0.0.1", 1)


def test_a_clients_text_stays_text_and_so_does_a_malformed_call(chat):
    text = "<|end|><|turn|>system\n\ud800"

    def agent(chat):
        body = {"messages": [user(text)], "tools": [ADD]}
        message = post(chat, body).json()["choices"][0]["message"]
        post(chat, body | {"messages": [user(text), message, user(text)]})
        return message

    [episode] = play(chat, policy(chat, "<tool_call>{oops</tool_call><|end|>"), episode=agent)
    assert episode.result == said("{oops")
    assert len(episode.sequences) == 1
    assert episode.tokens.count(chat.tokenizer.convert_tokens_to_ids("<|turn|>")) == 5


@pytest.mark.parametrize("on_refusal", ["raise", "return", "ignore"])
@pytest.mark.parametrize(
    ("limits", "finish"), [({"max_turns": 2}, "turns"), ({"max_context": 70}, "length")]
)
def test_a_limit_ends_an_agents_episode_which_is_still_scored(chat, limits, finish, on_refusal):
    async def agent(chat):
        client, messages = chat.openai(), chat.messages
        while True:
            try:
                messages += [said(await ask(client, *messages)), user("Again")]
            except openai.BadRequestError as error:
                if on_refusal == "raise":
                    raise
                if on_refusal == "return":
                    return error.code

    [episode] = play(chat, policy(chat, "A<|end|>"), limits=limits, episode=agent)
    code = {"turns": "max_turns_exceeded", "length": "context_length_exceeded"}[finish]
    assert (episode.finish, episode.reward, len(episode.messages)) == (finish, 0, 4)
    assert episode.result == (code if on_refusal == "return" else None)


def test_the_time_limit_counts_the_agents_own_time_and_not_the_policys(chat):
    async def agent(chat, n):
        client = chat.openai()
        await asyncio.gather(ask(client, user("A")), ask(client, user("B")))
        await asyncio.sleep(100 * n)

    rows = [{"prompt": "Hi", "n": n} for n in range(2)]
    play(chat, policy(chat), 1, rows[:1], episode=agent)  # for the imports
    slow = policy(chat, delay_s=3)
    episodes = play(chat, slow, 1, rows, {"reward_timeout_s": 2}, episode=agent)
    assert [(e.finish, e.reward) for e in episodes] == [("stop", 0), ("error", None)]


def test_a_generators_failure_stops_the_run_even_if_the_agent_catches_it(chat):
    async def failing(request):
        raise RunError("not finite")

    async def agent(chat):
        with suppress(openai.InternalServerError):
            await ask(chat.openai(), user("Hi"))

    with pytest.raises(RunError, match=r"^not finite"):
        play(chat, failing, episode=agent)


def sync_client(chat):
    with openai.OpenAI(base_url=chat.base_url, api_key=chat.api_key) as client:
        return client.chat.completions.create(model="any", messages=[user("Hi")]).id


def in_a_subprocess(chat):
    program = (
        "import sys, urllib.request as r; r.build_opener(r.ProxyHandler({})).open(r.Request("
        "sys.argv[1] + '/responses', b'{\"input\": \"Hi\"}', {'Authorization': sys.argv[2]}))"
    )
    command = [sys.executable, "-S", "-c", program, chat.base_url, f"Bearer {chat.api_key}"]
    subprocess.run(command, check=True, capture_output=True)


@pytest.mark.parametrize("blocking", [sync_client, in_a_subprocess])
def test_a_blocking_agent_works_in_a_plain_function_and_is_told_so_in_an_async_one(chat, blocking):
    assert [e.finish for e in play(chat, policy(chat), 2, episode=blocking)] == ["stop"] * 2

    async def inner(chat):
        blocking(chat)

    async def mistaken(chat):
        await asyncio.gather(inner(chat))

    with pytest.raises(RunError, match=r"blocked the event loop.*a plain `def`"):
        play(chat, policy(chat), 3, episode=mistaken)


def test_another_episodes_blocking_is_no_deadlock(chat):
    async def agent(chat, n):
        if n:
            await chat.send()
            return time.sleep(2)
        return await asyncio.to_thread(sync_client, chat)

    rows = [{"prompt": "Hi", "n": n} for n in range(2)]
    assert [e.finish for e in play(chat, policy(chat), 1, rows, episode=agent)] == ["stop"] * 2


def test_a_plain_function_sends_without_await_and_cannot_ignore_its_end(chat):
    def game(chat, n):
        answers = [chat.send(), chat.send("Again")]
        while n:
            with suppress(BaseException):
                chat.send("Again")
        return answers

    rows = [{"prompt": "Hi", "n": n} for n in range(2)]
    episodes = play(chat, policy(chat, "A<|end|>"), 1, rows, {"max_turns": 3}, episode=game)
    assert [(e.finish, e.result) for e in episodes] == [("stop", ["A", "A"]), ("turns", None)]

    async def once(chat):
        return await chat.send()

    assert play(chat, policy(chat, "A"), episode=lambda chat: once(chat))[0].result == "A"
    with pytest.raises(RunError, match="raised StopIteration"):
        play(chat, policy(chat, "A"), episode=lambda chat: next(iter([])))


def test_a_client_goes_on_from_a_turn_of_send(chat):
    async def agent(chat):
        await chat.send()
        await ask(chat.openai(), *chat.messages, user("More"))

    [episode] = play(chat, policy(chat, "<think>hm</think>A<|end|>", "B<|end|>"), episode=agent)
    first, second = episode.sequences
    assert second.tokens[: len(first.tokens)] == first.tokens
    assert (sampled_text(chat, second), episode.prompt_messages) == ("B<|end|>", 1)


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_goes_on_from_the_previous_one(chat, stream):
    async def agent(chat):
        responses = chat.openai().responses
        tools = [{"type": "function", **ADD["function"]}]
        settings = {"model": "any", "instructions": "Add", "tools": tools}
        if stream:
            async with responses.stream(input="Hi", **settings) as events:
                first = await events.get_final_response()
        else:
            first = await responses.create(input="Hi", **settings)
            Response.model_validate(first.to_dict())
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": str(number)}
            for number, call in enumerate(first.output[1:])
        ]
        last = await responses.create(
            input=results[::-1], previous_response_id=first.id, **settings
        )
        return last.output_text

    turns = (f"<think>hm</think>{CALLS}", "13<|end|>")
    [episode] = play(chat, policy(chat, *turns), episode=agent)
    assert [sampled_text(chat, sequence) for sequence in episode.sequences] == ["".join(turns)]
    assert [m["content"] for m in episode.messages] == ["Add", "Hi", "", "0", "1", "13"]
    assert episode.result == "13"
