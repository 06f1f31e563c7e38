"""Environments: an instance for each episode, in a worker that it shares with others."""

import asyncio
import json
import os
import re
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from html import unescape
from pathlib import Path
from types import SimpleNamespace

import pytest

from rlmesh import Config, ConfigError, PythonTool, RunError, Task
from rlmesh.config.record import as_json
from rlmesh.recipes.evaluate import evaluate
from rlmesh.report.page import turns_html
from rlmesh.rollout.manager import RolloutManager
from rlmesh.rollout.prompts import PromptDataset
from rlmesh.rollout.split import Split
from rlmesh.rollout.tools import Tools
from rlmesh.store.episode_log import first_line
from rlmesh.workers.pool import Pool
from tests import tiny
from tests.environments import Ledger, Shop, cart, draws
from tests.scripted import chat_format, rollout, totals


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return chat_format(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def rows(tmp_path):
    """A row of the shop. All shops must be closed by the end of the test."""
    (tmp_path / "open").mkdir()
    yield [{"prompt": "Hi", "folder": str(tmp_path / "open"), "budget": 5}]
    assert not list((tmp_path / "open").iterdir())


def test_64_episodes_at_once_never_see_each_others_state_and_share_two_workers(chat, rows):
    def all_are_open(folder):
        return len(os.listdir(folder))  # noqa: PTH208

    answers = [
        [call("buy", item=f"a{n}"), call("buy", item=f"b{n}") + call("look"), "Done"]
        for n in range(64)
    ]
    task = Task(rows, [cart, all_are_open], environment=Shop)
    episodes = rollout(chat, task, answers, max_tokens=200)
    for n, episode in enumerate(episodes):
        assert results(episode) == [f'["a{n}"]', *[f'["a{n}", "b{n}"]'] * 2]
        assert episode.extras["cart/items"] == f"a{n} b{n}"
    assert max(episode.rewards["all_are_open"] for episode in episodes) == 64
    pids = {episode.extras["cart/pid"] for episode in episodes}
    assert len(pids) == 2
    assert os.getpid() not in pids


def test_a_dataclass_is_an_environment_and_each_instance_has_a_partials_arguments(chat):
    @dataclass
    class Store:
        stock: dict
        sold: list = field(default_factory=list)

        def sell(self):
            self.sold.append(self.stock.popitem())

    store = partial(Store, stock=dict.fromkeys("abcd"))
    task = Task([{"prompt": "Hi"}], lambda environment: len(environment.stock), environment=store)
    assert totals(rollout(chat, task, [[call("sell"), "Done"]] * 4)) == [3] * 4
    assert as_json(Task([], environment=Store))["environment"] == "Store"


def test_the_tools_are_the_public_methods_but_close():
    class Mall(Shop):
        size = 3

        @staticmethod
        def greet(name: str): ...

        @classmethod
        def from_file(cls, path): ...

        @property
        def total(self): ...

    schemas = [schema["function"] for schema in Tools([], partial(Mall, budget=1)).schemas]
    assert {schema["name"]: list(schema["parameters"]["properties"]) for schema in schemas} == {
        "buy": ["item"],
        "look": [],
        "greet": ["name"],
    }
    assert schemas[0]["description"] == "Put an item in the cart."


@pytest.mark.parametrize(
    ("item", "cause"), [("exit", "died, twice"), ("sleep", "ran past"), ("spin", "ran past")]
)
def test_an_environment_that_dies_or_hangs_costs_its_own_episode_and_is_closed(
    chat, rows, capsys, item, cause
):
    items = ["b", "b", item, "b", "b", "b"]
    answers = [
        [call("buy", item="a"), call("buy", item=one), call("look"), "Done"] for one in items
    ]
    episodes = rollout(chat, Task(rows, cart, environment=Shop), answers, reward_timeout_s=2)
    assert totals(episodes) == [2, 2, None, 2, 2, 2]
    assert episodes[2].finish == "error"
    warnings = " ".join(capsys.readouterr().err.split())
    assert "environment Shop failed, leaving out 1 episodes" in warnings
    assert cause in warnings


def test_one_that_cannot_be_pickled_is_played_again_and_its_randomness_repeats(chat):
    task = Task([{"prompt": "Hi"}], draws, environment=Ledger)
    calm = [call("draw"), call("draw"), "Done"]
    deadly = [call("draw"), call("draw", how="exit"), "Done"]
    undisturbed = rollout(chat, task, [calm] * 6)
    assert len({value for episode in undisturbed for value in results(episode)}) == 12
    disturbed = rollout(chat, task, [*[calm] * 5, deadly])
    assert totals(disturbed) == [2, 2, 2, 2, 2, None]
    for episode, expected in zip(disturbed[:5], undisturbed, strict=False):
        assert episode.extras["draws/values"] == " ".join(results(expected))


def test_one_that_does_not_repeat_is_left_out_and_never_scored_on_another_state(chat, tmp_path):
    def kill_the_worker_once(environment, mark):
        if not Path(mark).exists():
            Path(mark).touch()
            os._exit(1)
        return 1

    rows = [{"prompt": "Hi", "mark": str(tmp_path / "mark")}]
    task = Task(rows, kill_the_worker_once, environment=Ledger)
    [episode] = rollout(chat, task, [[call("draw", how="uuid"), "Done"]])
    assert episode.reward is None
    assert "its calls gave other results" in episode.errors["kill_the_worker_once"]


def test_close_runs_when_the_run_stops_and_a_broken_constructor_stops_it(chat, rows, capsys):
    with pytest.raises(RunError, match="returned 'high'"):
        rollout(chat, Task(rows, lambda environment: "high", environment=Shop), ["A"] * 4)
    assert "close of" not in capsys.readouterr().err
    task = Task([{"prompt": "Hi", "folder": "/no/such"}], cart, environment=Shop)
    with pytest.raises(RunError, match=r"(?s)environment Shop raised.*__init__.*FileNotFoundError"):
        rollout(chat, task, ["A"] * 2)


def test_a_reward_of_the_group_gets_every_environment(chat, rows):
    class Local(Shop):  # goes by value, as a script's class does
        pass

    def fullest(group, environments):
        most = max(len(shop.cart) for shop in environments)
        return [isinstance(shop, Local) and len(shop.cart) == most for shop in environments]

    answers = [[call("buy", item="a") * n, "Done"] for n in (1, 3, 2)]
    task = Task(rows, fullest, environment=Local)
    assert totals(rollout(chat, task, answers, max_tokens=300)) == [0, 1, 0]


async def async_clerk(chat, environment):
    with pytest.raises(LookupError, match="the cart is empty"):
        await environment._check_out()
    await environment.buy(await chat.send())
    return await environment.cart, await environment._check_out(fee=1)


def plain_clerk(chat, environment):
    with pytest.raises(LookupError, match="the cart is empty"):
        environment._check_out()
    environment.buy(chat.send())
    return environment.look(), environment._check_out(fee=1)


@pytest.mark.parametrize("clerk", [async_clerk, plain_clerk])
def test_an_episode_function_uses_the_instance_and_pays_for_no_neighbour(chat, rows, clerk):
    task = Task(rows, cart, environment=Shop, episode=clerk)
    episodes = rollout(chat, task, ["a", "b", "sleep", "c"], reward_timeout_s=2)
    assert totals(episodes) == [1, 1, None, 1]
    assert episodes[3].result == (["c"], {"left": 3})


def test_a_value_that_is_not_awaited_is_an_error_and_never_true_or_a_text(chat, rows):
    async def forgetful(chat, environment):
        for use in (bool, "{}".format, list, lambda value: value == []):
            with pytest.raises(TypeError, match=r"write `await environment\.cart`"):
                use(environment.cart)
        await chat.send()
        return await asyncio.gather(environment.buy("a"), environment.budget)

    [episode] = rollout(chat, Task(rows, cart, environment=Shop, episode=forgetful), ["A"])
    assert episode.result == [["a"], 5]


def test_task_score_runs_a_texts_calls_on_a_new_instance(rows):
    task = Task(rows, cart, environment=Shop)
    assert task.score(["Nothing", call("buy", item="a") * 2]) == [0, 2]


def test_a_column_named_environment_stays_a_column(rows):
    task = Task([rows[0] | {"environment": 7}], lambda environment: environment, environment=Shop)
    assert task.score("A") == 7


class Painter:
    def paint(self, shop: Shop): ...


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"environment": Shop}, "environment Shop asks for 'folder'"),
        ({"environment": Ledger()}, "task.environment must be a class"),
        ({"reward": cart}, "reward cart asks for 'environment'"),
        ({"environment": Ledger, "reward": lambda group, environment: 0}, "ask for 'environments'"),
        ({"environment": Ledger, "tools": [Ledger.draw]}, "two functions named 'draw'"),
        ({"tools": [PythonTool]}, r"has a class; give PythonTool\(\.\.\.\)"),
        ({"environment": Painter}, "not meant as a tool, name it _paint"),
    ],
)
def test_a_wrong_environment_is_refused_before_the_start(task, message):
    with pytest.raises(ConfigError, match=message):
        Split.open(Task([{"prompt": "Hi"}], **task), "task", held_out=False)


def test_a_bound_method_that_would_share_state_gets_a_warning(tmp_path, capsys):
    @dataclass(frozen=True)
    class Rate:
        factor: float

        def convert(self, amount: float):
            return amount * self.factor

    shop = Shop(tmp_path)
    tools = [shop.buy, shop.look, Rate(2).convert]
    Split.open(Task([{"prompt": "Hi"}], tools=tools), "task", held_out=False)
    warnings = " ".join(capsys.readouterr().err.split())
    assert "task.tools has buy, look of one Shop" in warnings
    assert "Task(environment=Shop)" in warnings
    assert "Rate" not in warnings


def test_a_container_that_instances_would_share_gets_a_warning(capsys):
    shelf = type("Shelf", (), {"items": [], "prices": {"tea": 1}})
    Split.open(Task([{"prompt": "Hi"}], environment=shelf), "task", held_out=False)
    warnings = " ".join(capsys.readouterr().err.split())
    assert "Shelf.items belongs to the class" in warnings
    assert "prices" not in warnings


def test_an_evaluation_has_no_more_environments_open_than_a_step(chat, rows):
    async def sample(request):
        return tiny.output(chat.tokenizer.encode("A<|end|>", add_special_tokens=False))

    def num_open(folder):
        return len(os.listdir(folder))  # noqa: PTH208

    config = Config(model="model", task=Task(rows * 20, num_open, environment=Shop))
    config.rollout = replace(config.rollout, prompts=2, group_size=2, max_context=5000)
    dataset = PromptDataset(Split.open(config.task, "task", held_out=False), 0, chat, 4000)
    groups = tiny.request_groups(sample)
    meshes = SimpleNamespace(open_group=lambda version, size: groups(size), open_question=None)
    with closing(Pool(30, 1)) as pool:
        manager = RolloutManager(config, chat, SimpleNamespace(ask=print), meshes, pool)
        [evaluated] = asyncio.run(evaluate(manager, [dataset], 0))
    assert [episode.row for episode in evaluated.episodes] == list(range(20))
    assert max(totals(evaluated.episodes)) == 4


def test_the_report_shows_the_calls_their_results_and_the_episodes_result(chat, rows):
    async def play(chat):
        return {"said": await chat.send(), "with": object(), "seen": {2, 1}}

    task = Task(rows, cart, environment=Shop, episode=play)
    [episode] = rollout(chat, task, [[call("buy", item="<b>\ntea"), "Done"]], max_tokens=200)
    html = turns_html(json.loads(json.dumps(first_line(1, episode))))
    assert "<b>" not in html
    assert [unescape(text.strip()) for text in re.split("<[^>]*>", html) if text] == [
        *("calls buy", "item: <b>\ntea"),
        *("buy returns", r'["<b>\ntea"]'),
        *("assistant", "Done"),
        *("result", '{"said": "Done", "seen": [1, 2], "with": "<object>"}'),
    ]
