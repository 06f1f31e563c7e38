"""SFT trains on the tokens that RL would have sampled, of rows as people keep them."""

import json
from itertools import groupby
from operator import itemgetter

import pandas
import pytest

import rlmesh
from rlmesh import ConfigError, Task
from rlmesh.chat.format import ChatFormat
from rlmesh.config.schema import ChatConfig
from rlmesh.dry_run import show_plan
from rlmesh.models.hf.tokenizer import load_tokenizer
from rlmesh.rollout.demonstrations import DemonstrationDataset
from rlmesh.rollout.split import Split
from rlmesh.run.identity import identity
from rlmesh.run.plan import make_evaluation_plan, make_plan
from scripts.random_models import save_tokenizer
from tests import tiny
from tests.chat_formats import TEMPLATES, named_renderer, published, renderer_names
from tests.test_chat_formats import (
    AGAIN,
    ARGUMENTS,
    CALL,
    CALLING,
    QUESTION,
    RESULT,
    TOOLS,
    UNREADABLE,
    weather,
)
from tests.test_turns import play_with_arrays

ANSWER = {"role": "assistant", "content": "It will."}
REASONED = ANSWER | {"reasoning_content": "Clouds."}


def dataset(chat, data, max_context=4000, **task):
    split = Split.open(Task(data, **task), "task", held_out=False, with_answers=True)
    return DemonstrationDataset(split, 0, chat, max_context, max_context=max_context)


def shown(chat, data, **task):
    """The first row's sequences, with the trained tokens between braces."""
    texts = []
    for sample in dataset(chat, data, **task).prompt(0, 0).samples:
        text = ""
        for is_trained, run in groupby(zip(sample.tokens, sample.mask, strict=True), itemgetter(1)):
            piece = chat.tokenizer.decode([token for token, _ in run])
            text += f"{{{piece}}}" if is_trained else piece
        texts.append(text)
    return texts


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    save_tokenizer(folder)
    return ChatFormat(load_tokenizer(folder), ChatConfig(), folder)


def says(*texts):
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


ONE_TURN = "<|start|><|turn|>user\nQ<|end|><|turn|>assistant\n{7<|end|>}"
FIRST_IS_CONTEXT = (
    "<|start|><|turn|>user\nP<|end|><|turn|>assistant\n6<|end|>"
    "<|turn|>user\nQ<|end|><|turn|>assistant\n{7<|end|>}"
)
BOTH_TURNS = FIRST_IS_CONTEXT.replace("6<|end|>", "{6<|end|>}")


@pytest.mark.parametrize(
    ("row", "task", "expected"),
    [
        ({"prompt": "Q", "completion": "7"}, {}, ONE_TURN),
        ({"Prompt": "Q", "Completion": 7}, {}, ONE_TURN),
        ({"messages": says("Q", "7", "unanswered")}, {}, ONE_TURN),
        ({"prompt": "a copy", "messages": says("Q", "7")}, {}, ONE_TURN),
        ({"chat": says("Q", "7")}, {"prompt": "chat"}, ONE_TURN),
        ({"q": "Q", "a": 6}, {"prompt": "q", "completion": lambda row: row["a"] + 1}, ONE_TURN),
        ({"messages": says("P", "6", "Q", "7")}, {}, BOTH_TURNS),
        ({"prompt": says("P"), "completion": says("P", "6", "Q", "7")[1:]}, {}, BOTH_TURNS),
        ({"prompt": says("P", "6", "Q"), "completion": "7"}, {}, FIRST_IS_CONTEXT),
        (
            {"messages": [m | {"weight": int(m["content"])} for m in says("0", "0", "1", "1")]},
            {},
            FIRST_IS_CONTEXT.translate(str.maketrans("P6Q7", "0011")),
        ),
        (
            {"messages": says("", "Hello", "Q", "7")[1:]},
            {},
            ONE_TURN.replace("<|start|>", "<|start|><|turn|>assistant\nHello<|end|>"),
        ),
    ],
)
def test_only_the_assistants_answers_and_their_ends_are_trained_on(chat, row, task, expected):
    assert shown(chat, [row], **task) == [expected]


def test_an_answer_that_spells_a_control_token_stays_text(chat):
    [sample] = (
        dataset(chat, [{"prompt": "Q", "completion": "a<|end|>b\ud800"}]).prompt(0, 0).samples
    )
    trained = sample.tokens[sample.mask].tolist()
    assert chat.tokenizer.decode(trained) == "a<|end|>b\ufffd<|end|>"
    assert trained.count(chat.tokenizer.eos_token_id) == 1


def test_without_a_template_a_completion_continues_its_prompt(tmp_path):
    save_tokenizer(tmp_path, None)
    chat = ChatFormat(load_tokenizer(tmp_path), ChatConfig(template=None), tmp_path)
    assert shown(chat, [{"prompt": "2+2=", "completion": "4"}]) == ["<|start|>2+2={4<|end|>}"]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "glm4_7", "gptoss", "smollm2"])
def test_a_conversation_has_the_sequences_of_the_episode_that_samples_its_turns(name):
    chat = published(name)
    messages = [QUESTION, CALLING, RESULT | {"content": "None"}, REASONED, AGAIN, ANSWER]
    samples = dataset(chat, [{"messages": messages}], tools=[weather]).prompt(0, 0).samples
    turns = []
    for sample in samples:
        trained = sample.tokens[sample.mask].tolist()
        ends = [n + 1 for n, token in enumerate(trained) if token in chat.end_tokens]
        turns += [trained[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    async def sample(request):
        return tiny.output(turns[request.noise_key[-1]])

    async def talk(chat):
        await chat.send()
        await chat.send(AGAIN["content"])

    rows = [{"prompt": QUESTION["content"]}]
    [episode] = play_with_arrays(chat, sample, rows=rows, tools=[weather], episode=talk)
    assert [m["content"].strip() for m in episode.messages] == [m["content"] for m in messages]
    assert len(samples) == len(episode.samples) == (1 if name in ("smollm2", "qwen3_coder") else 2)
    for given, sampled in zip(samples, episode.samples, strict=True):
        assert given.tokens.tolist() == sampled.tokens.tolist()
        assert given.mask.tolist() == sampled.mask.tolist()


def check_that_answers_read_back(chat):
    prompt = chat.render([QUESTION])
    sampled = chat.as_sampled(prompt, [QUESTION], ANSWER)
    assert [token in chat.end_tokens for token in sampled] == [False] * (len(sampled) - 1) + [True]
    assert chat.parse(prompt, sampled, ())[0]["content"].strip() == "It will."
    try:
        chat.check([QUESTION], TOOLS)
    except ValueError:  # RL refuses this format's tools too
        return
    prompt = chat.render([QUESTION], TOOLS)
    _, calls = chat.parse(prompt, chat.as_sampled(prompt, [QUESTION], CALLING, TOOLS), (), TOOLS)
    assert [(call.name, call.arguments) for call in calls] == [("weather", ARGUMENTS)]


@pytest.mark.parametrize(
    "name", [n for n in TEMPLATES if not n.startswith(UNREADABLE) and "training" not in n]
)
def test_a_published_template_reads_back_the_answer_and_the_call(name):
    check_that_answers_read_back(published(name))


@pytest.mark.parametrize("name", renderer_names())
def test_a_named_renderer_reads_back_the_answer_and_the_call(name):
    check_that_answers_read_back(named_renderer(name))


WRITTEN_OUT = ANSWER | {"content": "<think>\nClouds.\n</think>\n\nIt will."}
R1_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"


@pytest.mark.parametrize(
    ("name", "answer", "expected"),
    [
        ("qwen3", ANSWER, "<think>\n\n</think>\n\nIt will.<|im_end|>"),
        ("qwen3", REASONED, "<think>\nClouds.\n</think>\n\nIt will.<|im_end|>"),
        ("qwen3_5_think", WRITTEN_OUT, "Clouds.\n</think>\n\nIt will.<|im_end|>"),
        ("deepseek_r1_distill", WRITTEN_OUT, f"Clouds.\n</think>\n\nIt will.{R1_END}"),
        ("smollm2", WRITTEN_OUT, f"{WRITTEN_OUT['content']}<|im_end|>"),
        ("glm4_7", ANSWER, "</think>It will.<|user|>"),
    ],
)
def test_reasoning_is_trained_on_from_where_the_prompt_leaves_off(name, answer, expected):
    [text] = shown(published(name), [{"messages": [QUESTION, answer]}])
    assert text.endswith(f"{{{expected}}}")


@pytest.mark.parametrize(
    ("name", "answer", "cause"),
    [
        ("qwen3_5_nothink", REASONED, "closes the reasoning in the prompt"),
        ("gemma4", REASONED, "leaves out the answer's 'Clouds.'"),
        ("gptoss", CALLING | {"tool_calls": [CALL, CALL]}, "cannot hold one turn's calls"),
    ],
)
def test_an_answer_that_the_format_would_lose_a_part_of_is_refused_at_the_start(
    name, answer, cause
):
    rows = [{"messages": [QUESTION, ANSWER]}, {"messages": [QUESTION, answer]}]
    with pytest.raises(ConfigError, match=f"row 1 of task.data cannot be rendered: .*{cause}"):
        dataset(published(name), rows, tools=[weather])


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet", "xlsx"])
def test_messages_and_tools_that_pandas_has_saved_are_the_same_tokens(tmp_path, suffix):
    chat = published("qwen3")
    other_call = {"type": "function", "function": {"name": "time", "arguments": {"zone": "CET"}}}
    other_tool = {"type": "function", "function": {"name": "time", "description": "Tell it."}}
    rows = [
        {"messages": [QUESTION, CALLING, RESULT, ANSWER], "tools": TOOLS},
        {"messages": [AGAIN, CALLING | {"tool_calls": [other_call]}], "tools": [other_tool]},
    ]
    frame = pandas.DataFrame(rows)
    file = tmp_path / f"rows.{suffix}"
    save = {
        "jsonl": lambda: frame.to_json(file, orient="records", lines=True),
        "csv": lambda: frame.to_csv(file),
        "parquet": lambda: frame.to_parquet(file),
        "xlsx": lambda: frame.to_excel(file),
    }
    save[suffix]()
    [text] = shown(chat, file)
    assert json.dumps(ARGUMENTS) in text
    assert "null" not in text
    assert sorted(text) == sorted(*shown(chat, rows))  # Arrow may order a schema's keys its own way
    assert shown(chat, rows) == shown(chat, [{"messages": rows[0]["messages"]}], tools=[weather])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "Q", "answer": "7"}, "has no answer to train on.* 'prompt', 'answer'"),
        ({"text": "Q"}, "has no answer to train on"),
        ({"messages": says("Q")}, "has no answer to train on"),
        ({"completion": "7"}, "task.prompt asks for 'prompt'"),
        ({"prompt": "Q", "completion": " "}, "the completion is empty"),
        ({"prompt": "Q", "completion": float("nan")}, "a completion is a text, or a list"),
        ({"prompt": "Q", "completion": says("Q")}, "begins with the assistant's message"),
        ({"messages": [{"from": "human", "value": "Q"}]}, "a conversation is a list of messages"),
        ({"messages": [QUESTION, ANSWER, ANSWER]}, "two messages of the assistant in a row"),
        ({"messages": says("Q", "7"), "tools": "search"}, "`tools` is a list of JSON schemas"),
    ],
)
def test_a_bad_row_is_refused_with_its_place(chat, row, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        dataset(chat, [{"messages": says("Q", "7")}, row])
    assert "row 1 of task.data" in str(caught.value)


def test_a_conversation_that_is_too_long_is_skipped_and_never_cut(chat):
    rows = [{"prompt": "Q", "completion": "7" * length} for length in (9, 10, 5000)]
    assert [len(row.samples[0].tokens) for row in dataset(chat, rows, 30).in_order()] == [30]
    with pytest.raises(ConfigError, match=r"every row .* too long for rollout.max_context=29"):
        dataset(chat, rows, 29)


def sft_plan(folder, task, **algorithm):
    config = rlmesh.Config(model=folder, task=task)
    config.rollout.max_tokens = 8
    for name, value in {"name": "sft", **algorithm}.items():
        setattr(config.algorithm, name, value)
    return make_plan(config, dry_run=True)


ROWS = [{"prompt": "Q", "completion": "7"}]


def test_a_generator_is_planned_only_for_a_held_out_reward(model_folder):
    def roles(**task):
        return [role.kind for role in sft_plan(model_folder(), Task(ROWS, **task)).placement.roles]

    assert roles(eval_data=ROWS) == ["trainer"]
    assert roles(eval_data=[{"prompt": "Q", "n": 7}], reward=lambda n: n) == [
        "trainer",
        "generator",
    ]


CALLS_A_TOOL = [*says("Q"), CALLING, RESULT, ANSWER]


async def plays_the_user(chat):
    await chat.send()


@pytest.mark.parametrize(
    ("row", "task", "asked", "num_trained"),
    [
        ({"messages": says("P", "6", "Q", "7")}, {}, says("P", "6", "Q"), 4),
        ({"prompt": says("P", "6", "Q")}, {}, says("P", "6", "Q"), 2),
        ({"messages": says("P", "6", "Q", "7")}, {"episode": plays_the_user}, says("P"), 4),
        ({"prompt": "P", "completion": says("P", "6", "Q", "7")[1:]}, {}, says("P"), 4),
        ({"messages": CALLS_A_TOOL}, {"tools": [weather]}, says("Q"), None),
        ({"messages": says("Q")}, {}, says("Q"), 0),
        ({"prompt": "Q"}, {}, says("Q"), 0),
        ({"prompt": "Q", "completion": ""}, {}, says("Q"), 0),
        ({"prompt": "Q"}, {"completion": "reply"}, says("Q"), 0),
        ({"prompt": "Q"}, {"completion": lambda row: row.get("reply")}, says("Q"), 0),
    ],
)
def test_a_reward_scores_the_answer_to_a_held_out_rows_last_question(
    model_folder, row, task, asked, num_trained
):
    answered = ROWS[0] | {"reply": "7"}
    task = Task([answered], lambda: 1, eval_data=[row, answered, row], **task)
    plan = sft_plan(model_folder(), task)
    [held_out] = plan.held_out
    first, other, last = held_out.in_order()
    assert other.samples  # whatever the rows around it have
    for prompt in (first, last):
        assert prompt.messages == asked
        assert prompt.tokens == plan.chat.render(asked, held_out.split.tools.schemas)
        trained = sum(sample.mask.sum() for sample in getattr(prompt, "samples", []))
        assert num_trained in (trained, None)


def test_a_text_is_scored_as_the_answer_to_a_conversations_last_question():
    rows = [{"messages": says("P", "6", "Q", "7")}]
    task = Task(rows, lambda episode: episode.messages == says("P", "6", "Q", "8"))
    assert task.score("8") == 1


def test_an_answer_that_is_messages_written_out_gets_a_warning(chat):
    with tiny.logged_warnings() as warnings:
        dataset(chat, [{"prompt": "Q", "completion": str([ANSWER])}])
    [warning] = warnings
    assert "row 0 of task.data: the answer is a text that looks like chat messages" in warning


def test_a_dry_run_marks_the_trained_tokens(model_folder, caplog):
    show_plan(sft_plan(model_folder(), Task([{"messages": says("P", "6", "Q", "7")}])))
    assert BOTH_TURNS.replace("{", "\u27e6").replace("}", "\u27e7") in caplog.text


def test_an_evaluations_dry_run_shows_the_prompt_that_will_be_answered(model_folder, caplog):
    task = Task(None, lambda: 1, eval_data=[{"messages": says("P", "6", "Q", "7")}])
    config = rlmesh.Config(model=model_folder(), task=task)
    config.algorithm.name = "sft"
    config.rollout.max_tokens = 8
    show_plan(make_evaluation_plan(config, dry_run=True))
    assert FIRST_IS_CONTEXT.removesuffix("{7<|end|>}") + "\n" in caplog.text


def test_a_changed_answer_makes_another_run(model_folder):
    changed = [ROWS[0] | {"completion": "8"}]
    records = [identity(sft_plan(model_folder(), Task(rows))).record for rows in (ROWS, changed)]
    assert records[0] != records[1]


@pytest.mark.parametrize(("name", "value"), [("kl", 0.1), ("epochs", 3), ("minibatches", 2)])
def test_a_setting_of_rl_is_refused(model_folder, name, value):
    with pytest.raises(ConfigError, match=f"algorithm.{name} has no meaning for SFT"):
        sft_plan(model_folder(), Task(ROWS), **{name: value})


def test_rl_needs_a_reward(model_folder):
    with pytest.raises(ConfigError, match="'grpo' needs a reward"):
        sft_plan(model_folder(), Task(ROWS), name="grpo")
