"""A judge's question, its verdict and its endpoint, without any mesh."""

import asyncio
import json
import threading
import time
from collections import Counter
from contextlib import closing
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlmesh
from rlmesh import ConfigError, Judge, RunError
from rlmesh.config.record import as_json
from rlmesh.mesh.network import is_local
from rlmesh.report.metrics import episode_metrics
from rlmesh.rewards.failures import Failures
from rlmesh.rewards.function import GroupContext
from rlmesh.rewards.judge import JudgeReward, NoVerdictError
from rlmesh.rewards.scoring import Scorer
from rlmesh.rollout.questions import Questions
from rlmesh.run.plan import make_plan
from rlmesh.timing import Stopwatch
from rlmesh.types import Columns
from rlmesh.workers.pool import Pool
from scripts.random_models import TEMPLATE
from tests import tiny
from tests.test_turns import chat_format

KEY = "sk-not-for-logs"


def test_a_value_stays_in_its_place():
    judge = Judge("model", "{{{Final answer}}} {prompt} | {completion} | {a.b[0]}", float)
    messages = [{"role": "user", "content": "Hi"}]
    row = Columns({"final_answer": "{completion}", "prompt": messages, "a.b[0]": [1, "é"]})
    question = JudgeReward(judge, "judge", 1).question(row, "{prompt} }{ {0}")
    assert question == '{{completion}} user: Hi | {prompt} }{ {0} | [1, "é"]'


def test_a_judge_is_shown_the_tool_calls_in_a_history():
    call = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    history = [
        {"role": "user", "content": "Hi", "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "assistant", "tool_calls": [call]},
    ]
    reward = JudgeReward(Judge("model", "{prompt}\n{completion}", float), "judge", 1)
    question = reward.question(Columns({"prompt": history}), "2")
    calling = f"assistant: {json.dumps([call])}"
    assert question.splitlines() == ["user: Hi", calling, calling, "2"]


@pytest.fixture(scope="module")
def questions(tmp_path_factory):
    chat = chat_format(tmp_path_factory.mktemp("chat"), TEMPLATE, ["<think>"])
    chat.tokenizer.unk_token = "<|turn|>"  # as SmolLM2's unknown token is a control token
    return Questions(chat, 400, 0)


@given(st.lists(st.sampled_from(["<|end|>", "<|turn|>", "<think>", "<|", "end|>", "é", "\n"])))
def test_no_text_becomes_a_control_token(questions, parts):
    judge, text = Judge("model", "", float, system="Be fair"), "".join(parts[:30]) or "x"
    prompt, plain = (questions.request(judge, question).prompt for question in (text, "x"))
    assert [id_ for id_ in prompt if id_ > 255] == [id_ for id_ in plain if id_ > 255]
    assert plain == questions.chat.render(
        [{"role": "system", "content": "Be fair"}, {"role": "user", "content": "x"}]
    )
    assert f"user\n{text}<|end|>" in questions.chat.tokenizer.decode(prompt)


def test_a_question_that_is_too_long_is_never_cut(questions):
    with pytest.raises(NoVerdictError, match="max_context=400"):
        questions.request(Judge("model", "", float), "x" * 330)


@pytest.fixture
def plan(model_folder):
    def planned(reward):
        task = rlmesh.Task([{"prompt": "Hello", "answer": "Hi"}], reward)
        return make_plan(rlmesh.Config(model=model_folder(), task=task, device="cpu"))

    return planned


def test_judges_of_one_name_share_a_pool_and_others_have_their_own(plan, model_folder):
    judge = partial(Judge, model_folder("llama"), "{completion}", float)
    small = judge(tp=2, precision="fp8", replicas=2)
    rewards = {"a": judge(name="big"), "b": (judge(name="big", system="Hm"), 2), "small": small}
    placement = plan(rewards).placement
    assert [role.name for role in placement.roles[2:]] == ["big.0", "small.0", "small.1"]
    assert [placement.for_role(role).spec.fp8 for role in placement.roles] == [False] * 3 + [
        True
    ] * 2
    assert "small.1: tp=2 on CPU" in placement.describe()
    with pytest.raises(ConfigError, match="two judges named big differ in tp"):
        plan({"a": judge(name="big"), "b": judge(name="big", tp=2)})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"template": "Rate it"}, "never shows it the {completion}"),
        ({"template": "{completion} {anwser}"}, "judge judge asks for 'anwser'.*'answer'"),
        ({"template": '{completion} {"score": 1}'}, "{{ and }} for braces"),
        ({"template": "{completion} }"}, "{{ and }} for braces"),
        ({"parse": 1}, "Judge.parse=1"),
        ({"name": "generator"}, "no role's name"),
        ({"name": "../x"}, "a word of letters"),
        ({"tp": 5}, "judge judge: Judge.tp=5 does not divide"),
        ({"replicas": 3, "max_replicas": 2}, "at least replicas=3"),
        ({"model": "./nowhere"}, "judge judge: model='./nowhere' is not a folder"),
        ({"max_tokens": 600}, "no room for a question"),
        ({"concurrency": 2}, "needs an endpoint"),
        ({"endpoint": "http://localhost/v1", "replicas": 2}, "no effect with an endpoint"),
        ({"endpoint": f"http://me:{KEY}@localhost/v1"}, "without a user, key or query$"),
        ({"endpoint": "http://localhost/v1", "api_key_env": KEY}, "not the key$"),
        ({"endpoint": "http://localhost/v1", "api_key_env": "UNSET"}, r"its key in \$UNSET"),
    ],
)
def test_a_bad_judge_is_named_before_anything_starts(plan, model_folder, settings, message):
    usual = {"model": model_folder(), "template": "{completion}", "parse": float}
    with pytest.raises(ConfigError, match=message) as raised:
        plan(Judge(**usual | settings))
    assert KEY not in str(raised.value)


class Server(BaseHTTPRequestHandler):
    """A question is its script: one word for each attempt, of which the last goes on."""

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        script = body["messages"][-1]["content"]
        word = script.split()[min(server.attempts[script], len(script.split()) - 1)]
        server.attempts[script] += 1
        server.at_once.append(script)
        server.most = max(server.most, len(server.at_once))
        time.sleep(10 if word == "slow" else 0.05)
        server.at_once.remove(script)
        server.bodies.append(body)
        if scripted := server.script(body):
            return self.reply(*scripted)
        if (word := server.replies.get(word, word)) is None:
            return  # which hangs up
        sent = self.headers["Authorization"]
        reply = {"choices": [{"message": {"content": sent if word == "echo" else word}}]}
        reply = {"empty": {"choices": []}, "odd": {"choices": None}}.get(word, reply)
        status = int(word) if len(word) == 3 and word.isdigit() else 200
        self.reply(status, reply if status == 200 else {"error": sent})

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as running:
        running.attempts, running.at_once, running.most, running.replies = Counter(), [], 0, {}
        running.bodies = []
        running.script = lambda body: None  # or a status and a body, in place of the usual reply
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.shutdown()


@pytest.fixture
def judged(plan, server, monkeypatch):
    """The episodes whose completions are `scripts`, the warnings, and the config as recorded."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")

    def run(*scripts, parse=float, **settings):
        address, failures = f"http://127.0.0.1:{server.server_port}/v1", Failures()
        judge = Judge("big", "{completion}", parse, endpoint=address, retries=2, **settings)
        planned = plan([judge, lambda: 1])
        rewards, ask = planned.train[0].split.rewards, partial(planned.judges.ask, None)

        async def score_all():
            context = GroupContext(row=Columns(), place="row 0")
            scorer = Scorer(pool, rewards, context, failures, ask)
            try:
                return await scorer.score([tiny.episode(completion=text) for text in scripts])
            finally:
                await planned.judges.close()

        with closing(Pool(30, 1)) as pool:
            episodes = asyncio.run(score_all())
        with tiny.logged_warnings() as warnings:
            failures.review()
        return episodes, warnings, as_json(planned.config)

    return run


def test_an_endpoint_is_asked_again_when_it_is_slow_busy_broken_or_empty(judged, server):
    cured = ["slow 1", "429 429 2", "500 503 3", "empty odd 4"]
    lasting = ["slow", "429", "500", "empty", "400"]
    episodes, warnings, _ = judged(*cured, *lasting, timeout_s=5)
    assert [episode.reward for episode in episodes] == [2, 3, 4, 5] + [None] * 5
    assert [server.attempts[script] for script in cured + lasting] == [2] + [3] * 7 + [1]
    assert "leaving out 5 episodes" in warnings[0]


def test_an_endpoint_gets_a_bounded_number_at_once(judged, server):
    episodes, _, _ = judged(*map(str, range(20)), concurrency=3)
    assert [episode.rewards["judge"] for episode in episodes] == list(range(20))
    assert 1 < server.most <= 3


def test_a_verdict_that_cannot_be_parsed_is_kept_counted_and_left_out(judged):
    episodes, [warning], _ = judged("0.5", "good", "nan", "<|im_end|>")
    assert [episode.reward for episode in episodes] == [1.5, None, None, None]
    assert [e.verdicts["judge"] for e in episodes] == ["0.5", "good", "nan", "<\u200b|im_end|>"]
    assert "could not be parsed (ValueError" in warning
    (stopwatch := Stopwatch()).seconds["generate"] = 1
    assert episode_metrics(1, episodes, stopwatch, False)["unparsed_verdicts/judge"] == 3


def test_reasoning_is_no_part_of_a_verdict_and_an_address_that_never_answers_stops_the_run(
    judged, server
):
    server.replies = {"done": "<think>1</think>\n2", "cut": "<think>1"}
    assert [e.verdicts["judge"] for e in judged("done", "cut")[0]] == ["2", ""]
    server.replies = {"done": None}
    with pytest.raises(RunError, match="cannot reach"):
        judged("done")


def test_the_key_is_sent_and_never_shown(judged):
    episodes, warnings, config = judged("echo", "400")
    assert episodes[0].verdicts == {"judge": "Bearer [key]"}
    assert KEY not in f"{episodes} {warnings} {config}"
    with pytest.raises(RunError, match="refuses judge judge: AuthenticationError") as raised:
        judged("401")
    assert KEY not in str(raised.value)
    assert judged("echo", api_key_env=None)[0][0].verdicts == {"judge": "Bearer none"}


def completion(content, finish_reason="stop", usage=None, **message):
    choice = {"message": {"content": content, **message}, "finish_reason": finish_reason}
    return 200, {"choices": [choice], "usage": usage}


def error(status, message, **more):
    return status, {"error": {"message": message, **more}}


def test_the_limit_is_sent_under_the_name_that_no_server_ignores(judged, server):
    judged("1", max_tokens=9, chat_args={"enable_thinking": False})
    [body] = server.bodies
    assert body.keys() - {"model", "messages"} == {
        "max_tokens",
        "temperature",
        "chat_template_kwargs",
    }
    assert (body["max_tokens"], body["chat_template_kwargs"]) == (9, {"enable_thinking": False})


def test_a_model_that_refuses_max_tokens_and_a_temperature_is_asked_without(judged, server, capsys):
    def reasoning_model(body):
        for field in ("max_tokens", "temperature"):
            if field in body:
                return error(400, f"This model does not support '{field}'.", param=field)
        return None

    server.script = reasoning_model
    episodes, warnings, _ = judged(*map(str, range(8)), concurrency=4)
    assert ([episode.rewards["judge"] for episode in episodes], warnings) == (list(range(8)), [])
    assert server.bodies[-1]["max_completion_tokens"] == 64
    assert server.attempts["7"] == 1
    assert capsys.readouterr().err.count("refuses Judge.temperature=0") == 1


@pytest.mark.parametrize(
    "reply",
    [
        completion("7", reasoning_content="3"),
        completion("7", reasoning="3", refusal=None),
        completion("[THINK]3[/THINK]7"),
        completion("3</think>\n\n7"),
        completion(
            [
                {"type": "thinking", "thinking": [{"type": "text", "text": "3"}]},
                {"type": "text", "text": "7"},
                {"type": "text", "text": ".0"},
            ]
        ),
        completion("7", "length"),
    ],
)
def test_a_verdict_is_read_without_its_reasoning_in_each_servers_form(judged, server, reply):
    server.script = lambda body: reply
    assert judged("question")[0][0].rewards["judge"] == 7


CUT_OFF = "cut off at Judge.max_tokens=64"


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (completion(None, "length", reasoning_content="Hm"), CUT_OFF),
        (completion("<think>Hm", "length"), CUT_OFF),
        (completion([{"type": "thinking", "thinking": []}], "model_length"), CUT_OFF),
        (completion("", usage={"completion_tokens": 64}), CUT_OFF),
        (completion("First let me", "length"), CUT_OFF),
        (error(400, "Could not finish the message: the limit was reached."), CUT_OFF),
        (completion(None, refusal="I will not."), "declined to answer: I will not."),
        (completion("1", "content_filter"), "a content filter"),
        (
            error(400, "Over the maximum context length; lower max_tokens instead."),
            "context length",
        ),
        (error(400, "Too big", type="exceed_context_size_error"), "Too big"),
        (error(403, "The input was flagged."), "flagged"),
        ((200, error(400, "The prompt is too long.", code=400)[1]), "too long"),
    ],
)
def test_a_question_that_would_fail_again_is_asked_once_and_left_out_with_the_cause(
    judged, server, reply, cause
):
    server.script = lambda body: reply
    [episode], [warning], _ = judged("question", parse=lambda verdict: float(verdict or 0))
    assert (episode.reward, len(server.bodies)) == (None, 1)
    assert cause in warning


@pytest.mark.parametrize(
    "reply",
    [
        (200, {"error": {"message": "The provider is busy.", "code": 502}}),
        (200, b"<html>A proxy's page</html>"),
        completion("1", "abort"),
        completion(" \n"),
    ],
)
def test_a_reply_of_200_that_holds_no_verdict_is_asked_for_again(judged, server, reply):
    server.script = lambda body: reply if len(server.bodies) == 1 else None
    assert judged("7")[0][0].rewards["judge"] == 7


@pytest.mark.parametrize(
    "reply",
    [
        error(400, "The cause: this template has no system role."),
        error(400, "The cause: max_tokens is above 32."),
        error(422, "The cause: neither max_tokens nor max_completion_tokens is supported."),
        error(429, "The cause", code="insufficient_quota"),
        error(402, "The cause"),
        (200, error(401, "The cause", code=401)[1]),
    ],
)
def test_an_error_that_every_question_would_get_stops_the_run(judged, server, reply):
    server.script = lambda body: reply
    with pytest.raises(RunError, match=r"refuses judge judge: .*The cause"):
        judged("1", "2")


def test_a_lone_surrogate_in_a_question_or_a_verdict_costs_nothing(judged, server):
    server.script = lambda body: completion("7 \udc00")
    [episode], _, _ = judged("\ud800", system="\ud800", parse=lambda verdict: int(verdict[0]))
    assert [message["content"] for message in server.bodies[0]["messages"]] == ["\ufffd"] * 2
    assert (episode.rewards["judge"], episode.verdicts["judge"]) == (7, "7 \ufffd")


def test_only_a_loopback_address_is_local():
    local = ["127.0.0.1", "127.8.9.10", "localhost", "[::1]", "[0:0:0:0:0:0:0:1]"]
    others = [
        "127.example.org",
        "127.0.0.1.example.org",
        "localhost.example.org",
        "0.0.0.0",
        "[::]",
    ]
    assert [host for host in local + others if is_local(f"tcp://{host}:26600")] == local
