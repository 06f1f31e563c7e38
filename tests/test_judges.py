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
from rlmesh.contracts import Columns
from rlmesh.plan import make_plan
from rlmesh.report.metrics import Stopwatch, episode_metrics
from rlmesh.rewards.judge import JudgeReward, NoVerdictError
from rlmesh.rewards.scoring import Failures, score
from rlmesh.tasks.questions import Questions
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
    assert [placement.seen_by(role).spec.fp8 for role in placement.roles] == [False] * 3 + [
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
        if (word := server.replies.get(word, word)) is None:
            return  # which hangs up
        sent = self.headers["Authorization"]
        reply = {"choices": [{"message": {"content": sent if word == "echo" else word}}]}
        reply = {"empty": {"choices": []}, "odd": {"choices": None}}.get(word, reply)
        status = int(word) if len(word) == 3 and word.isdigit() else 200
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(reply if status == 200 else {"error": sent}).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as running:
        running.attempts, running.at_once, running.most, running.replies = Counter(), [], 0, {}
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield running
        running.shutdown()


@pytest.fixture
def judged(plan, server, monkeypatch):
    """The episodes whose completions are `scripts`, the warnings, and the config as recorded."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")

    def run(*scripts, **settings):
        address, failures, warnings = f"http://127.0.0.1:{server.server_port}/v1", Failures(), []
        judge = Judge("big", "{completion}", float, endpoint=address, retries=2, **settings)
        planned = plan([judge, lambda: 1])
        rewards, ask = planned.train[0].split.rewards, partial(planned.judges.ask, None)

        async def score_all():
            episodes = (tiny.episode(completion=script) for script in scripts)
            try:
                return await asyncio.gather(
                    *(score(pool, rewards, e, Columns(), "row 0", failures, ask) for e in episodes)
                )
            finally:
                await planned.judges.close()

        with closing(Pool(30, 1)) as pool:
            episodes = asyncio.run(score_all())
        failures.review(warnings.append)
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
    (timed := Stopwatch()).seconds["generate"] = 1
    assert episode_metrics(1, episodes, timed, False)["unparsed_verdicts/judge"] == 3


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
