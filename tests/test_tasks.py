import asyncio
from contextlib import closing

import pyarrow
import pytest
from pyarrow import parquet

from rlmesh import ConfigError, Task
from rlmesh.chat.format import ChatFormat
from rlmesh.config.schema import ChatConfig, RolloutConfig
from rlmesh.models.hf.tokenizer import load_tokenizer
from rlmesh.rollout.episodes import RngStream, Rollout
from rlmesh.rollout.mix import draw_prompts, draw_replacements
from rlmesh.rollout.prompts import PromptDataset
from rlmesh.rollout.split import Split
from rlmesh.workers.pool import Pool
from scripts.random_models import END, START, TEMPLATE, save_tokenizer
from tests import tiny

HELLO = [{"role": "user", "content": "Hello"}]
QWEN3_TOKENS = """<|im_start|> <|im_end|> <|endoftext|> <think> </think>
<tool_call> </tool_call> <tool_response> </tool_response>""".split()


@pytest.fixture
def chat(tmp_path):
    def make(own_template=TEMPLATE, extra_tokens=(), **settings):
        save_tokenizer(tmp_path, own_template, extra_tokens)
        return ChatFormat(load_tokenizer(tmp_path), ChatConfig(**settings), tmp_path)

    return make


@pytest.fixture
def prompts(chat):
    def make(texts, max_length=100, number=0, **task):
        task = Task([{"prompt": text} for text in texts], lambda: 0, **task)
        return PromptDataset(Split.open(task, "task", held_out=False), number, chat(), max_length)

    return make


def test_a_template_that_writes_the_start_token_gives_one(chat):
    assert chat().render(HELLO).count(START) == 1


@pytest.mark.parametrize("text", ["Hello", "<|start|>Hello"])
def test_plain_text_gets_one_start_token_and_no_format(chat, text):
    plain = chat(template=None)
    assert (
        plain.tokenizer.decode(plain.render([{"role": "user", "content": text}]))
        == "<|start|>Hello"
    )


def test_every_listed_end_token_and_the_templates_own_end_a_turn(chat, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    closing = TEMPLATE.replace("<|end|>", "<|done|>")
    assert chat(closing, ["<|done|>"]).end_tokens == (7, 9, END, 259)


def test_a_completion_drops_reasoning_the_end_token_and_what_follows_a_stop_text(chat):
    format_ = chat()
    sampled = format_.tokenizer.encode("<think>hm</think>Yes. No.<|end|>", add_special_tokens=False)
    message, _ = format_.parse(format_.render(HELLO), sampled, ())
    assert (message["reasoning_content"], message["content"]) == ("hm", "Yes. No.")
    assert format_.parse(format_.render(HELLO), sampled, ("No", "."))[0]["content"] == "Yes"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"own_template": None}, "no chat template; give chat.template one, or None"),
        ({"renderer": "qwen9"}, "chat.renderer='qwen9'"),
        ({"renderer": "qwen3"}, "chat.renderer='qwen3' cannot render"),
        ({"template_args": {"enable_thinkng": False}}, "does not use 'enable_thinkng'"),
        ({"template": "chatml"}, "not a Jinja template"),
        ({"template": "{% if %}"}, "cannot render"),
        ({"template": "{{ messages[0].content | replace(' ', '') }}"}, "garbles a prompt"),
    ],
)
def test_a_chat_format_that_cannot_work_is_refused(chat, settings, message):
    with pytest.raises(ConfigError, match=message):
        chat(**settings)


def test_the_system_message_goes_to_prompts_that_bring_none(prompts):
    own = [{"role": "system", "content": "Own"}, *HELLO]
    rendered = prompts(["Hello", own], system="Task's").in_order()
    assert [prompt.messages[0]["content"] for prompt in rendered] == ["Task's", "Own"]


def test_a_prompt_may_be_a_function_of_the_row(prompts):
    [prompt] = prompts(["lo"], prompt=lambda row: "Hel" + row["prompt"]).in_order()
    assert prompt.messages == HELLO


def test_with_fewer_rows_than_prompts_every_row_is_used_epoch_after_epoch(prompts):
    source = prompts("abcde")
    first = draw_prompts([source], 0, [0], 7)
    drawn = first.prompts + draw_prompts([source], 0, first.position, 8).prompts
    assert [prompt.draw_index for prompt in drawn] == list(range(15))
    epochs = [tuple(prompt.row for prompt in drawn[start : start + 5]) for start in (0, 5, 10)]
    assert all(sorted(epoch) == [0, 1, 2, 3, 4] for epoch in epochs)
    assert len(set(epochs)) == 3
    assert (
        draw_prompts([source], 0, [0], 15).prompts
        == drawn
        != draw_prompts([source], 1, [0], 15).prompts
    )


def test_without_shuffling_the_rows_come_as_they_are_whatever_the_seed(prompts):
    source = prompts("abcde", shuffle=False)
    for seed in (0, 1):
        drawn = draw_prompts([source], seed, [3], 8).prompts
        assert [prompt.row for prompt in drawn] == [3, 4, 0, 1, 2, 3, 4, 0]


def test_tasks_share_the_prompts_by_weight_and_replacements_depend_on_their_index_alone(prompts):
    tasks = [prompts("abc", weight=3), prompts(["d", "e" * 200], number=1)]
    drawn = draw_prompts(tasks, 0, [0, 0], 7)
    assert (drawn.position, drawn.skipped) == ((6, 2), [0, 1])
    assert len({prompt.draw_index for prompt in drawn.prompts}) == 7
    replacements = draw_replacements(tasks, 0, 0, 40)
    assert replacements[25:] == draw_replacements(tasks, 0, 25, 15)
    assert {(p.task, p.row) for p in replacements} == {(0, 0), (0, 1), (0, 2), (1, 0)}


def test_a_file_in_verls_form_needs_only_a_reward(chat, tmp_path):
    row = {"prompt": HELLO, "reward_model": {"style": "rule", "ground_truth": "4"}}
    parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "train.parquet")
    split = Split.open(Task(tmp_path / "train.parquet", lambda reward_model: 0), "task", False)
    assert [prompt.messages for prompt in PromptDataset(split, 0, chat(), 100).in_order()] == [
        HELLO
    ]


def test_a_bad_row_is_found_before_it_is_drawn(prompts):
    with pytest.raises(ConfigError, match="row 80 of"):
        prompts(["a"] * 80 + [None])


def test_a_row_that_the_template_would_shorten_is_found_before_it_is_drawn(chat):
    rows = [{"prompt": "a"}] * 80 + [{"prompt": [{"role": "system", "content": "Rules"}, *HELLO]}]
    split = Split.open(Task(rows, lambda: 0), "task", held_out=False)
    without_system = TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(ConfigError, match=r"row 80 of .* leaves out its system message"):
        PromptDataset(split, 0, chat(without_system), 100)


def test_a_row_drawn_twice_in_a_step_gives_two_independent_groups(prompts, model_folder):
    source, generator = prompts(["Hello"]), tiny.generator(tiny.decoder(model_folder()))

    async def sample(request):
        return generator.generate([request])[0]

    with closing(Pool(30)) as pool:
        config = RolloutConfig(max_tokens=10, max_context=100)
        rollout = Rollout(
            tiny.request_groups(sample),
            {0: source.split},
            source.chat,
            pool,
            config,
            0,
            RngStream.TRAIN,
            1.0,
        )
        episodes = asyncio.run(rollout.run(draw_prompts([source], 0, [0], 2).prompts, 8))
    assert [(e.row, e.group) for e in episodes] == [(0, 0)] * 8 + [(0, 1)] * 8
    assert len({episode.samples[0].tokens.tobytes() for episode in episodes}) == 16


def test_a_prompt_that_is_too_long_is_skipped_and_never_cut(prompts):
    assert {
        prompt.row for prompt in draw_prompts([prompts(["a", "b" * 200, "c"])], 0, [0], 6).prompts
    } == {
        0,
        2,
    }
    with pytest.raises(
        ConfigError, match=r"every prompt of task\.data is too long: the shortest has 219"
    ):
        prompts(["a" * 300, "b" * 200])


@pytest.mark.parametrize(
    ("text", "task", "message"),
    [
        (7, {}, "row 0 of task.data: a prompt is a text"),
        ([{"role": "user"}], {}, "a text `role` and `content`"),
        ([{"role": "human", "content": "a"}], {}, "there is no role 'human'"),
        (" ", {}, "the prompt is empty"),
        ([{"role": "assistant", "tool_calls": "f()"}, *HELLO], {}, "`tool_calls` is a list of"),
        ("a", {"prompt": "promt"}, "asks for 'promt'.* did you mean 'prompt'"),
        ("a", {"prompt": lambda row: row["x"]}, "row 0 of task.data, task.prompt raised KeyError"),
        ("a", {"prompt": lambda row: row["x"]}, r"KeyError: 'x' \(.*test_tasks\.py, line"),
    ],
)
def test_a_bad_prompt_names_its_row(prompts, text, task, message):
    with pytest.raises(ConfigError, match=message):
        prompts([text], **task)
