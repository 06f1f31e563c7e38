"""TRL's own reward functions, and functions in verl's form, through their adapters."""

import asyncio
import json
from functools import partial

import pyarrow
import pytest
from pyarrow import parquet
from trl import rewards as trl_rewards

from rlmesh import ConfigError, RunError, Task
from rlmesh.rewards import from_trl, from_verl
from tests import tiny
from tests.scripted import chat_format, rollout, totals
from tests.test_scoring import evaluated

ASK = [{"role": "user", "content": "Half of 1?"}]
ANSWERS = [r"<think>So, so, so.</think> $\boxed{\frac{1}{2}}$", r"\boxed{3}", r"\boxed{0.5}"]
CALL = '<tool_call>{"name": "half", "arguments": {"number": 1}}</tool_call>'


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return chat_format(tmp_path_factory.mktemp("tokenizer"))


def half(number: int) -> float:
    """Halve a number."""
    return number / 2


def received(chat, answers, prompt, **task):
    """The arguments that a function of TRL's gets."""

    def spy(log_extra, log_metric, trainer_state, **arguments):
        log_extra("got", [json.dumps(arguments | vars(trainer_state))])
        return [0] * len(arguments["prompts"])

    rows = [{"prompt": prompt, "completion": "withheld", "level": 2}]
    episodes = rollout(chat, Task(rows, from_trl(spy), **task), answers)
    return json.loads(episodes[0].extras["spy/got"])


def test_trls_own_functions_give_the_values_that_they_give_when_called_directly(chat):
    functions = [
        trl_rewards.think_format_reward,
        trl_rewards.accuracy_reward,
        trl_rewards.reasoning_accuracy_reward,
        trl_rewards.get_cosine_scaled_reward(max_len=60),
        trl_rewards.get_repetition_penalty_reward(ngram_size=2),
        trl_rewards.get_soft_overlong_punishment(60, 55),
    ]
    task = Task([{"prompt": ASK, "solution": r"$\frac12$"}], [*map(from_trl, functions)])
    episodes = rollout(chat, task, ANSWERS, reward_timeout_s=120)
    arguments = {
        "completions": [[{"role": "assistant", "content": text}] for text in ANSWERS],
        "completion_ids": [
            chat.tokenizer.encode(f"{text}<|end|>", add_special_tokens=False) for text in ANSWERS
        ],
        "solution": [r"$\frac12$"] * 3,
    }
    for function in functions:
        direct = function(**arguments)
        assert [episode.rewards[function.__name__] for episode in episodes] == direct
        assert len(set(direct)) > 1
    assert episodes[1].extras["accuracy_reward/solution"] == r"$\frac12$"


def test_a_prompt_of_text_gives_texts_and_every_column_is_a_list(chat):
    assert received(chat, ["a<|turn|>", " b"], "Hi") == {
        "prompts": ["Hi", "Hi"],
        "completions": ["a", " b"],
        "completion_ids": [
            chat.tokenizer.encode(text, add_special_tokens=False)
            for text in ("a<|turn|><|end|>", " b<|end|>")
        ],
        "level": [2, 2],
        "global_step": 0,
        "max_steps": 7,
    }


def test_a_system_message_or_tools_make_a_conversation(chat):
    got = received(chat, ["<think>a</think>b"], "Hi", system="Rules")
    assert [message["content"] for message in got["prompts"][0]] == ["Rules", "Hi"]
    assert got["completions"] == [[{"role": "assistant", "content": "<think>a</think>b"}]]
    [[call, result, answer]] = received(chat, [[CALL, "Done"]], "Hi", tools=[half])["completions"]
    assert call["tool_calls"][0]["function"] == {"name": "half", "arguments": {"number": 1}}
    assert result == {"role": "tool", "name": "half", "content": "0.5"}
    assert answer == {"role": "assistant", "content": "Done"}


def test_a_prefix_is_part_of_the_completion(chat):
    got = received(chat, [" 0.5"], [*ASK, {"role": "assistant", "content": "It is"}])
    assert (got["prompts"], got["completions"][0][0]["content"]) == ([ASK], "It is 0.5")


def test_trls_none_drops_one_function_and_only_all_of_them_leave_the_episode_out(chat):
    async def sums(completions, kind, log_metric, **_):
        await asyncio.sleep(0)
        log_metric("size", len(completions))
        return [1.0 if one == "sum" else None for one in kind]

    def code(kind, **_):
        return [3 if one == "code" else float("nan") for one in kind]

    rows = [{"prompt": "?", "kind": kind} for kind in ("sum", "code", "other")]
    episodes = rollout(chat, Task(rows, [from_trl(sums), (from_trl(code), 2)]), ["a", "b"])
    assert totals(episodes) == [1, 1, 6, 6, None, None]
    assert (episodes[2].rewards, episodes[2].extras) == (
        {"sums": None, "code": 3},
        {"sums/size": 2},
    )
    assert evaluated(episodes).passed == 4


def test_a_completion_that_breaks_a_function_of_trls_costs_its_own_episode_alone(chat):
    def above_least(completions, **_):
        numbers = list(map(int, completions))
        return [number - min(numbers) for number in numbers]

    task = Task([{"prompt": "?"}], from_trl(above_least))
    with tiny.logged_warnings():
        assert totals(rollout(chat, task, ["5", "x", "3"], reward_on_failure=-1)) == [2, -1, 0]
    with pytest.raises(RunError, match=r"(?s)raised on every episode.*ValueError"):
        rollout(chat, task, ["x", "y"], reward_on_failure=-1)


def test_verls_functions_get_their_arguments_from_its_parquet_layout(chat, tmp_path):
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        assert extra_info == {"index": 4, "num_turns": 2, "rollout_reward_scores": {}}
        is_right = solution_str == f"<think>{data_source}</think>{ground_truth}"
        return {"score": 1 if is_right else -1, "acc": is_right, "pred": solution_str}

    async def plain(solution_str, ground_truth, bonus, score=10):
        return score * solution_str.endswith(ground_truth) + bonus

    def batched(solution_strs, ground_truths, extra_infos, **_):
        return [100 * len(solution_strs) for _ in zip(ground_truths, extra_infos, strict=True)]

    row = {"data_source": "sums", "prompt": ASK, "extra_info": {"index": 4}, "score": 7}
    row["reward_model"] = {"style": "rule", "ground_truth": "0.5"}
    parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "train.parquet")
    functions = map(from_verl, [compute_score, partial(plain, bonus=0.5), batched])
    task = Task(tmp_path / "train.parquet", list(functions))
    episodes = rollout(chat, task, ["<think>sums</think>0.5", "2"])
    assert totals(episodes) == [211.5, 199.5]
    assert episodes[1].extras == {"compute_score/acc": 0, "compute_score/pred": "2"}


@pytest.mark.parametrize(
    ("reward", "error", "message"),
    [
        (lambda completions, **_: [1], ConfigError, r"give it as rlmesh\.rewards\.from_trl"),
        (lambda **_: [1], RunError, r"needs rlmesh\.rewards\.from_trl"),
        (lambda data_source, solution_str: 1, ConfigError, r"rlmesh\.rewards\.from_verl"),
        (from_trl(lambda solution, **_: [1]), ConfigError, "asks for 'solution', but row 0"),
        (from_trl(lambda **_: [1, 2]), RunError, "returned 2 rewards for the 1 episodes"),
        (from_trl(lambda **_: 1), RunError, "must return a list"),
        (from_trl(lambda completion_ids: [1]), ConfigError, "needs model="),
        (from_verl(lambda ground_truth: 1), ConfigError, "row 0 .* column 'reward_model'"),
        (from_verl(lambda model_output: 1), ConfigError, "verl passes only data_source"),
    ],
)
def test_a_function_that_does_not_fit_says_what_it_needs(reward, error, message):
    with pytest.raises(error, match=message):
        Task([{"prompt": "?"}], reward).score("text")


@pytest.mark.parametrize(
    "function", [lambda ground_truth: 1, lambda ground_truth=None: 1, lambda **_: 1]
)
def test_verls_truth_that_a_csv_file_has_made_a_text_is_refused(function):
    rows = [{"prompt": "?", "reward_model": "{'ground_truth': '7'}"}]
    with pytest.raises(ConfigError, match=r"row 0 .* reward_model must be a dict"):
        Task(rows, from_verl(function)).score("7")


def test_a_reward_with_the_other_frameworks_names_as_its_columns_needs_no_adapter():
    row = {"prompt": "?", "completions": 2, "solution_str": 3}
    assert Task([row], lambda completions, solution_str: completions * solution_str).score("") == 6


def test_an_adapter_refuses_a_reward_model_and_a_list():
    with pytest.raises(ConfigError, match="takes a function, not 'org/reward-model'"):
        from_trl("org/reward-model")
    with pytest.raises(ConfigError, match=r"\[from_trl\(f\) for f in functions\]"):
        from_trl([len])
